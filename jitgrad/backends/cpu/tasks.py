"""Splits instructions into tasks for threads, and a matmul into blocks for the caches.

Only kept axes are split among threads, so every sum runs in one order whatever their number. Costs are rough cycles.
"""

import itertools
import math
from typing import NamedTuple

from jitgrad.backends.cpu import blocks
from jitgrad.backends.cpu.source import Form
from jitgrad.backends.cpu.target import Target
from jitgrad.graph.elementwise import REDUCTIONS
from jitgrad.graph.node import Shape
from jitgrad.lower.expand import Tuning
from jitgrad.lower.program import Fused, Matmul

CYCLES_PER_THREAD = 3000  # less is not worth the handover, nor the data's move to another core
CYCLES_PER_TASK = 400_000  # a thread's share is cut into tasks of this size, for the others to steal
TASKS_PER_THREAD = 8

_CYCLES_PER_VECTOR = {
    **dict.fromkeys(("exp", "expm1", "log", "log1p", "tanh", "sin", "cos", "gather", "scatter"), 12.0),
    **dict.fromkeys(("tan", "sinh", "cosh", "arcsin", "arccos", "arctan", "arctan2", "power", "fmod"), 300.0),
    **dict.fromkeys(("divide", "sqrt"), 4.0),
    **dict.fromkeys(("load", "store", *REDUCTIONS), 1.5),
    "constant": 0.0,
}
_CYCLES_ACROSS_LANES = 20
_CYCLES_PER_PACKED_VECTOR = 4


