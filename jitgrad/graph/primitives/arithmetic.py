"""The elementwise primitives, whose records are made from the rows of their table, and the reductions."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jitgrad.graph import build, masks
from jitgrad.graph.elementwise import COMPARISONS, ELEMENTWISE, REDUCTIONS, neutral
from jitgrad.graph.masks import Mask
from jitgrad.graph.node import Node
from jitgrad.graph.primitive import PRIMITIVES, Output, Primitive, Risk
from jitgrad.graph.sizes import Axes

_RISKS = {
    **dict.fromkeys(["add", "subtract", "negative", "where", "maximum", "minimum", "copy"], Risk.LINEAR),
    "multiply": Risk.PRODUCT,
    **dict.fromkeys(
        ["sqrt", "cbrt", "log", "log1p", "divide", "power", "exp", "exp2", "expm1", "sinh", "cosh"], Risk.SINGULAR
    ),
    **dict.fromkeys(
        ["arcsin", "arccos", "arccosh", "arctanh", "arctan2", "fmod", "gammaln", "digamma", "zeta"], Risk.SINGULAR
    ),
}
_WIDER = {"f": np.float64, "F": np.complex128}
_TRAITS = {
    "cheap": {"add", "subtract", "multiply", "negative", "absolute", "where", "copy", *COMPARISONS}
    | {"maximum", "minimum", "invert", "bitwise_and", "bitwise_or"},
    "extreme": {"maximum", "minimum"},
    "saturates": {"divide", "power", "tanh", "arctan"},
}


class Elementwise(Primitive):
    elementwise = True

    def output(self, *inputs: Node) -> Output:
        return inputs[0].shape, build.BOOL if self.name in COMPARISONS else inputs[-1].dtype

    def risk(self, node: Node) -> Risk:
        factors = node.inputs if self.name == "multiply" else node.inputs[1:] if self.name == "divide" else ()
        return Risk.NONLINEAR if any(map(build.number_in, factors)) else _RISKS.get(self.name, Risk.NONLINEAR)

    def mask(self, node: Node, mask: Mask, risks: Sequence[Risk]) -> Sequence[Mask]:
        """A product with bools selects too."""
        for factor, risk in zip(node.inputs, risks[::-1]) if self.name == "multiply" else ():
            cast = build.viewed(factor)
            if risk == Risk.SINGULAR and cast.op == "copy" and cast.inputs[0].dtype == build.BOOL:
                mask = masks.both(mask, build.cast(masks.compact(factor), build.BOOL))
        return [mask] * len(risks)


for _name, _row in ELEMENTWISE.items():
    _traits = {trait: _name in names for trait, names in _TRAITS.items()}
    _traits["holomorphic"] = True
    Elementwise(_name, evaluate=_row.function, expression=_row.expression, derivative=_row.derivative, **_traits)


class Reduction(Primitive):
    reduction = True

    def output(self, x: Node, axes: Axes) -> Output:
        return tuple([1 if axis in axes else length for axis, length in enumerate(x.shape)]), x.dtype

    def evaluate(self, x: np.ndarray, axes: Axes) -> np.ndarray:
        combine: Any = PRIMITIVES[REDUCTIONS[self.name]].evaluate
        if self.name != "sum":
            return combine.reduce(x, axes, x.dtype, keepdims=True, initial=neutral(self.name, x.dtype))
        # NumPy sums pairwise along a contiguous axis only; elsewhere a running float32 sum loses digits.
        return combine.reduce(x, axes, _WIDER.get(x.dtype.char, x.dtype), keepdims=True, initial=0)

    def risk(self, node: Node) -> Risk:
        return Risk.PRODUCT if self.name == "prod" else Risk.LINEAR

    def mask(self, node: Node, mask: Mask, risks: Sequence[Risk]) -> Sequence[Mask]:
        return [mask]


def _extreme(dy: Any, y: Any, x: Any, axes: Axes) -> tuple[Any]:
    """Ties share equally."""
    chosen = (x == y) | (x != x)
    return (np.where(chosen, dy / chosen.sum(axes, x.dtype, keepdims=True), 0),)


def _prod(dy: Any, y: Any, x: Any, axes: Axes) -> tuple[Any]:
    """A quotient stands in where a partial product has left the range of floats, and the whole has not."""
    if not x.size:
        return (x,)
    others, limits = _products_of_others(x, axes), np.finfo(x.dtype)
    is_in_range = np.isfinite(y) & (abs(y) >= limits.tiny)
    is_lost = is_in_range & ~(abs(others - (quotient := y / x)) <= abs(quotient) * limits.eps**0.5)
    return (dy * np.where(is_lost, quotient, others),)


def _products_of_others(x: Any, axes: Axes) -> Any:
    """Multiplies pairs up a tree and the other halves back down, so that nothing is divided by a zero."""
    front = range(len(axes))
    moved = np.moveaxis(x, axes, front)
    level = moved.reshape(-1, *moved.shape[len(axes) :])
    levels = []
    while (length := level.shape[0]) > 1:
        even = np.concatenate([level, np.ones_like(level[:1])]) if length % 2 else level
        levels.append((length, even[: (length + 1) // 2], even[(length + 1) // 2 :]))
        level = levels[-1][1] * levels[-1][2]
    others = np.ones_like(level)
    for length, low, high in reversed(levels):
        others = np.concatenate([others * high, others * low])[:length]
    return np.moveaxis(others.reshape(moved.shape), front, axes)


Reduction("sum", transpose=lambda node, dy: [build.broadcast(dy, node.inputs[0].shape)])
Reduction("prod", derivative=_prod, holomorphic=True)
Reduction("max", derivative=_extreme, extreme=True)
Reduction("min", derivative=_extreme, extreme=True)
