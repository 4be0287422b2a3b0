"""Primitives that compute nothing: markers for differentiation, the picking of one value of several, and checks."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jitgrad.graph import build
from jitgrad.graph.lines import any_along
from jitgrad.graph.masks import Mask
from jitgrad.graph.node import Failure, Node
from jitgrad.graph.primitive import Batched, Output, Primitive, Risk, primitive, spread
from jitgrad.graph.sizes import Size


class Marker(Primitive):
    """Its gradient goes to its last input as it is."""

    marker = True

    def evaluate(self, x: np.ndarray, *others: np.ndarray, **attributes: Any) -> np.ndarray:
        return x

    def operands(self, node: Node) -> tuple[Node, ...]:
        return node.inputs[-1:]

    def transpose(self, node: Node, dy: Node) -> Sequence[Node]:
        return [dy]

    def mask(self, node: Node, mask: Mask, risks: Sequence[Risk]) -> Sequence[Mask]:
        return [mask]


Marker("identity")  # a node of its own, which a gradient can be taken for
Marker("transient")  # the same, for a buffer that the gradient of a loop would rather not store
Marker("surrogate")  # the value of one input, and the gradient of another
Marker("rewritten")  # a stable form of the formula in its attribute `written`
# `where(mask, x, 0)`, with the mask and `x` as further inputs. Its products do not need the mask if `x` is finite.
Marker("screened")
Marker("masked", operands=lambda node: node.inputs[:1])  # a gradient that is zero outside its second input, a mask
Marker("stop_gradient", transpose=None)
# A copy: what is computed from it is neither shared nor fused with earlier work. Each has a `token` of its own.
Marker("barrier", marker=False, moves=True, opaque=True)


class Call(Primitive):
    """A function with a gradient rule of its own. The inputs are its result, as it was traced, and its arguments."""

    marker = True
    evaluate = Marker.evaluate
    along = ""  # the option with the axes along which elements mix, if they mix along no others
    takes_complex = False
    fragile = False  # whether a line that was not selected is apt to hold NaN, as a softmax of -inf does

    def operands(self, node: Node) -> tuple[Node, ...]:
        return node.inputs[1:]

    def risk(self, node: Node) -> Risk:
        return Risk.NONLINEAR

    def mask(self, node: Node, mask: Mask, risks: Sequence[Risk]) -> Sequence[Mask]:
        if not (self.along and mask):
            return [mask if self.pointwise else None] * len(risks)
        given, rank = node.attributes[self.along], len(node.shape)
        axes = range(rank) if given is None else [axis % rank for axis in np.atleast_1d(given) if rank]
        return [any_along(mask, map(int, axes), self.fragile or risks[0] == Risk.SINGULAR)]

    def batch(self, node: Node, size: Size, inputs: Sequence[Batched]) -> Node | Sequence[Batched] | None:
        if self.derivative is None:
            return build.marker("stop_gradient", spread(inputs[0], size))
        plain = self.pointwise and not node.attributes and all(x.shape == node.shape for x in node.inputs)
        return super().batch(node, size, inputs) if plain else None


def drops_masks(node: Node) -> bool:
    """Whether NaN in an example or a step that nothing selected may get past it, into the gradient of its operands."""
    own = node.primitive
    if isinstance(own, Call):
        return own.derivative is not None and not (own.pointwise or own.fragile)
    return node.op == "slide"


@primitive("item")
class Item(Primitive):
    opaque = True

    def output(self, node: Node, index: int) -> Output:
        return node.attributes["outputs"][index]

    def evaluate(self, values: Sequence[np.ndarray], index: int) -> np.ndarray:
        return values[index]

    def risk(self, node: Node) -> Risk:
        return Risk.LINEAR

    def cost(self, node: Node) -> float:
        return 0


@primitive("check")
class Check(Primitive):
    """Stops the program if the scalar `failed` is true, and reports the integer `value`."""

    opaque = alone = True

    def evaluate(self, failed: np.ndarray, value: np.ndarray, failure: Failure) -> bool:
        if failed:
            raise failure.exception(int(value))
        return False

    def batch(self, node: Node, size: Size, inputs: Sequence[Batched]) -> Node:
        """Fails if any example does, and reports the value of one that does."""
        failed, value = inputs
        lowest = build.constant(np.iinfo(build.INDEX).min, build.INDEX)
        values = build.elementwise("where", spread(failed, size), value.node, lowest)
        return node.with_inputs((over_batch("max", spread(failed, size)), over_batch("max", values)))


def over_batch(reduction: str, x: Node) -> Node:
    """One scalar from a scalar for each example."""
    return build.reshape(build.reduce(reduction, x, (0,)), ())
