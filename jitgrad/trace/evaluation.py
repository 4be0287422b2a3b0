"""The values that eager code asks for: computed in NumPy at first, and natively once that has been asked often."""

from collections.abc import Callable, Sequence
from typing import ClassVar

import numpy as np

from jitgrad.graph.body import CALL_COST
from jitgrad.graph.evaluate import Plan, Value, computed, needed
from jitgrad.graph.node import Node
from jitgrad.trace.history import history

Runner = Callable[..., Sequence[Value]]

# The work in NumPy that makes it worth compiling, for any evaluation and for each of its nodes. An operation takes
# about a nanosecond. Counting work, and not time, makes every run of a script compile at the same call.
HOT, HOT_A_NODE = 2e8, 1e6
FEWEST_COMPILED = 8  # small nodes; fewer take no longer than a native call does


class Evaluation:
    """Computes some roots from the values that are known at one point of a recording."""

    # Makes a native runner from inputs and outputs, or gives None. The layer that has the backends supplies it.
    compiler: ClassVar[Callable[[Sequence[Node], Sequence[Node]], Runner | None]]

    def __init__(self, roots: Sequence[Node], keep: bool, values: dict[Node, Value]) -> None:
        self._roots, self._keep = list(map(computed, roots)), keep
        self._nodes, self._inputs = needed(roots, values)
        history.shared.update(self._inputs)
        self._plan = Plan(self._nodes, roots)
        self._native: Runner | None = None
        self._kept = {x: None for x in self._nodes if x.inputs and not x.primitive.view} if keep else {}
        self._runs = self._hot = 0

    def _promote(self) -> None:
        if self._hot:
            self._native = Evaluation.compiler(self._inputs, [*self._roots, *self._kept])
            return
        # By the second run it is known which values are needed later, so no others are kept.
        self._kept = {x: None for x in self._kept if x in history.shared and x not in self._roots}
        nodes = [x for x in self._nodes if x.inputs]
        cost = sum([x.primitive.cost(x) + CALL_COST for x in nodes])
        is_small = len(nodes) <= FEWEST_COMPILED and cost < HOT_A_NODE
        self._hot = -1 if is_small else max(2, int((HOT + HOT_A_NODE * len(nodes)) / cost))

    @np.errstate(all="ignore")  # a branch that `where` discards may hold anything
    def __call__(self, values: dict[Node, Value]) -> Sequence[Value]:
        """The values of the roots. If they are to be kept, they join `values`, with others that may be needed."""
        if self._runs == (self._hot or 1):
            self._promote()
        self._runs += 1
        if self._native:
            results = self._native(*map(values.__getitem__, self._inputs))
        else:
            found = self._plan.run({x: values[x] for x in self._inputs}, self._kept)
            results = list(map(found.__getitem__, [*self._roots, *self._kept]))
        if self._keep:
            values.update(zip([*self._roots, *self._kept], results))
        return results[: len(self._roots)]

    def can_start_from(self, values: dict[Node, Value]) -> bool:
        return all(map(values.__contains__, self._inputs))