def _reduction_parts(results: int, length: int, along_rows: bool) -> int:
    if along_rows:
        return min(length >> 14, 256) if results < 32 and length >= 1 << 16 else 1
    # A walk down whole columns of a large array defeats the caches, so each part takes a band of rows.
    return min(length // max(32, (1 << 15) // results), 4096) if results * length >= 1 << 18 else 1


def _matmul_parts(batch: int, rows: int, columns: int, depth: int) -> int:
    return min(depth >> 11, 64) if batch * rows * columns <= 1 << 12 and depth >= 1 << 13 else 1


TUNING = Tuning(_reduction_parts, _matmul_parts)


class Split(NamedTuple):
    boxes: list[tuple[int, ...]]
    threads: int
    cycles: float


def _ceiling(a: int, b: int) -> int:
    return -(-a // b)


def _boxes(shape: Shape, grains: Shape, counts: list[int]) -> list[tuple[int, ...]]:
    """Cuts each axis into nearly equal pieces, at multiples of its grain."""
    spans = []
    for length, grain, count in zip(shape, grains, counts):
        units = _ceiling(length, grain)
        spans.append(list(itertools.pairwise(min(units * i // count * grain, length) for i in range(count + 1))))
    return [sum(box, ()) for box in itertools.product(*spans)]


def _counts(shape: Shape, grains: Shape, tasks: int) -> list[int]:
    """Cuts outer axes first. An axis too short to share out evenly is cut fully, and the next one too."""
    counts = []
    for length, grain in zip(shape, grains):
        units = _ceiling(length, grain)
        counts.append(tasks if units >= 4 * tasks or units % tasks == 0 else min(units, 4 * tasks))
        tasks = 1 if counts[-1] >= tasks else _ceiling(2 * tasks, counts[-1]) if counts[-1] > 1 else tasks
    return counts


def _threads_and_tasks(cycles: float, threads: int) -> tuple[int, int]:
    threads = max(1, min(threads, int(cycles / CYCLES_PER_THREAD), round(math.sqrt(2 * cycles / CYCLES_PER_THREAD))))
    each = max(1, min(TASKS_PER_THREAD, int(cycles / threads / CYCLES_PER_TASK)))
    return threads, threads * each if threads > 1 else 1


def _fused_cycles(fused: Fused, form: Form) -> float:
    length = (fused.kept + fused.reduced)[form.vector_axis]
    vectors = fused.size / length * _ceiling(length, form.lanes)
    each = sum(_CYCLES_PER_VECTOR.get(step.op, 0.4) for step in fused.steps if step.inner or not fused.reduced)
    each += form.lanes * form.spacings.count("spread") * (not fused.reduced)
    reductions = sum(step.op in REDUCTIONS for step in fused.steps)
    rows = math.prod(fused.kept) if form.vector_axis >= form.kept_rank else 0
    return vectors * (each + reductions) + rows * reductions * _CYCLES_ACROSS_LANES


def split_fused(fused: Fused, form: Form, threads: int) -> Split:
    cycles = _fused_cycles(fused, form)
    threads, tasks = _threads_and_tasks(cycles, threads)
    grains = tuple(16 if axis == form.vector_axis else 1 for axis in range(form.kept_rank))
    boxes = _boxes(fused.kept, grains, _counts(fused.kept, grains, tasks))
    return Split(boxes, min(threads, len(boxes)), cycles)


class Blocking(NamedTuple):
    depth_block: int
    row_block: int
    column_block: int
    packs_a: bool
    packs_b: bool


def _itemsize(matmul: Matmul) -> int:
    assert matmul.a.buffer
    return matmul.a.buffer.dtype.itemsize


def blocking(matmul: Matmul, target: Target) -> Blocking:
    """A block of `b` stays in the second-level cache while strips of `a` pass by it."""
    rows, columns = matmul.epilogue.kept[-2:]
    itemsize = _itemsize(matmul)
    lanes = target.lanes(itemsize)
    panel = lanes * target.tile_vectors
    depth_block = _ceiling(matmul.depth, _ceiling(matmul.depth, 1024 if rows <= 128 else 512))
    panels = min(
        blocks.B_BYTES // (_ceiling(depth_block, lanes) * lanes * itemsize * panel), 1024 // (itemsize * panel)
    )
    column_block = min(panels, _ceiling(columns, panel)) * panel
    row_block = blocks.C_BYTES // (column_block * itemsize) if depth_block < matmul.depth else rows
    (a_row, a_step), (b_step, b_column) = matmul.a.strides[-2:], matmul.b.strides[-2:]
    packs_a = a_row == 1 and columns > panel and depth_block * a_step * itemsize > 256 << 10
    packs_b = b_column != 1 or (rows > 2 * blocks.STRIP_ROWS and depth_block * abs(b_step) * itemsize > 64 << 10)
    return Blocking(depth_block, row_block, column_block, packs_a, packs_b)


def split_matmul(matmul: Matmul, form: Form, target: Target, threads: int) -> Split:
    *batch, rows, columns = shape = matmul.epilogue.kept
    lanes = target.lanes(_itemsize(matmul))
    vectors = _ceiling(columns, lanes) * matmul.depth
    cycles = math.prod(batch) * vectors * (rows / 2 + 1) + _fused_cycles(matmul.epilogue, form)
    threads, tasks = _threads_and_tasks(cycles, threads)
    counts = _counts(tuple(batch), (1,) * len(batch), tasks)
    tasks = _ceiling(tasks, math.prod(counts))
    grains = 2, lanes * (target.tile_vectors if columns > tasks * lanes * target.tile_vectors else 1)

    def span(cuts: tuple[int, int]) -> float:
        """The time until the last thread ends. Every task reads its own rows of `a` and columns of `b`."""
        height, width = (
            _ceiling(_ceiling(n, grain), cut) * grain for n, grain, cut in zip((rows, columns), grains, cuts)
        )
        narrow = 1.3 if width < lanes * target.tile_vectors else 1
        each = narrow * height * width / lanes / 2 + _CYCLES_PER_PACKED_VECTOR * (width + height / 2) / lanes
        return _ceiling(cuts[0] * cuts[1] * math.prod(counts), threads) * each

    most_rows, most_columns = _ceiling(rows, grains[0]), _ceiling(columns, grains[1])
    cuts = min(((min(_ceiling(tasks, n), most_rows), n) for n in range(1, min(tasks, most_columns) + 1)), key=span)
    boxes = _boxes(shape, (1,) * len(batch) + grains, [*counts, *cuts])
    return Split(boxes, min(threads, len(boxes)), cycles)
