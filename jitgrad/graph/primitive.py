"""The record of a primitive. Passes read a node's record, and ask for its traits and rules, not for its name."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from jitgrad.graph.sizes import Shape, Size, Span, Strides

if TYPE_CHECKING:
    from jitgrad.graph.node import Node

Output = tuple[Shape, np.dtype]
Rule = Callable[..., Sequence[Any]]  # a gradient, in NumPy code: see `Primitive.derivative`
Record = TypeVar("Record", bound=type["Primitive"])

PRIMITIVES: dict[str, "Primitive"] = {}


class Risk(IntEnum):
    """How readily a gradient rule turns a zero into NaN, and so what a mask in front of it is worth."""

    NONE = 0  # no gradient is wanted
    LINEAR = 1  # never
    NONLINEAR = 2  # if one of its own inputs is not finite
    PRODUCT = 3  # if its other factor is not finite, as data with gaps is
    SINGULAR = 4  # at finite inputs too, as the rule of `sqrt` does at zero


class Batched(NamedTuple):
    """A value under `vmap`. One that differs between examples has a first axis for them."""

    node: "Node"
    varies: bool = True


# How each attribute changes when a node's inputs and result gain a first axis.
_WIDENED: dict[str, Callable[[Any, Size], Any]] = {
    "shape": lambda shape, size: (size, *shape),
    "window": lambda window, size: (Span(0, size), *window),
    "axis": lambda axis, size: axis + 1,
    "axes": lambda axes, size: tuple(axis + 1 for axis in axes),
    "outputs": lambda outputs, size: tuple(((size, *shape), dtype) for shape, dtype in outputs),
}


class Primitive:
    """A subclass overrides the traits and rules that differ. A node's attributes are the rules' keywords."""

    elementwise = False  # each element of the result follows from the same element of each input
    pointwise = False  # the same is true of it, but it is made of other primitives
    external = False  # it is elementwise, but some backends leave it to the host: see `graph.external`
    reduction = False  # it combines elements along `axes`, which stay with length one
    view = False  # it is its one input, with other strides
    moves = False  # each element of the result is an element of an input
    update = False  # it is its first input with some elements changed, and can reuse that memory
    product = False  # it is linear in each of two inputs, and sums over an axis that they share
    marker = False  # it has its first input's value, and matters only to differentiation
    generated = False  # a leaf that kernels compute, with no memory behind it
    several = False  # `item` nodes pick its values, whose shapes and dtypes are in the attribute `outputs`
    routine = False  # it works on whole arrays, and never fuses
    strided = False  # as a routine, it takes inputs with any strides, and not only in C order
    control = False  # it holds bodies
    indexed = False  # its second input holds positions along `axis` of its first
    opaque = False  # it takes its inputs from memory, never straight from the kernel that makes them
    alone = False  # it shares no kernel with other work
    cheap = False  # computing it again costs less than storing it
    extreme = False  # each element of the result is the largest or the smallest of some inputs
    saturates = False  # it can hide an overflow, as `1 / inf` does

    expression = ""  # how a kernel computes an elementwise primitive: see `graph.elementwise`
    # It has a complex derivative, and its rule is written as for real numbers. The rule is given the conjugates of the
    # result and the inputs.
    holomorphic = False

    # The gradient, as `derivative(dy, y, *inputs, **attributes)` on traced arrays. It returns one gradient, or None,
    # for each input. With several values it is `derivative(dys, ys, *inputs, wanted, **attributes)`: `dys` has None
    # for a value that has no gradient, and `wanted` has the Risk behind each input. An elementwise rule may return a
    # function in place of a gradient, which is called only if that gradient is wanted.
    derivative: Rule | None = None
    # Or else the gradient as `transpose(node, dy)` on nodes. With neither, the primitive is piecewise constant.
    transpose: Any = None

    def __init__(self, name: str, **traits: Any) -> None:
        assert name not in PRIMITIVES, name
        self.name = name
        vars(self).update(traits)
        PRIMITIVES[name] = self

    def __repr__(self) -> str:
        return self.name

    def output(self, *inputs: Any, **attributes: Any) -> Output:
        """The shape and dtype of the result, from the input nodes."""
        return ((), np.dtype(bool)) if self.several else (inputs[0].shape, inputs[0].dtype)

    def evaluate(self, *inputs: Any, **attributes: Any) -> Any:
        """What it means, on NumPy's arrays."""
        raise NotImplementedError(f"{self.name} has no value of its own")

    def operands(self, node: "Node") -> tuple["Node", ...]:
        """The inputs that its gradient goes to."""
        return node.inputs

    def absorbed(self, node: "Node") -> Iterable[int]:
        """The operands whose gradients so far its rule takes, as the option `totals`, and adds to in place."""
        return ()

    def risk(self, node: "Node") -> Risk:
        return Risk.LINEAR if self.moves or self.marker else Risk.NONLINEAR

    def mask(self, node: "Node", mask: "Node | None", risks: Sequence[Risk]) -> Sequence["Node | None"]:
        """Which elements of each operand the selected elements of the result depend on; see `graph.masks`.

        `risks` tells what lies behind each operand, so that a costly mask is made only where it can matter.
        """
        return [mask if self.elementwise else None] * len(risks)

    def batch(self, node: "Node", size: Size, inputs: Sequence[Batched]) -> "Node | Sequence[Batched] | None":
        """The node for a batch, when at least one input varies. None has `vmap` batch the gradient rule instead."""
        attributes = self.widened(node.attributes, size)
        shape = () if self.several else (size, *node.shape)
        return type(node)(self.name, tuple(spread(x, size) for x in inputs), shape, node.dtype, attributes, node.line)

    def widened(self, attributes: Mapping[str, Any], size: Size) -> dict[str, Any]:
        return {name: _WIDENED[name](x, size) if name in _WIDENED else x for name, x in attributes.items()}

    def restride(self, *args: Any, **attributes: Any) -> tuple[Size, Strides] | None:
        """A view's offset and strides, given its input's strides and shape. None means that it takes a copy."""
        raise NotImplementedError(f"{self.name} is not a view")

    def flops(self, *shapes: Shape, **options: Any) -> float:
        """A routine's floating-point operations, from the shapes of its inputs, for profiles."""
        return 0

    def cost(self, node: "Node") -> float:
        """About the number of arithmetic operations."""
        return 0 if self.view or self.marker else max([x.size for x in (node, *node.inputs)])


def primitive(name: str) -> Callable[[Record], Record]:
    """Registers a subclass as the record of a primitive."""

    def register(record: Record) -> Record:
        record(name)
        return record

    return register


def named(trait: str) -> list[str]:
    """The primitives that have a trait, of those defined so far."""
    return [name for name, record in PRIMITIVES.items() if getattr(record, trait)]


def spread(x: Batched, size: Size) -> "Node":
    """The node with a batch axis, whether it needs one or not."""
    node, shape = x.node, (size, *x.node.shape)
    return node if x.varies else type(node)("broadcast", (node,), shape, node.dtype, {"shape": shape})
