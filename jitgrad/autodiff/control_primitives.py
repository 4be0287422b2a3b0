"""The records of loops and branches: what each means in NumPy. Their rules are in `loops`."""

from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from jitgrad.autodiff.loops import batching
from jitgrad.autodiff.loops.branches import branch_gradients
from jitgrad.autodiff.loops.replay import placed
from jitgrad.autodiff.loops.reverse import loop_gradients
from jitgrad.graph.body import Body, bodies_of, sections
from jitgrad.graph.buffers import picked_inputs
from jitgrad.graph.node import Node
from jitgrad.graph.primitive import Output, Primitive, Risk
from jitgrad.graph.primitives.stacks import new_heap
from jitgrad.graph.sizes import Size
from jitgrad.trace.array import Array

Arrays = Sequence[Array | None]

_USUAL_STEPS = 30  # of a `while` loop, for its cost


class Control(Primitive):
    several = control = True

    def risk(self, node: Node) -> Risk:
        return max(body.risk for body in bodies_of(node).values())

    def cost(self, node: Node) -> float:
        steps = node.attributes.get("length", _USUAL_STEPS if "test" in node.attributes else 1)
        return steps * max(body.cost for body in bodies_of(node).values())

    def absorbed(self, node: Node) -> Iterable[int]:
        first = 1 if node.op == "cond" else sections(node)[2]
        return sorted(i for i in picked_inputs(node) if i >= first)

    def derivative(
        self,
        dys: Arrays,
        ys: Sequence[Array],
        *arrays: Array,
        wanted: Sequence[Risk],
        totals: Mapping[int, Node] = MappingProxyType({}),
        **_: Any,
    ) -> Arrays:
        seeds = {j: dy.node for j, dy in enumerate(dys) if dy is not None}
        rule = branch_gradients if self.name == "cond" else loop_gradients
        return placed(rule(ys[0].node.inputs[0], seeds, totals, wanted), len(arrays))


class Scan(Control):
    """See `Body.scanned`."""

    def evaluate(
        self,
        *inputs: np.ndarray,
        outputs: Sequence[Output],
        body: Body,
        carries: int,
        slices: int,
        length: Size,
        reverse: bool,
    ) -> list[np.ndarray]:
        carry, sliced, others = list(inputs[:carries]), inputs[carries : carries + slices], inputs[carries + slices :]
        stacked = [np.empty(*output) for output in outputs[carries:]]
        for i in range(length)[:: -1 if reverse else 1]:
            results = body.evaluate(*carry, *[x[i] for x in sliced], *others)
            carry = results[:carries]
            for array, value in zip(stacked, results[carries:]):
                array[i] = value
        return carry + stacked


class Cond(Control):
    """The first input chooses. Both bodies take all the others, and return the same shapes and dtypes."""

    def evaluate(self, condition: np.ndarray, *inputs: np.ndarray, outputs: Any, if_true: Body, if_false: Body) -> Any:
        return (if_true if condition else if_false).evaluate(*inputs)


class While(Control):
    """Both bodies take all the inputs. The test returns a bool scalar, and the body new values for the first inputs."""

    def evaluate(self, *inputs: np.ndarray, outputs: Sequence[Output], test: Body, body: Body) -> list[np.ndarray]:
        carry, others = list(inputs[: len(outputs)]), inputs[len(outputs) :]
        while test.evaluate(*carry, *others)[0]:
            carry = body.evaluate(*carry, *others)
        return carry


class Adjoint(Control):
    """Runs its body once, with a heap for the stacks in it. A bundle around it has its gradient rule."""

    def evaluate(self, *inputs: np.ndarray, outputs: Sequence[Output], body: Body) -> list[np.ndarray]:
        with new_heap():
            return body.evaluate(*inputs)


Scan("scan", batch=batching.batched_scan)
Cond("cond", batch=batching.batched_cond)
While("while", batch=batching.batched_while)
Adjoint("adjoint", batch=batching.batched_adjoint, derivative=None)
