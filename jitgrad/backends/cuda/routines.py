"""Turns routines into tasks: our own kernels for scans and sorts; cuSOLVER or cuBLAS for the rest.

The libraries work in place, so an input is first copied to the output, whose address does not move between calls.
"""

import math

import numpy as np

from jitgrad.backends.cuda.launch import Kernel, Launch, LibraryFactoring, LibrarySolve, Stack
from jitgrad.backends.cuda.source import address_of, place_of
from jitgrad.backends.cuda.tasks import Planner
from jitgrad.backends.cuda.tuning import BLOCK, WARP, power_of_two
from jitgrad.graph.build import INDEX
from jitgrad.lower.layout import ceiling, contiguous
from jitgrad.lower.program import Access, Buffer, Fused, Routine, Step, copy_of, whole

SCAN_UNROLL = 4  # neighbours that a thread of a scan takes at once
SORTED_RUN = 32  # elements that are sorted by counting, before merges begin
LONGEST_WALK = 1024  # a longer row is scanned in parts, unless the rows alone fill the card
_ROWS_THAT_FILL = 4096
_SIDE_PER_MATRIX = 128  # a batched call wins when there is a matrix for each so many rows of one

_STATUS = np.dtype(np.int32)


def launch(recipe: str, threads: int, *words: int, block: int = BLOCK) -> Launch:
    """At least so many threads of the kernel that a call in `native.routines` makes."""
    source = f"from jitgrad.backends.cuda.native import routines\nkernel = routines.{recipe}\n"
    blocks, size = ceiling(threads, block), min(block, ceiling(threads, WARP) * WARP)
    return Launch(Kernel(source, ("int64",) * len(words), BLOCK), blocks, size, tuple(map(np.int64, words)))


def _address(planner: Planner, buffer: Buffer | None) -> int:
    return planner.locate(buffer).address if buffer else 0


def _scan(planner: Planner, source: Access, target: Buffer, length: int, op: str) -> None:
    """A long row takes three steps: the total of each part, a scan of those, and the parts again."""
    rows = math.prod(target.shape) // length
    wide = np.dtype(np.float64) if target.dtype.kind == "f" else INDEX
    part = length if rows >= _ROWS_THAT_FILL else min(length, LONGEST_WALK)
    team, parts = min(WARP, power_of_two(ceiling(part, SCAN_UNROLL))), ceiling(length, part)

    def walk(target: Buffer | None, carries: Buffer | None, totals: Buffer | None) -> None:
        addresses = *place_of(source, planner.locate), *(_address(planner, x) for x in (target, carries, totals))
        work = launch(recipe, rows * parts * team, *addresses, rows, length, part, team)
        planner.add(work, [source.buffer, carries], [target, totals])

    recipe, carries = f"scan({op!r}, {target.dtype.name!r}, {wide.name!r})", None
    if parts > 1:
        totals, carries = (planner.spare((role, rows, parts, wide), (rows, parts), wide) for role in "tc")
        walk(None, None, totals)
        _scan(planner, whole(totals), carries, parts, op)
    walk(target, carries, None)


def argsort(planner: Planner, source: Access, order: Buffer, ordered: Buffer | None = None) -> None:
    """Passes go back and forth between two pairs of keys and places, and the last one ends in `order` and `ordered`."""
    count, length, dtype = math.prod(order.shape), order.shape[-1], source.memory.dtype
    merges, places = (ceiling(length, SORTED_RUN) - 1).bit_length(), None
    for done, left in enumerate(range(merges, -1, -1)):
        keys = planner.spare(("keys", left % 2, count, dtype), (count,), dtype) if left else ordered
        moved = planner.spare(("places", count), (count,), INDEX) if left % 2 else order
        words = *place_of(source, planner.locate), *(_address(planner, x) for x in (places, keys, moved))
        work = launch(f"sort({dtype.name!r})", count, *words, count, length, SORTED_RUN << done >> 1)
        planner.add(work, [source.buffer, places], [keys, moved])
        source, places = whole(keys or order), moved


def _is_batched(count: int, side: int) -> bool:
    return count > 1 and side <= _SIDE_PER_MATRIX * count


def _stack(planner: Planner, access: Access, shape: tuple[int, ...], side: int) -> tuple[Stack, list[Buffer | None]]:
    """Matrices at a fixed address, and the buffers to wait for. Batched calls want a table of each one's address."""
    count, stride = math.prod(shape[:-2]), math.prod(shape[-2:]) * access.itemsize
    start = address_of(access, planner.locate)
    table = planner.positions(start, (count,), (stride,)) if _is_batched(count, side) else None
    return Stack(start, stride, count, _address(planner, table)), [access.buffer, table]


