"""Logarithms and ratios of sums and products of exponentials: softmax, softplus and mixtures, however spelled.

Such a value is rebuilt as `factor * exp(exponent)`. A product adds exponents, and a sum takes out its largest, so the
factor stays in range. The identity holds for any shift, so the shift is a constant to derivatives of every order.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jitgrad.graph import build
from jitgrad.graph.node import Node
from jitgrad.trace import stable
from jitgrad.trace.array import Array, lift
from jitgrad.trace.formulas.matching import Recipe, is_call, is_move, moved, same, unmoved

# What is known of a node: it has an exponential in it, which may be large, and may have been added to others.
_FOUND, _LARGE, _ADDED = 1, 2, 4
_POWER = 8  # it has one such as `2.0**k`, which may be exact as written and would not be as an exponential
_RECURRENT = 16  # it is the state of a Python loop, whose whole history each step would rebuild
_MOST_NODES = 128  # that one search looks at
_DEEPEST = 32  # a longer chain of ops on exponentials counts as a loop's
_LOGARITHMS = {"sigmoid": stable.log_sigmoid, "softmax": stable.log_softmax}


class _Scaled(NamedTuple):
    factor: Any  # None stands for one
    exponent: Any  # None stands for zero


def _shift_of(x: Node) -> Node | None:
    """The maximum that was subtracted from `x`, if one was."""
    if x.op != "subtract":
        return None
    shift = x.inputs[1]
    while (shift.primitive.view or shift.op == "stop_gradient") and "shift" not in shift.attributes:
        shift = shift.inputs[0]
    return shift if shift.op == "max" or "shift" in shift.attributes else None


def _is_stable_sum(total: Node) -> bool:
    """Whether each sum is of exponentials from which their own maximum was taken."""
    terms = total.inputs[0]
    shift = _shift_of(terms.inputs[0]) if terms.op == "exp" else None
    return shift is not None and shift.size == total.size


def _base(x: Node) -> float | None:
    """The logarithm of the base, if the node is a constant to a power."""
    if x.op == "power":
        base = build.viewed(x.inputs[0])
        value = float(base.attributes["value"]) if base.op == "constant" else 0
        return math.log(value) if 1 < value < math.inf else None
    return math.log(2) if x.op == "exp2" else None


def _beside_one(x: Node) -> Node | None:
    """The other term of `1 + y`."""
    pairs = (x.inputs, x.inputs[::-1]) if x.op == "add" else ()
    return next((other for one, other in pairs if build.is_constant(one, 1)), None)


def _log_of_complement(p: Node, around: set[Node]) -> Recipe | None:
    """`log(1 - p)`, if `p` is a sigmoid."""
    base, move = unmoved(p, around)
    return (lambda: move(stable.log_sigmoid(-Array(base.inputs[1])))) if is_call(base, "sigmoid") else None


def _log_of_one_minus(x: Node, around: set[Node]) -> Recipe | None:
    """If the node is one minus a sigmoid, or minus the square of a tanh."""
    if x.op != "subtract" or not build.is_constant(x.inputs[0], 1):
        return None
    p = x.inputs[1]
    if p.op != "multiply" or p.inputs[0].op != "tanh" or not same(p.inputs[0], p.inputs[1], around):
        return _log_of_complement(p, around)
    around.update((p, *p.inputs))
    argument = Array(p.inputs[0].inputs[0])
    return lambda: math.log(4) + stable.log_sigmoid(2 * argument) + stable.log_sigmoid(-2 * argument)


def _times(a: Any, b: Any) -> Any:
    return b if a is None else a if b is None else a * b


def _size(x: _Scaled) -> Any:
    """About the logarithm of the magnitude."""
    if x.factor is None:
        return x.exponent
    size = np.log(np.maximum(abs(x.factor), float(np.finfo(x.factor.dtype).tiny)))
    return np.where(x.factor == 0, -np.inf, size if x.exponent is None else size + x.exponent)


def _as_shift(top: Any) -> Array:
    """An infinite shift would turn every term into NaN."""
    return Array(build.marker("stop_gradient", lift(np.where(np.isinf(top), 0, top)), shift=True))


def _lowered(x: _Scaled, shift: Any) -> Any:
    """The exponent less the shift, which took no account of it where the factor is zero."""
    exponent = -shift if x.exponent is None else x.exponent - shift
    if x.factor is None:
        return exponent
    limit = math.log(np.finfo(exponent.dtype).max) - 1
    return np.where((x.factor == 0) & (exponent > limit), limit, exponent)


def _over(x: _Scaled, shift: Any) -> Any:
    """The value, divided by `exp(shift)`."""
    return _times(x.factor, np.exp(_lowered(x, shift)))


def _reduced(op: str, x: _Scaled, axes: tuple[int, ...]) -> _Scaled:
    """A sum or a product. The factors of a product are brought near one first, or else they could overflow."""
    if op == "sum":
        shift = _as_shift(_size(x).max(axes, keepdims=True))
        return _Scaled(_over(x, shift).sum(axes, keepdims=True), shift)
    if x.factor is None:
        return _Scaled(None, x.exponent.sum(axes, keepdims=True))
    shift = _as_shift(_size(x))
    return _Scaled(_over(x, shift).prod(axes, keepdims=True), shift.sum(axes, keepdims=True))


def _filled(value: float, like: Node) -> Array:
    return Array(build.constant(value, like.dtype, like.shape))


def _in_range(x: _Scaled, axis: int) -> tuple[Any, Any]:
    """A side of a matmul, and its shift.

    The other side may have zeros, so that a small term is all that counts. Where none overflows as written, none is
    therefore lowered out of range.
    """
    if x.exponent is None:
        return x.factor, 0
    size = _size(x)
    top, limit = size.max(axis, keepdims=True), math.log(np.finfo(size.dtype).max)
    wanted = top - top.clip(0, 0.4 * limit)
    room = np.where(size < -1.2 * limit, np.inf, size).min(axis, keepdims=True) + 0.8 * limit
    shift = _as_shift(np.where(top < limit, np.minimum(wanted, np.maximum(room, 0)), wanted))
    return _over(x, shift), shift


class _Formula:
    """The exponentials under some nodes."""

    def __init__(self, around: set[Node]) -> None:
        self._around = around
        self._kinds: dict[Node, int] = {}
        self._depths: dict[Node, int] = {}
        self._built: dict[Node, _Scaled] = {}

    def kind(self, x: Node) -> int:
        """Zero for a node that is to be used as it is."""
        kind = self._kind(x)
        return 0 if kind & _RECURRENT else kind

    def _kind(self, x: Node) -> int:
        if x in self._kinds:
            return self._kinds[x]
        kind = self._kinds[x] = x.memo.get("dead end", 0)
        if "dead end" in x.memo or not (x.inputs and x.size) or len(self._kinds) > _MOST_NODES:
            return kind
        if kind := self._search(x):
            self._depths[x] = 1 + max(self._depths.get(y, 0) for y in x.inputs)
            kind = self._kinds[x] = kind | _RECURRENT if self._depths[x] > _DEEPEST else kind
            self._around.add(x)
        if kind & _RECURRENT or not (kind or len(self._kinds) > _MOST_NODES):
            x.memo["dead end"] = kind
        return kind

    def _search(self, x: Node) -> int:
        op, first, last = x.op, x.inputs[0], x.inputs[-1]
        if is_move(x) or op in ("negative", "prod", "sqrt"):
            return self._kind(first)
        if op in ("multiply", "divide"):
            return self._kind(first) | self._kind(last)
        if op == "sum":
            return 0 if _is_stable_sum(x) else self._kind(first) and self._kind(first) | _ADDED
        if op == "matmul":
            kind = self._kind(first) | self._kind(last)
            return kind | _ADDED if kind & _LARGE else 0
        if op == "concatenate":
            return functools.reduce(operator.or_, map(self._kind, x.inputs)) if all(map(self._kind, x.inputs)) else 0
        if _log_of_one_minus(x, self._around):
            return _FOUND
        if op in ("add", "subtract"):
            if build.viewed(first).size == 1 and self._kind(last) & _LARGE:
                return self._kind(first) | self._kind(last) | _ADDED
            a = self._kind(first)
            joins = a and (self._kind(last) or (a & _LARGE and build.viewed(last).size == 1))
            return a | self._kind(last) | _ADDED if joins else 0
        if op == "where":
            suited = all(self._kind(branch) or build.is_constant(branch, 0) for branch in x.inputs[1:])
            return self._kind(x.inputs[1]) | self._kind(last) if suited else 0
        if op == "exp":
            small = _shift_of(first) or (first.op == "negative" and first.inputs[0].op == "absolute")
            return _FOUND if small else _FOUND | _LARGE
        if op in ("cosh", "sinh", "expm1"):
            return _FOUND | _LARGE | _ADDED
        if op in _LOGARITHMS:
            return _FOUND
        return _FOUND | _LARGE | _POWER if _base(x) else 0

    def scaled(self, x: Node) -> _Scaled:
        if not self.kind(x):
            return _Scaled(Array(x), None)
        if x not in self._built:
            self._built[x] = self._from_parts(x) or self._exponential(x)
        return self._built[x]

    def product(self, a: Node, b: Node) -> Any:
        factor, exponent = self.scaled(b)
        return _times(factor, _over(self.scaled(a), -exponent))

    def _from_parts(self, x: Node) -> _Scaled | None:
        op, first, last = x.op, x.inputs[0], x.inputs[-1]
        if complement := _log_of_one_minus(x, set()):
            return _Scaled(None, complement())
        if is_move(x):
            return _Scaled(*(None if part is None else moved(x, part) for part in self.scaled(first)))
        if op == "where":
            return self._joined(x.inputs[1:], lambda parts: np.where(Array(first), *parts))
        if op == "concatenate":
            return self._joined(x.inputs, lambda parts: np.concatenate(parts, x.attributes["axis"]))
        if op not in ("negative", "sum", "prod", "sqrt", "multiply", "divide", "add", "subtract", "matmul"):
            return None
        a, b = self.scaled(first), self.scaled(last)
        if op == "sqrt":
            return _Scaled(None if a.factor is None else np.sqrt(a.factor), 0.5 * a.exponent)
        if op == "matmul":
            (left, row), (right, column) = _in_range(a, -1), _in_range(b, -2)
            return _Scaled(left @ right, row + column)
        if op in ("negative", "subtract"):
            b = _Scaled(_filled(-1, x) if b.factor is None else -b.factor, b.exponent)
        if op in ("add", "subtract"):
            shift = _as_shift(np.maximum(_size(a), _size(b)))
            return _Scaled(_over(a, shift) + _over(b, shift), shift)
        if op in ("sum", "prod"):
            return _reduced(op, a, x.attributes["axes"])
        if op == "negative":
            return b
        if op == "divide":
            b = _Scaled(None if b.factor is None else 1 / b.factor, None if b.exponent is None else -b.exponent)
        exponents = [part for part in (a.exponent, b.exponent) if part is not None]
        return _Scaled(_times(a.factor, b.factor), sum(exponents[1:], exponents[0]))

    def _joined(self, nodes: Sequence[Node], join: Callable[[list[Any]], Any]) -> _Scaled:
        """Those of the nodes that have no exponential are zero."""
        parts = [self.scaled(x) if self.kind(x) else _Scaled(None, _filled(-np.inf, x)) for x in nodes]
        factors = [_filled(1, x) if part.factor is None else part.factor for x, part in zip(nodes, parts)]
        exponents = [np.broadcast_to(part.exponent, x.shape) for x, part in zip(nodes, parts)]
        return _Scaled(join(factors) if any(part.factor is not None for part in parts) else None, join(exponents))

    @staticmethod
    def _exponential(x: Node) -> _Scaled:
        argument: Any = Array(x.inputs[-1])
        if x.op in _LOGARITHMS:
            return _Scaled(None, _LOGARITHMS[x.op](argument, **x.attributes))
        if x.op in ("cosh", "sinh"):
            shift = _as_shift(abs(argument))
            rising, falling = np.expm1(argument - shift), np.expm1(-argument - shift)
            return _Scaled(0.5 * (rising + falling) + 1 if x.op == "cosh" else 0.5 * (rising - falling), shift)
        if x.op == "expm1":
            shift = _as_shift(np.maximum(argument, 0))
            return _Scaled(np.expm1(argument - shift) - np.expm1(-shift), shift)
        return _Scaled(None, argument if x.op == "exp" else argument * _base(x))


def _log_of_exponentials(x: Node, around: set[Node]) -> Recipe | None:
    """For `exp(z)` and `sum(exp(z))`, whose logarithms are functions of their own."""
    base, move = unmoved(x, around)
    if base.op == "exp":
        return lambda: move(Array(base.inputs[0]))
    if base.op == "sum" and base.inputs[0].op == "exp" and not _is_stable_sum(base):
        around.add(base.inputs[0])
        return lambda: move(stable.logsumexp(Array(base.inputs[0].inputs[0]), axis=base.attributes["axes"]))
    return None


def logarithm_of_one_plus(around: set[Node], x: Node) -> Recipe | None:
    if x.op == "negative":
        around.add(x)
        return _log_of_complement(x.inputs[0], around)
    inner = _log_of_exponentials(x, around)
    return inner and (lambda: 0 - stable.log_sigmoid(-inner()))


def logarithm(around: set[Node], x: Node) -> Recipe | None:
    formula, other = _Formula(around), _beside_one(x)
    if exact := _log_of_exponentials(x, around) or (other and logarithm_of_one_plus(around, other)):
        return exact
    kind = formula.kind(x)
    if not kind or (kind & _POWER and not kind & _ADDED):
        return None

    def recipe() -> Any:
        factor, exponent = formula.scaled(x)
        return exponent if factor is None else np.log(factor) + exponent

    return recipe


def ratio(around: set[Node], a: Node, b: Node) -> Recipe | None:
    if not build.viewed(b).inputs:
        return None
    formula = _Formula(around)
    below = formula.kind(b)
    if not below:
        return None
    above, other = formula.kind(a), _beside_one(b)
    if other and other.op == "exp":
        argument = Array(other.inputs[0])
        if same(a, other, around):
            return lambda: stable.sigmoid(argument)
        if not above:
            return lambda: _times(None if build.is_constant(a, 1) else Array(a), stable.sigmoid(-argument))
    if (above | below) & _POWER or not ((below & _ADDED and (above or below & _LARGE)) or above & below & _LARGE):
        return None

    def recipe() -> Any:
        factor, exponent = formula.scaled(b)
        top = formula.scaled(a)
        if below & _ADDED or (factor is None and top.factor is None):
            return _over(top, exponent) if factor is None else _over(top, exponent) / factor
        half = np.exp(0.5 * _lowered(top, exponent))  # the whole may be out of range until the factors have met it
        return _times(top.factor, half) * (half if factor is None else half / factor)

    return recipe


def product(around: set[Node], a: Node, b: Node) -> Recipe | None:
    """A ratio that is written as `a * (1 / b)`."""
    for x, reciprocal in ((a, b), (b, a)):
        written = build.viewed(reciprocal).attributes.get("written")
        if written and written.op == "divide" and build.is_constant(written.inputs[0], 1):
            formula = _Formula(around)
            if formula.kind(x) & (_LARGE | _POWER) == _LARGE and formula.kind(reciprocal):
                return functools.partial(formula.product, x, reciprocal)
    return None
