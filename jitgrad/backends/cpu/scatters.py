"""Scatters of whole rows, as in the gradient of a lookup, or a sum of messages along the edges of a graph.

Indices may repeat, and threads that shared out the columns would share every line of the cache. So the target is dealt
out in stripes of rows. Each task looks at all the indices, and adds only the rows that fall in its stripes, in order.
Its range on the last axis stands for the same share of the stripes, so a box that is whole still means all the work.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from jitgrad.graph.sizes import Size
from jitgrad.graph.symbolic import hint
from jitgrad.lower.program import Fused, Step

STRIPES = 64  # after so many, their owners repeat
_ROUNDS = 4  # of stripes in a target, which evens out indices that crowd at one end
_NARROWEST_ROW, _MOST_LISTED = 8, 4


class Rows(NamedTuple):
    """How a kernel scatters rows. The positions of its `listed` steps are worked out ahead of the rows."""

    rank: int  # the last kept axes, which make up a row
    listed: tuple[int, ...]  # some gathers of whole rows, and last the scatter
    steady: tuple[int, ...]  # the steps that are the same all along the last axis
    spacings: tuple[tuple[int, object], ...] = ()  # along the terms, of each operand that the positions come from


def needed(steps: tuple[Step, ...], wanted: Iterable[int]) -> list[int]:
    """The steps that lead to these, in order."""
    found = set(wanted)
    for i in reversed(range(len(steps))):
        found.update(steps[i].args if i in found else ())
    return sorted(found)


def _steady(fused: Fused, axes: range) -> tuple[int, ...]:
    found: dict[int, None] = {}
    for i, step in enumerate(fused.steps):
        moves = step.is_access and any(fused.operands[step.operand].strides[axis] for axis in axes)
        if not moves and all(arg in found for arg in step.args):
            found[i] = None
    return tuple(found)


def rows_of(fused: Fused) -> Rows | None:
    """None unless the kernel scatters whole rows."""
    steps, kept, end = fused.steps, fused.kept, len(fused.kept)
    if steps[-1].op != "scatter" or len(fused.reduced) != 1 or kept[-1] < _NARROWEST_ROW:
        return None
    if any(x.strides[end - 1] not in (0, 1) for x in fused.operands):
        return None
    start, strides = end, fused.operands[steps[-1].operand].strides
    while start and strides[start - 1] == math.prod(kept[start:]):
        if steps[-1].args[-1] not in _steady(fused, range(start - 1, end)):
            break
        start -= 1
    if start == end:
        return None
    in_row, steady = _steady(fused, range(start, end)), _steady(fused, range(end - 1, end))
    gathers = [i for i, x in enumerate(steps) if x.op == "gather" and x.args[-1] in in_row and i not in steady]
    return Rows(end - start, (*gathers[: _MOST_LISTED - 1], len(steps) - 1), steady)


def words_of(fused: Fused) -> list[Size]:
    """For a scatter of rows: the length of the last axis, and the logarithm of the elements in a stripe."""
    if not (rows := rows_of(fused)):
        return []
    target = fused.operands[fused.steps[-1].operand].memory
    elements = hint(math.prod(target.shape)) // hint(math.prod(fused.kept[: -rows.rank]))
    return [fused.kept[-1], (elements // (2 * STRIPES * _ROUNDS)).bit_length()]