def _factorise(
    planner: Planner, name: str, source: Access, matrices: Buffer, status: Buffer, extra: Buffer | None = None
) -> None:
    side = matrices.shape[-1]
    planner.compute(copy_of(source, matrices))
    stack, reads = _stack(planner, whole(matrices), matrices.shape, side)
    call = LibraryFactoring(name, stack, side, matrices.dtype, _address(planner, status), _address(planner, extra))
    planner.add(call, reads, [matrices, status, extra])


def _swapped(access: Access) -> Access:
    return access._replace(strides=(*access.strides[:-2], access.strides[-1], access.strides[-2]))


def _cumulate(planner: Planner, source: Access, target: Buffer, op: str) -> None:
    """Scans run along rows, so several columns are transposed on the way in and out."""
    *batch, length, width = target.shape
    shape, dtype = (*batch, width, length), target.dtype
    if width == 1:
        _scan(planner, source, target, length, op)
        return
    rows, totals = (planner.spare((role, shape, dtype), shape, dtype) for role in ("rows", "totals"))
    planner.compute(copy_of(_swapped(source), rows))
    _scan(planner, whole(rows), totals, length, op)
    planner.compute(copy_of(_swapped(whole(totals)), target))


def _cholesky(planner: Planner, source: Access, factor: Buffer, status: Buffer) -> None:
    """cuSOLVER is quickest on its own lower triangle, so the copies in and out transpose."""
    shape, dtype = factor.shape, factor.dtype
    work = planner.spare((shape, dtype), shape, dtype)
    _factorise(planner, "cholesky", _swapped(source), work, status)
    steps = (
        Step("iota", INDEX.name, (), 0),
        Step("constant", INDEX.name, (), 0),
        Step("greater_equal", "bool", (0, 1)),
        Step("load", dtype.name, (), 1),
        Step("constant", dtype.name, (), 1),
        Step("where", dtype.name, (2, 3, 4)),
        Step("store", dtype.name, (5,), 2),
    )
    below = Access(None, 0, (0,) * (len(shape) - 2) + (1, -1))
    planner.compute(Fused(steps, [below, _swapped(whole(work)), whole(factor)], [np.int64(0), dtype.type(0)], shape))


def _lu(planner: Planner, source: Access, factors: Buffer, order: Buffer, signs: Buffer) -> None:
    pivots, status = (planner.spare((x.shape, _STATUS), x.shape, _STATUS) for x in (order, signs))
    _factorise(planner, "lu", source, factors, status, pivots)
    count, side, dtype = math.prod(signs.shape), order.shape[-1], signs.dtype.name
    words, size = (*place_of(source, planner.locate), _address(planner, factors)), math.prod(factors.shape)
    if _is_batched(count, side):
        block = min(BLOCK, ceiling(side, WARP) * WARP)
        work = launch(f"repair({dtype!r})", count * block, *words, _address(planner, pivots), side, block=block)
        planner.add(work, [source.buffer], [factors, pivots])
    planner.add(launch(f"poison({dtype!r})", size, *words, size, side), [source.buffer], [factors])
    addresses = (_address(planner, x) for x in (pivots, order, signs))
    work = launch(f"permutation({dtype!r})", count * side, *addresses, count * side, side)
    planner.add(work, [pivots], [order, signs])


def _eigh(planner: Planner, source: Access, values: Buffer, status: Buffer, rows: Buffer | None = None) -> None:
    shape = (*values.shape, values.shape[-1])
    matrices = rows or planner.spare((shape, values.dtype), shape, values.dtype)
    _factorise(planner, "eigh" if rows else "eigvalsh", source, matrices, status, values)


def _triangular_solve(planner: Planner, routine: Routine, source: Access) -> None:
    (x,), shape = routine.written, routine.shapes[0]
    planner.compute(copy_of(source, x))
    triangles, reads = _stack(planner, planner.fixed(routine.inputs[0]), shape, shape[-1])
    sides, more = _stack(planner, whole(x), x.shape, shape[-1])
    planner.add(LibrarySolve(triangles, sides, x.shape[-2], x.shape[-1], x.dtype, **routine.options), reads + more, [x])


def plan(routine: Routine, planner: Planner) -> None:
    """Adds the routine's tasks."""
    outputs = routine.written
    source = routine.inputs[-1]._replace(strides=contiguous(routine.shapes[-1]).strides)
    match routine.name:
        case "cumulate":
            _cumulate(planner, source, outputs[0], routine.options["op"])
        case "sort":
            shape = routine.shapes[0]
            argsort(planner, source, planner.spare(("order", shape), shape, INDEX), *outputs)
        case "argsort":
            argsort(planner, source, *outputs)
        case "cholesky":
            _cholesky(planner, source, *outputs)
        case "lu":
            _lu(planner, source, *outputs)
        case "eigh":
            _eigh(planner, source, *outputs)
        case "triangular_solve":
            _triangular_solve(planner, routine, source)
        case name:
            raise NotImplementedError(f"the CUDA backend has no routine named {name}")
