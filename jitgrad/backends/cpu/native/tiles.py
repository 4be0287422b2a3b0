"""The inner loops of the matmul, on explicit vectors. Addresses and strides are in bytes."""

from collections.abc import Callable

import numpy as np
from llvmlite import ir

from jitgrad.backends.cpu.native.words import word
from jitgrad.backends.native.vector import (
    I32,
    INDEX,
    Cell,
    Pointer,
    Value,
    builder,
    call,
    constant,
    first_lanes,
    fma,
    loop,
    transposed,
    when,
    where,
)

TILE_ROWS = 6
PACE = 32
GATHERED = ("gathered", "paired")


def prefetch(address: Value) -> None:
    """For reading, into the second-level cache."""
    pointer = builder().inttoptr(address.ir, I32.as_pointer())
    call("llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2), I32(1))


def register_tile(dtype: np.dtype, lanes: int, rows: int, vectors: int, variant: str) -> Callable[..., None]:
    """`c (+)= a @ b` for a tile whose sums stay in registers. `tuning.variant` says what the variants are for.

    `b` and `c` are whole vectors wide, and `c` has room for every row. Past `live` rows, the last row of `a` repeats.
    Each call sums from zero and adds to `c` at the end, which keeps the rounding error of a long product small.

    - gathered: each of the two strides of `a` is replaced by the address of a table of offsets.
    - paired: gathered too, and one vector wide. The sums of two steps of the depth lie side by side until the end.
    - streamed: the `queue` is a place in a list of addresses and the pace along it, both times `PACE`. Each step of
      the depth prefetches one address.
    """
    paired = variant == "paired"

    def offset(stride: Value, i: Value) -> Value:
        return (Pointer(stride, INDEX) + i).load() if variant in GATHERED else i * stride

    def from_a(address: Value) -> Value:
        at = Pointer(address, dtype)
        return at.load(2).shuffled([0, 1] * (lanes // 2)) if paired else at.load().repeated(lanes)

    def from_b(address: Value, step: Value) -> list[Value]:
        if not paired:
            return [(Pointer(address, dtype) + j * lanes).load(lanes) for j in range(vectors)]
        first, second = (Pointer(row, dtype).load(lanes) for row in (address, address + step))
        picks = [i // 2 + i % 2 * lanes for i in range(2 * lanes)]
        return [first.shuffled(picks[j * lanes : (j + 1) * lanes], second) for j in range(vectors)]

    def unpaired(row: list[Value]) -> list[Value]:
        even, odd = (row[0].shuffled(list(range(start, 2 * lanes, 2)), row[-1]) for start in range(2))
        return [even + odd]

    def emit(a, a_row, a_step, live, b, b_step, c, c_row, depth, adds, queue):  # type: ignore[no-untyped-def]
        starts = [a + offset(a_row, where(live > i, i, live - 1)) for i in range(rows)]
        sums = [[Cell(constant(0, dtype).repeated(lanes)) for _ in range(vectors)] for _ in range(rows)]
        if variant == "streamed":
            place, pace = ((Pointer(queue, INDEX) + i).load() for i in range(2))
            Pointer(queue, INDEX).store(place + depth * pace)
        for k in loop(word(0), depth, 1 + paired):
            if variant == "streamed":
                prefetch(Pointer((place + k * pace >> PACE.bit_length() - 1) & -INDEX.itemsize, INDEX).load())
            rights, along = from_b(b + k * b_step, b_step), offset(a_step, k)
            for start, row in zip(starts, sums):
                left = from_a(start + along)
                for right, total in zip(rights, row):
                    total.set(fma(left, right, total.get()))
        totals = []
        for i, row in enumerate(sums):
            values = [total.get() for total in row]
            for j, value in enumerate(unpaired(values) if paired else values):
                totals.append((Pointer(c + i * c_row, dtype) + j * lanes, Cell(value)))
        with when(adds != 0):
            for at, total in totals:
                total.set(total.get() + at.load(lanes))
        for at, total in totals:
            at.store(total.get())

    return emit


def panel_product(dtype: np.dtype, lanes: int, widest: int, variant: str = "strided") -> Callable[..., None]:
    """`c (+)= a @ b` for a strip of `a` and a panel of `b`, by the tiles that suit its width and height."""
    columns, most = (lanes // 2, 2) if variant == "paired" else (lanes, widest)  # of a vector, and vectors

    def emit(a, a_row, a_step, height, b, b_step, width, c, c_row, depth, adds, queue=None):  # type: ignore[no-untyped-def]
        for vectors in range(1, most + 1):
            # A narrow tile needs more rows to hide the latency of its sums.
            heights = (TILE_ROWS, 4, 2) if vectors == widest else (8, 4)
            with when((width > (vectors - 1) * columns) & (width <= vectors * columns)):
                done = word(0)
                for rows, shorter in zip(heights, (*heights[1:], 0)):
                    plain = variant == "streamed" and (rows, vectors) != (TILE_ROWS, widest)
                    tile, reached = (
                        register_tile(dtype, lanes, rows, vectors, "strided" if plain else variant),
                        Cell(done),
                    )
                    for i in loop(done, height - shorter, rows):
                        start = (a, a_row + i * INDEX.itemsize) if variant in GATHERED else (a + i * a_row, a_row)
                        tile(*start, a_step, height - i, b, b_step, c + i * c_row, c_row, depth, adds, queue)
                        reached.set(i + rows)
                    done = reached.get()

    return emit


def packer(dtype: np.dtype, lanes: int, vectors: int = 0) -> Callable[..., None]:
    """Copies `depth` rows of `width` elements into adjacent ones, padded to whole vectors.

    The target needs room for `depth` rounded up to a whole vector. Rows of just so many `vectors` have a shorter loop,
    of which more trips are in flight while they wait for memory.
    """
    size = dtype.itemsize

    def emit(target, pitch, source, step, across, depth, width):  # type: ignore[no-untyped-def]
        whole = width & -lanes

        def put(k: Value, j: Value | int, value: Value) -> None:
            (Pointer(target + k * pitch, dtype) + j).store(value)

        with when((across == size) & (width == vectors * lanes)):
            for k in loop(word(0), depth):
                for j in range(0, vectors * lanes, lanes):
                    put(k, j, (Pointer(source + k * step, dtype) + j).load(lanes))
        with when((across == size) & (width != vectors * lanes)):
            for k in loop(word(0), depth):
                row = Pointer(source + k * step, dtype)
                for j in loop(word(0), whole, lanes):
                    put(k, j, (row + j).load(lanes))
                with when(whole < width):
                    put(k, whole, (row + whole).load(lanes, first_lanes(width - whole, lanes)))
        with when((across != size) & (step == size)):
            for j in loop(word(0), width, lanes):
                columns = [Pointer(source + where(j + i < width, j + i, j) * across, dtype) for i in range(lanes)]
                for k in loop(word(0), depth, lanes):
                    mask = first_lanes(depth - k, lanes)
                    for i, value in enumerate(transposed([(column + k).load(lanes, mask) for column in columns])):
                        put(k + i, j, value)
        with when((across != size) & (step != size)):
            for k in loop(word(0), depth):
                for j in loop(word(0), (width + (lanes - 1)) & -lanes):
                    put(k, j, Pointer(source + k * step + where(j < width, j, 0) * across, dtype).load())

    return emit
