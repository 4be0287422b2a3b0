"""Finds the strided stores of a kernel that fill memory between them, as the parts of complex numbers do.

Apart, each is a masked store, which takes some processors many times as long as the shuffles that weave them into one.
"""

import math
from collections import defaultdict

from jitgrad.backends.cpu.form import STRIDES, Form
from jitgrad.lower.layout import positions
from jitgrad.lower.program import Fused

Weave = tuple[tuple[int, int], ...]  # the step of each store, and how far beyond the first it writes


def weaves_of(fused: Fused, form: Form) -> tuple[Weave, ...]:
    stores = defaultdict(list)
    for i, step in enumerate(fused.steps) if form.lanes > 1 else ():
        if step.op == "store" and not step.inner and not fused.reduced:
            buffer, offset, strides = fused.operands[step.operand]
            stores[buffer, strides, form.spacings[step.operand]].append((offset, i))
    found = []
    for (_, _, spacing), members in stores.items():
        if len(members) in (2, 4) and (spacing in STRIDES or not isinstance(spacing, str)):
            weave = tuple((i, offset - min(members)[0]) for offset, i in sorted(members))
            shape = (form.lanes // math.prod(form.window), *form.window) if form.packed else (form.lanes,)
            places = positions(shape, (STRIDES[spacing],) if isinstance(spacing, str) else spacing)
            written = sorted(x + shift for x in places.flat for _, shift in weave)
            if places.max() >= form.lanes and written == list(range(len(weave) * form.lanes)):
                found.append(weave)
    return tuple(found)
