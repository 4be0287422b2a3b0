"""The values that eager code asks for: computed in NumPy at first, and natively once that has been asked often."""

import contextvars
from collections.abc import Callable, Sequence
from typing import ClassVar

import numpy as np

from jitgrad.graph.evaluate import Plan, Runner, Value, computed
from jitgrad.graph.node import Node
from jitgrad.trace.storage import Loan

# The work in NumPy that makes it worth compiling, for any evaluation and for each of its nodes. An operation takes
# about a nanosecond. Counting work, and not time, makes every run of a script compile at the same call.
HOT, HOT_A_NODE = 1e8, 1e6
_ARRAY_STEP, _SCALAR_STEP = 3000, 200  # the cost of a step of a plan, besides its arithmetic
LONG_LOOPS = 2e9  # loops with more work than this take longer than compiling them, even the first time
FEWEST_COMPILED = 8  # small nodes; fewer take no longer than a native call does


# A branch that `where` discards may hold anything. To run in a copy of this is far quicker than `np.errstate`.
_QUIET = contextvars.Context()
_QUIET.run(np.seterr, all="ignore")


def _detached(value: Value, lent: set[int]) -> Value:
    """With copies of what lies in memory that is only lent."""
    if isinstance(value, list | tuple):
        return [_detached(x, lent) for x in value]
    owner = value
    while (base := getattr(owner, "base", None)) is not None:
        owner = base
    return value.copy() if id(owner) in lent else value


class Evaluation:
    """Computes some roots from the values that are known at one point of a recording."""

    # Makes a native runner from inputs and outputs, or gives None. The layer that has the backends supplies it.
    compiler: ClassVar[Callable[[Sequence[Node], Sequence[Node]], Runner | None]]

    def __init__(self, roots: Sequence[Node], keep: bool, values: dict[Node, Value]) -> None:
        self._plan = plan = Plan(map(computed, roots), values)
        self.inputs, self._count, self._keep = frozenset(plan.inputs), len(roots), keep
        for x in plan.inputs:
            x.memo[Evaluation] = True  # the evaluation that computes it is to keep it
        if keep:
            plan.outputs += [x for x in plan.steps if x.inputs and not x.primitive.view and computed(x) is x]
        self._native: Runner | None = None
        self._runs = self._hot = 0
        if sum([x.primitive.cost(x) for x in plan.steps if x.primitive.control]) > LONG_LOOPS:
            self._native, self._hot = Evaluation.compiler(plan.inputs, plan.outputs), -1

    def _promote(self) -> None:
        plan = self._plan
        if self._hot:
            self._native = Evaluation.compiler(plan.inputs, plan.outputs)
            return
        # By the second run it is known which values are needed later, so no others are kept.
        roots, kept = plan.outputs[: self._count], plan.outputs[self._count :]
        plan.outputs = roots + [x for x in kept if Evaluation in x.memo and x not in roots]
        nodes = [x for x in plan.steps if x.inputs and not x.primitive.marker]
        cost = sum([x.primitive.cost(x) + (_ARRAY_STEP if x.shape else _SCALAR_STEP) for x in nodes])
        is_small = len(nodes) <= FEWEST_COMPILED and cost < HOT_A_NODE
        self._hot = -1 if is_small else max(2, int((HOT + HOT_A_NODE * len(nodes)) / cost))

    def __call__(self, values: dict[Node, Value]) -> Sequence[Value]:
        """The values of the roots. If they are to be kept, they join `values`, with others that may be needed."""
        if self._runs == (self._hot or 1):
            self._promote()
        self._runs += 1
        plan = self._plan
        given, lent = [*map(values.__getitem__, plan.inputs)], None
        if Loan in map(type, given):
            lent = {id(x.storage.host.base) for x in given if type(x) is Loan}
            given = [x.array().reshape(y.shape) if type(x) is Loan else x for x, y in zip(given, plan.inputs)]
        results = self._native(*given) if self._native else _QUIET.copy().run(plan.run, *given)
        if lent:
            results = _detached(results, lent)
        if self._keep:
            kept = zip(plan.outputs, results)
            values.update([x for x in kept if x[0] not in self.inputs] if lent else kept)
        return results[: self._count]
