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


class Evaluation:
    """Computes some roots from the values that are known at one point of a recording."""

    # Makes a native runner from inputs and outputs, or gives None. The layer that has the backends supplies it.
    compiler: ClassVar[Callable[[Sequence[Node], Sequence[Node]], Runner | None]]

    def __init__(self, roots: Sequence[Node], keep: bool, values: dict[Node, Value]) -> None:
        self._roots, self._keep = list(map(computed, roots)), keep
        self._nodes, self.inputs = needed(roots, values)
        history.shared.update(self.inputs)
        self._runs, self._hot = 0, 0
        self._prepare([x for x in self._nodes if keep and x.inputs and not x.primitive.view])

    def _prepare(self, kept: list[Node]) -> None:
        self._outputs = self._roots + kept
        self._run: Runner = Plan(self.inputs, self._outputs)

    def _repeated(self) -> None:
        """By now it is known which values are needed later, so no others are kept."""
        self._prepare([x for x in self._outputs[len(self._roots) :] if x in history.shared])
        nodes = [x for x in self._nodes if x.inputs]
        cost = sum(x.primitive.cost(x) + CALL_COST for x in nodes)
        self._hot = max(2, int((HOT + HOT_A_NODE * len(nodes)) / cost)) if nodes else 0

    def __call__(self, values: dict[Node, Value]) -> Sequence[Value]:
        """The values of the roots. If they are to be kept, they join `values`, with others that may be needed."""
        if self._runs == 1:
            self._repeated()
        elif self._runs == self._hot > 0:
            self._run = Evaluation.compiler(self.inputs, self._outputs) or self._run
        self._runs += 1
        with np.errstate(all="ignore"):  # a branch that `where` discards may hold anything
            results = self._run(*map(values.__getitem__, self.inputs))
        if self._keep:
            values.update(zip(self._outputs, results))
        return results[: len(self._roots)]
