"""Adds at indices in a fixed order, so that the sums are the same from run to run. Atomic additions would not be.

The places are sorted. The values of each run of equal places are then summed as a tree, a level in each launch, so
one place that takes every value is as parallel as many that take one each. The first value of each run ends with the
total, and is the only one that is added to the target.
"""

import math
from collections.abc import Sequence

import numpy as np

from jitgrad.backends.cuda import routines
from jitgrad.backends.cuda.tasks import Planner
from jitgrad.graph.build import INDEX
from jitgrad.lower.program import Access, Buffer, Fused, Step, whole

FAN_IN = 32  # terms that a thread sums at each level


def _needed(fused: Fused, last: int) -> list[int]:
    needed = {last}
    for i in range(last, -1, -1):
        if i in needed:
            needed.update(fused.steps[i].args)
    return sorted(needed)


def _read(fused: Fused, numbers: Sequence[int]) -> list[int]:
    return [x.operand for x in map(fused.steps.__getitem__, numbers) if x.is_access]


def _storing(fused: Fused, last: int, target: Access, shape: Sequence[int]) -> Fused:
    """The kernel that stores one step's value."""
    numbers = _needed(fused, last)
    read, renumbered = _read(fused, numbers), {old: new for new, old in enumerate(numbers)}
    steps = [
        step._replace(
            args=tuple(renumbered[arg] for arg in step.args),
            operand=read.index(step.operand) if step.is_access else step.operand,
        )
        for step in map(fused.steps.__getitem__, numbers)
    ]
    store = Step("store", steps[-1].dtype, (len(steps) - 1,), len(read))
    return Fused((*steps, store), [*(fused.operands[i] for i in read), target], fused.constants, tuple(shape))


def _laid_out(buffer: Buffer, axes: Sequence[int], shape: Sequence[int]) -> Access:
    """The buffer holds these axes, in this order, and is repeated along the others."""
    strides = {axis: math.prod(shape[later] for later in axes[i + 1 :]) for i, axis in enumerate(axes)}
    return Access(buffer, 0, tuple(strides.get(axis, 0) for axis in range(len(shape))))


def plan(fused: Fused, planner: Planner) -> None:
    """Adds the tasks of a kernel that scatters along its reduced axes."""
    (step,) = (x for x in fused.steps if x.op == "scatter")
    (value, place), shape = step.args, fused.kept + fused.reduced
    indices = [fused.operands[i] for i in _read(fused, _needed(fused, place))]
    # Each row has places of its own. Its columns, such as an embedding's features, share them.
    row_axes = [axis for axis in range(len(fused.kept)) if any(x.strides[axis] for x in indices)]
    column_axes = [axis for axis in range(len(fused.kept)) if axis not in row_axes]
    place_axes = [*row_axes, *range(len(fused.kept), len(shape))]
    rows, columns = (math.prod(shape[axis] for axis in axes) for axes in (row_axes, column_axes))
    length, roles = math.prod(fused.reduced), ("scattered to", "sorted places", "order")
    places, ordered, order = (planner.spare((role, rows, length), (rows, length), INDEX) for role in roles)
    values = planner.spare(("scattered", fused.size, step.dtype), (fused.size,), np.dtype(step.dtype))
    at_places, at_values = _laid_out(places, place_axes, shape), _laid_out(values, place_axes + column_axes, shape)

    once = [1 if axis in column_axes else n for axis, n in enumerate(shape)]
    planner.compute(_storing(fused, place, at_places, once))
    routines.argsort(planner, whole(places), order, ordered)
    planner.compute(_storing(fused, value, at_values, shape))
    addresses, spacing = [planner.locate(x).address for x in (values, ordered, order, places)], 1
    while spacing < length:
        words = *addresses, fused.size, length, columns, spacing
        planner.add(routines.launch(f"fold({step.dtype!r})", fused.size, *words), [ordered, order], [values, places])
        spacing *= FAN_IN
    steps = Step("load", step.dtype, (), 0), Step("load", INDEX.name, (), 1), Step("scatter", step.dtype, (0, 1), 2)
    planner.compute(Fused(steps, [at_values, at_places, fused.operands[step.operand]], [], shape))
