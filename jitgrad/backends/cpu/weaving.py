"""Finds the accesses of a kernel that touch neighbours in memory, as those of a point's coordinates do.

Apart, each needs a mask or a hardware gather, which takes many times as long as the shuffles that weave them into one.
If they fill a run of memory between them, that is moved in whole vectors. Otherwise each lane has a record, such as a
row that an index picks, and the records are transposed.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jitgrad.graph.symbolic import Symbolic
from jitgrad.lower.layout import positions
from jitgrad.lower.program import Fused

MOST_WOVEN = 4
_WIDEST_GAP = 4  # in a record that is read


class Weave(NamedTuple):
    """Steps that are done as one."""

    steps: tuple[int, ...]
    shifts: tuple[int, ...]  # how far beyond the first step's elements those of each lie
    fills: bool


def _runs(members: list[tuple[int, int]], gap: int) -> Iterator[list[tuple[int, int]]]:
    start = 0
    for end in range(1, len(members) + 1):
        if end == len(members) or not 0 < members[end][0] - members[end - 1][0] <= gap:
            yield members[start:end]
            start = end


def _weave(members: list[tuple[int, int]], fills: bool) -> Weave:
    return Weave(tuple(i for _, i in members), tuple(offset - members[0][0] for offset, _ in members), fills)


def _filling(members: list[tuple[int, int]], places: list[int]) -> Iterator[Weave]:
    while members:
        for count in range(2, min(len(members), MOST_WOVEN) + 1):
            weave = _weave(members[:count], fills=True)
            touched = sorted(place + shift for place in places for shift in weave.shifts)
            if touched == list(range(len(touched))):
                yield weave
                members = members[count - 1 :]
                break
        members = members[1:]


def weaves_of(fused: Fused, known: list[tuple[int, ...] | None], shape: tuple[int, ...]) -> tuple[Weave, ...]:
    """`shape` is that of a vector. `known` has each operand's strides over that: none if they are found at run time,
    and None if it is not to be woven."""
    accesses = defaultdict(list)
    for i, step in enumerate(fused.steps):
        if step.op in ("load", "store", "gather") and np.dtype(step.dtype).itemsize >= 4:
            (buffer, offset, strides), own = fused.operands[step.operand], known[step.operand]
            if own is not None and type(offset) is not Symbolic:
                accesses[step.op, own, buffer, strides, step.inner, step.op == "gather" and step.args].append(
                    (offset, i)
                )
    found: list[Weave] = []
    for (op, own, *_), members in accesses.items():
        if not own or (op == "gather" and own == (0,)):
            runs = _runs(sorted(members), 1 if op == "store" else _WIDEST_GAP)
            found += [_weave(run, fills=False) for run in runs if len(run) > 1]
        elif op != "gather" and len(members) > 1:
            places = positions(shape, own).ravel().tolist()
            found += _filling(sorted(members), places) if max(places) >= math.prod(shape) else ()
    return tuple(found)
