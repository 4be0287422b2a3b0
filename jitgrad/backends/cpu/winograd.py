"""Describes a convolution by Winograd's method to its kernels, and splits it into tasks.

The scheme fixes the order of every sum, so the cut may depend on the number of threads.
"""

import itertools
import math

import numpy as np

from jitgrad.backends.cpu import blocks, loader, pool, target, tasks
from jitgrad.backends.cpu.winograd_blocks import Axis, Job, Piece, Scheme, Side, Task
from jitgrad.graph.sizes import Shape, c_strides
from jitgrad.lower.layout import ceiling
from jitgrad.lower.program import Access, Routine

_FLOAT = 4
_CYCLES_PER_TRANSFORMED_VECTOR = 4


def _axes(scheme: Scheme, role: str, shape: Shape) -> list[Axis]:
    axes = []
    for i, ((outputs, taps, step), (count, _, _, dilation, start)) in enumerate(zip(scheme.filterings, scheme.windows)):
        if role == "filter":
            axes.append(Axis(1, taps, 0, 0, 1, taps, _FLOAT * scheme.filter_layout[1 + i]))
            continue
        leap, stride = outputs * dilation, _FLOAT * c_strides(shape)[1 + i]
        axis = Axis(ceiling(count, leap) * dilation, outputs, 0, leap, dilation, count, stride)
        if role == "patch":
            limit = max(0, min(shape[1 + i], start + (count - 1) * step + (taps - 1) * dilation + 1))
            axis = axis._replace(size=(outputs - 1) * step + taps, start=start, leap=leap * step, limit=limit)
        axes.append(axis)
    return axes


def _side(
    scheme: Scheme, side: int, array: Access, shape: Shape, stored: Access | None, kept: blocks.Words
) -> list[int]:
    """The words of the left, the right or the result. Only the right lies in panels."""
    processor, role = target.current(), scheme.roles[side]
    panel, (items, channels) = processor.lanes(_FLOAT) * processor.tile_vectors, scheme.of_side(side, scheme.blocks)
    filterings = " ".join(",".join(map(str, x)) for x in scheme.filterings)
    code = loader.load("winograd", f"{'from' if side == 2 else 'to'} {role} {filterings}")
    offset, *_, stride, lane_stride = scheme.filter_layout if role == "filter" else (0, math.prod(shape[1:]), 1)
    place = array.memory.number, _FLOAT * (array.offset + offset), _FLOAT * stride, _FLOAT * lane_stride

    point, rooms = _FLOAT * scheme.point_floats(side, panel), [_FLOAT * n for n in scheme.scratch_floats(panel)]
    assert sum(rooms) <= blocks.SCRATCH_BYTES
    outside = sum(rooms[:3]) if side == 2 else kept.data(np.zeros(channels, np.float32))
    memory = -1, sum(rooms[:side]), 0, 0
    if stored:
        leap, across = scheme.points * point, ceiling(scheme.of_side(side, scheme.lengths)[1], channels)
        memory = stored.memory.number, _FLOAT * stored.offset, across * leap, leap
    strides = (items * panel, panel) if side == 1 else (panel, channels)
    words = Side._make([code, *place, outside, items, channels, *memory, point, *(_FLOAT * n for n in strides)])
    return [*words, *itertools.chain(*_axes(scheme, role, shape))]


def _spans(length: int, block: int, count: int) -> list[tuple[int, int]]:
    """At most so many, of whole blocks."""
    units = ceiling(length, block)
    return list(itertools.pairwise(sorted({min(units * i // count * block, length) for i in range(count + 1)})))


def _threads(cycles: float) -> int:
    return max(1, min(pool.shared.limit, int(math.sqrt(cycles / tasks.CYCLES_PER_THREAD) / 2)))


def _transform(routine: Routine, kept: blocks.Words) -> tasks.Kernel:
    scheme, side = routine.options["scheme"], routine.options["side"]
    words = _side(scheme, side, routine.inputs[0], routine.shapes[0], routine.outputs[0], kept)
    lengths = scheme.of_side(side, scheme.lengths)
    items, channels = (
        _spans(n, size, ceiling(n, size)) for n, size in zip(lengths, scheme.of_side(side, scheme.blocks))
    )
    boxes: list[tuple[int, ...]] = [Piece(*down, *across) for down in items for across in channels]
    cycles = _CYCLES_PER_TRANSFORMED_VECTOR * scheme.points * math.prod(lengths) / target.current().lanes(_FLOAT)
    return tasks.Kernel(words[0], words, tasks.Split(boxes, min(_threads(cycles), len(boxes)), cycles))


def plan(routine: Routine, kept: blocks.Words) -> tasks.Kernel:
    """The kernel of `winograd`, or of `winograd_transform`."""
    if routine.name == "winograd_transform":
        return _transform(routine, kept)
    scheme: Scheme = routine.options["scheme"]
    ready = iter(routine.inputs[2:])
    stored = [next(ready) if is_stored else None for is_stored in (*scheme.stored, False)]
    arrays = zip([*routine.inputs[:2], *routine.outputs], [*routine.shapes[:2], *routine.made], stored)
    left, right, result = (kept.block(_side(scheme, side, *x, kept)) for side, x in enumerate(arrays))
    repair = loader.load("winograd", f"repair {scheme.roles[2]}")
    job = Job(left, right, result, scheme.points, scheme.is_gradient, repair, *(x.stride for x in scheme.filterings))

    (rows, depth, columns), (row_block, depth_block, column_block) = scheme.lengths, scheme.blocks
    cycles = scheme.points * rows * depth * columns / target.current().lanes(_FLOAT) / 1.5
    count = ceiling(tasks.task_count(cycles, threads := _threads(cycles)), scheme.parts)
    down = _spans(rows, row_block, count)
    across = _spans(columns, column_block, ceiling(count, len(down)))
    parts = enumerate(_spans(depth, depth_block, scheme.parts))
    boxes: list[tuple[int, ...]] = [Task(*i, *j, *k, part * rows) for part, k in parts for i in down for j in across]
    return tasks.Kernel(loader.load("winograd", "product"), job, tasks.Split(boxes, min(threads, len(boxes)), cycles))
