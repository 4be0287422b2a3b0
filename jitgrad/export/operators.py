"""The primitives that only an export makes: an operator of ONNX's, and a size that is known at run time."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from jitgrad.graph import build
from jitgrad.graph.node import Node
from jitgrad.graph.primitive import Output, Primitive, primitive
from jitgrad.graph.sizes import Shape
from jitgrad.trace.array import Array, lift

SINGLE = np.dtype(np.float32)  # ONNX Runtime has many operators for no other dtype

# Its attribute `value` is an int, or an expression of the free axes.
Primitive("size", generated=True, evaluate=lambda value: value)


class NeedsFormula(BaseException):
    """Abandons a trace that differentiates, batches or evaluates an operator, which has no rules."""


@primitive("operator")
class Operator(Primitive):
    """The operator `kind`, with the attributes in `options`. `given` tells which of its inputs it has."""

    several = True

    def evaluate(self, *inputs: Any, **attributes: Any) -> NoReturn:
        raise NeedsFormula

    derivative = batch = evaluate


def operators(kind: str, inputs: Sequence[Any], outputs: Sequence[Output], **options: Any) -> list[Any]:
    """The operator's results. None stands for an input that is left out."""
    nodes, given = [lift(x) for x in inputs if x is not None], [x is not None for x in inputs]
    while not given[-1]:  # ONNX Runtime crashes on some operators whose last input has an empty name
        given.pop()
    attributes = {"kind": kind, "given": tuple(given), "options": tuple(options.items())}
    node = build.apply("operator", *nodes, outputs=tuple(outputs), **attributes)
    return list(map(Array, build.items(node)))


def operator(kind: str, x: Any, *others: Any, shape: Shape | None = None, **options: Any) -> Any:
    """An operator with one result, which has the dtype of `x`, and by default its shape."""
    return operators(kind, (x, *others), [(x.shape if shape is None else shape, x.dtype)], **options)[0]


def size_node(value: Any) -> Node:
    return Node("size", (), (), build.INDEX, {"value": value})
