"""Describes sparse products to their kernels.

A task takes some groups of terms, and each group makes its own part of the result. So every sum runs in one order,
however the work is cut.
"""

import itertools
import math

import numpy as np

from jitgrad.backends.cpu import blocks, loader, pool, target, tasks
from jitgrad.lower.layout import ceiling
from jitgrad.lower.program import Routine

_MOST_VECTORS = 8  # of a row, which stay in registers
_CYCLES_PER_GROUP = 8


def _split(starts: np.ndarray, batch: int, cycles_per_term: float) -> tasks.Split:
    """Each box has a range of the batch, and a range of groups with its share of the work."""
    reached = cycles_per_term * starts + _CYCLES_PER_GROUP * np.arange(len(starts))
    cycles = batch * float(reached[-1])
    threads = max(1, min(pool.shared.limit, int(math.sqrt(cycles / tasks.CYCLES_PER_THREAD) / 2)))
    count = tasks.task_count(cycles, threads)
    parts = ceiling(count, batch)
    cuts = np.searchsorted(reached, reached[-1] * np.arange(parts) / parts).tolist()
    items = itertools.pairwise(sorted({batch * i // count for i in range(count + 1)}))
    spans = itertools.pairwise(sorted({*cuts, len(starts) - 1}))
    boxes: list[tuple[int, ...]] = [(*item, *span) for item, span in itertools.product(items, spans)]
    return tasks.Split(boxes, min(threads, len(boxes)), cycles)


def plan(routine: Routine, kept: blocks.Words) -> tasks.Kernel:
    """The kernel of `sparse_product` or `sampled_product`."""
    terms, dtype, (*leading, _, width) = routine.options["terms"], routine.written[0].dtype, routine.shapes[1]
    batch, lanes = math.prod(leading), min(target.current().lanes(dtype.itemsize), 1 << width.bit_length() - 1)
    vectors = ceiling(width, lanes)
    if routine.name == "sparse_product":
        groups, held = terms.by_rows, ceiling(vectors, ceiling(vectors, _MOST_VECTORS))
        variant = f"{lanes} {held} {int(terms.is_in_order)}"
    else:
        groups, variant = terms.by_places, f"{lanes}"
    words = [width, *map(kept.data, groups)]
    for access, shape in zip(routine.accesses, [*routine.shapes, *routine.made]):
        words += [access.memory.number, access.itemsize * access.offset, math.prod(shape) // batch]
    code = loader.load("sparse", f"{routine.name} {dtype.name} {groups.starts.dtype.name} {variant}")
    return tasks.Kernel(code, words, _split(groups.starts, batch, 1.0 + 2 * vectors))
