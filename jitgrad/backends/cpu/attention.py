"""Describes attention to its kernels, and splits it into tasks.

A task takes some heads, or part of one. Every sum runs in the same order however the work is cut, so the cut may depend
on the number of threads.
"""

import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from jitgrad.backends.attention import Sizes, dtypes_of, matrices_of, sizes_of
from jitgrad.backends.cpu import blocks, loader, pool, target, tasks
from jitgrad.backends.cpu.attention_blocks import PADDING, PITCH, Areas, Job, Task
from jitgrad.graph.sizes import Shape
from jitgrad.graph.symbolic import derived, hint, minimum, pin
from jitgrad.lower.layout import ceiling
from jitgrad.lower.program import Routine

_RESIDENT_BYTES = 512 << 10  # of a group of blocks, which stays in the second-level cache while the others pass by
_LARGEST_GROUP = 8
_CYCLES_PER_WEIGHT_VECTOR = 8  # apart from the products


def _areas(sizes: Sizes, block: int, backward: bool) -> tuple[Areas, int, int]:
    """The areas, their total size, and the number of blocks in a group."""
    narrow, wide = (ceiling(n, PADDING) * PADDING for n in (sizes.features, sizes.values))
    fitting = _RESIDENT_BYTES // (PITCH * (narrow + wide) * (1 + backward))
    group = max(1, min(fitting, _LARGEST_GROUP, ceiling(hint(sizes.keys if backward else sizes.queries), block)))
    across, down, most = group if backward else 1, 1 if backward else group, max(narrow, wide)
    both = [block, block, block, PADDING * down, most, narrow * down, most * down, narrow * across, wide * across]
    rows = both + [n * backward for n in (narrow, wide, wide, narrow * group, wide * group)]
    *offsets, total = itertools.accumulate((PITCH * n for n in rows), initial=0)
    return Areas(*offsets), total, group


def _spans(weights: np.ndarray, count: int, block: int, length: int) -> Iterator[tuple[int, int]]:
    """Cuts a run of blocks into at most `count` spans of nearly equal weight."""
    middles = np.cumsum(weights) - weights / 2
    cuts = np.searchsorted(middles, weights.sum() * np.arange(1, count) / count)
    edges = sorted({0, *(int(cut) * block for cut in cuts if cut * block < hint(length))})
    return itertools.pairwise([*(minimum(edge, length) for edge in edges), length])


def _tasks(heads: int, sizes: Sizes, tiles: list[np.ndarray], block: int, parts: int, backward: bool) -> list[Task]:
    """Tasks for `parts` parts of each head. `tiles` counts those of each block of queries, and of keys."""
    whole = Task(0, 0, 0, sizes.queries, 0, sizes.keys)
    # Blocks of queries would race for the gradients of keys, so those get tasks of their own, at 7 products for 5.
    pieces = [
        whole._replace(first_query=start, last_query=stop, for_keys=False)
        for start, stop in _spans(tiles[0], parts, block, sizes.queries)
    ]
    if backward:
        spans = _spans(tiles[1], parts, block, sizes.keys)
        by_keys = [whole._replace(first_key=start, last_key=stop, for_queries=False) for start, stop in spans]
        pieces = [piece for pair in itertools.zip_longest(by_keys, pieces) for piece in pair if piece]
    return [piece._replace(first_head=head, last_head=head + 1) for head in range(heads) for piece in pieces]


def _split(heads: int, sizes: Sizes, causal: bool, backward: bool, itemsize: int) -> tuple[list[Task], int, float]:
    """The tasks, the number of threads, and rough cycles."""
    block, lanes = PITCH // itemsize, target.current().lanes(itemsize)
    queries, keys, features, values = map(hint, sizes)
    down, across = ceiling(queries, block), ceiling(keys, block)
    tiles = [np.full(down, across), np.full(across, down)]
    if causal:
        tiles = [np.minimum(np.arange(down) + 1, across), np.maximum(down - np.arange(across), 0)]
    vectors = tiles[0].sum() * min(block, keys) * ceiling(min(block, queries), lanes)
    each = (features + values) * (1.25 if backward else 0.5) + _CYCLES_PER_WEIGHT_VECTOR
    cycles = float(hint(heads) * vectors * each)
    threads = max(1, min(pool.shared.limit, int(math.sqrt(cycles / tasks.CYCLES_PER_THREAD) / 2)))
    count = tasks.task_count(cycles, threads)
    waste = ceiling(hint(heads), threads) * threads / hint(heads)  # of taking whole heads
    if down > 1 and waste > (1.5 if backward else 1.1):
        found = _tasks(pin(heads), sizes, tiles, block, threads * ceiling(count, threads * pin(heads)), backward)
    else:
        count = min(count, hint(heads))
        spans = itertools.pairwise(heads * i // count for i in range(count + 1))
        found = [Task(*span, 0, sizes.queries, 0, sizes.keys) for span in spans]
    return found, min(threads, len(found)), cycles


@functools.lru_cache(maxsize=16)
def _heads(batch: Shape) -> np.ndarray:
    """A row for each head: one, and then its indices."""
    return np.insert(np.indices(batch).reshape(len(batch), math.prod(batch)), 0, 1, 0).T.astype(np.int64)


def _starts(rank: int, *numbers: int) -> np.ndarray:
    """Where each head's matrices start, given the batch and then the offset and the strides of each matrix."""
    return _heads(numbers[:rank]).dot(np.array(numbers[rank:], np.int64).reshape(-1, rank + 1).T)


def plan(routine: Routine, kept: blocks.Words) -> tasks.Kernel:
    """The kernel of attention, or of its gradient."""
    (batch, sizes), matrices, dtypes = sizes_of(routine), matrices_of(routine), dtypes_of(routine)
    causal, backward, itemsize = routine.options["causal"], "dq" in matrices, np.dtype(dtypes["q"]).itemsize
    areas, work_bytes, group = _areas(sizes, PITCH // itemsize, backward)
    strided = [x for y in matrices.values() for x in (y.memory.number, *(y.itemsize * n for n in y.strides[-2:]))]
    steps = [x.itemsize * n for x in matrices.values() for n in (x.offset, *x.strides[: len(batch)])]
    starts = derived(_starts, len(batch), *batch, *steps)

    described = " ".join(f"{name}:{dtype}" for name, dtype in dtypes.items())
    code = loader.load("attention", described)
    product, pack = (loader.load("attention", f"{name}:{dtypes['q']}") for name in ("product", "pack"))
    scale = int(np.float64(routine.options["scale"]).view(np.int64))
    job = Job(scale, causal, group * PITCH // itemsize, kept.data(starts), product, pack)

    found, threads, cycles = _split(math.prod(batch), sizes, causal, backward, itemsize)
    if work_bytes > blocks.SCRATCH_BYTES:
        found = [task._replace(work=kept.room(work_bytes)) for task in found]
    return tasks.Kernel(code, [*job, *sizes, *areas, *strided], tasks.Split(list(found), threads, cycles))
