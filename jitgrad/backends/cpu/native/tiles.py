"""The inner loops of the matmul, on explicit vectors. Addresses and strides are in bytes."""

from collections.abc import Callable
from functools import partial

import numpy as np
from llvmlite import ir

from jitgrad.backends.cpu.native.vector import (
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

_ZERO = partial(constant, 0, INDEX)
TILE_ROWS = 6
PACE = 32


def _prefetch(address: Value) -> None:
    """For reading, into the second-level cache."""
    pointer = builder().inttoptr(address.ir, I32.as_pointer())
    call("llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2), I32(1))


def register_tile(
    dtype: np.dtype, lanes: int, rows: int, vectors: int, gathered: bool = False, queue: Value | None = None
) -> Callable[..., None]:
    """`c (+)= a @ b` for a tile whose sums stay in registers.

    `b` and `c` are whole vectors wide, and `c` has room for every row. Past `live` rows, the last row of `a` repeats.
    Each call sums from zero and adds to `c` at the end, which keeps the rounding error of a long product small.
    If `a` is gathered, each of its two strides is replaced by the address of a table of offsets.
    A `queue` is two words, a place in a list of addresses and the pace along it, both times `PACE`. Each step of the
    depth then prefetches one address, so that memory is read while the arithmetic goes on.
    """

    def offset(stride: Value, i: Value) -> Value:
        return (Pointer(stride, INDEX) + i).load() if gathered else i * stride

    def emit(a, a_row, a_step, live, b, b_step, c, c_row, depth, adds):  # type: ignore[no-untyped-def]
        starts = [a + offset(a_row, where(live > i, i, live - 1)) for i in range(rows)]
        zero = constant(0, dtype).repeated(lanes)
        sums = {(i, j): Cell(zero) for i in range(rows) for j in range(vectors)}
        if queue is not None:
            place, pace = ((Pointer(queue, INDEX) + i).load() for i in range(2))
            Pointer(queue, INDEX).store(place + depth * pace)
        for k in loop(_ZERO(), depth):
            if queue is not None:
                _prefetch(Pointer((place + k * pace >> PACE.bit_length() - 1) & -INDEX.itemsize, INDEX).load())
            right = [(Pointer(b + k * b_step, dtype) + j * lanes).load(lanes) for j in range(vectors)]
            along = offset(a_step, k)
            for i in range(rows):
                left = Pointer(starts[i] + along, dtype).load().repeated(lanes)
                for j in range(vectors):
                    sums[i, j].set(fma(left, right[j], sums[i, j].get()))
        places = {(i, j): Pointer(c + i * c_row, dtype) + j * lanes for i, j in sums}
        with when(adds != 0):
            for at, total in sums.items():
                total.set(total.get() + places[at].load(lanes))
        for at, total in sums.items():
            places[at].store(total.get())

    return emit


def panel_product(
    dtype: np.dtype, lanes: int, widest: int, gathered: bool = False, streams: bool = False
) -> Callable[..., None]:
    """`c (+)= a @ b` for a strip of `a` and a panel of `b`, by the tiles that suit its width and height."""

    def emit(a, a_row, a_step, height, b, b_step, width, c, c_row, depth, adds, queue=None):  # type: ignore[no-untyped-def]
        for vectors in range(1, widest + 1):
            # A narrow tile needs more rows to hide the latency of its sums.
            heights = (TILE_ROWS, 4, 2) if vectors == widest else (8, 4)
            with when((width > (vectors - 1) * lanes) & (width <= vectors * lanes)):
                done = _ZERO()
                for rows, shorter in zip(heights, (*heights[1:], 0)):
                    reached = Cell(done)
                    for i in loop(done, height - shorter, rows):
                        tile = register_tile(
                            dtype,
                            lanes,
                            rows,
                            vectors,
                            gathered,
                            queue if streams and (vectors, rows) == (widest, TILE_ROWS) else None,
                        )
                        start = (a, a_row + i * INDEX.itemsize) if gathered else (a + i * a_row, a_row)
                        tile(*start, a_step, height - i, b, b_step, c + i * c_row, c_row, depth, adds)
                        reached.set(i + rows)
                    done = reached.get()

    return emit


def packer(dtype: np.dtype, lanes: int) -> Callable[..., None]:
    """Copies `depth` rows of `width` elements into adjacent ones, padded to whole vectors.

    The target needs room for `depth` rounded up to a whole vector.
    """
    size = dtype.itemsize

    def emit(target, pitch, source, step, across, depth, width):  # type: ignore[no-untyped-def]
        whole = width & -lanes

        def put(k: Value, j: Value, value: Value) -> None:
            (Pointer(target + k * pitch, dtype) + j).store(value)

        with when(across == size):
            for k in loop(_ZERO(), depth):
                row = Pointer(source + k * step, dtype)
                for j in loop(_ZERO(), whole, lanes):
                    put(k, j, (row + j).load(lanes))
                with when(whole < width):
                    put(k, whole, (row + whole).load(lanes, first_lanes(width - whole, lanes)))
        with when((across != size) & (step == size)):
            for j in loop(_ZERO(), width, lanes):
                columns = [Pointer(source + where(j + i < width, j + i, j) * across, dtype) for i in range(lanes)]
                for k in loop(_ZERO(), depth, lanes):
                    mask = first_lanes(depth - k, lanes)
                    for i, value in enumerate(transposed([(column + k).load(lanes, mask) for column in columns])):
                        put(k + i, j, value)
        with when((across != size) & (step != size)):
            for k in loop(_ZERO(), depth):
                for j in loop(_ZERO(), (width + (lanes - 1)) & -lanes):
                    put(k, j, Pointer(source + k * step + where(j < width, j, 0) * across, dtype).load())

    return emit
