"""Finds the strided loads or stores of a kernel that fill memory between them, as the parts of complex numbers do.

Apart, each needs a mask, which takes some processors many times as long as the shuffles that weave them into one.
"""

import math
from collections import defaultdict

from jitgrad.backends.cpu.form import STRIDES, Form
from jitgrad.lower.layout import positions
from jitgrad.lower.program import Fused

_COUNTS = (2, 4)

Weave = tuple[tuple[int, int], ...]  # each step, and how far beyond the first its elements lie


def _fills(weave: Weave, places: list[int]) -> bool:
    touched = sorted(place + shift for place in places for _, shift in weave)
    return len(weave) in _COUNTS and max(places) >= len(places) and touched == list(range(len(touched)))


def weaves_of(fused: Fused, form: Form) -> tuple[Weave, ...]:
    accesses = defaultdict(list)
    for i, step in enumerate(fused.steps) if form.lanes > 1 else ():
        if step.op in (("load",) if fused.reduced else ("load", "store")) and step.inner == bool(fused.reduced):
            (buffer, offset, strides), spacing = fused.operands[step.operand], form.spacings[step.operand]
            if isinstance(spacing, tuple) or STRIDES.get(spacing, 0) > 1:
                accesses[step.op, buffer, strides, spacing].append((offset, i))
    found, row = [], form.window if form.packed else ()
    for (*_, spacing), members in accesses.items() if not form.lanes % math.prod(row) else ():
        strides = spacing if isinstance(spacing, tuple) else (STRIDES[spacing],)
        places, left = positions((form.lanes // math.prod(row), *row), strides).ravel().tolist(), sorted(members)
        while left:
            weaves = (tuple((i, offset - left[0][0]) for offset, i in left[:count]) for count in _COUNTS)
            weave = next((x for x in weaves if _fills(x, places)), ())
            found += [weave] if weave else []
            left = left[len(weave) or 1 :]
    return tuple(found)
