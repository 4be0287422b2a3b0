"""The primitives that ONNX lacks, other than routines, written in those that it has.

That includes what ONNX Runtime has only for float32, so that a model in float64 both runs and keeps its digits.
"""

import functools
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from jitgrad.autodiff.control import while_loop
from jitgrad.export.operators import SINGLE, operator
from jitgrad.graph import build, special
from jitgrad.graph.node import Node
from jitgrad.graph.patterns import Row
from jitgrad.trace.array import Array

_ON_TRACED = SimpleNamespace(
    **vars(special.NUMPY) | {"rarely": lambda mask, compute, default: np.where(mask, compute(), default)}, sqrt=np.sqrt
)
_IN_SINGLE = {"tan": "Tan", "sinh": "Sinh", "cosh": "Cosh", "erf": "Erf"}
_IN_SINGLE |= {f"arc{name}": f"A{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")}


def _is_negative(x: Any) -> Any:
    return (x < 0) | (1 / x < 0)


def _with_sign(size: Any, x: Any) -> Any:
    return size * (1 - 2 * _is_negative(x).astype(x.dtype))


def _log1p(x: Any) -> Any:
    """The ratio makes up for the rounding of the sum."""
    total = 1 + x
    return np.where((total == 1) | (x == np.inf), x, np.log(total) * (x / (total - 1)))


def _cosh(x: Any) -> Any:
    root = np.exp(abs(x) / 2)
    return 0.5 * root * root + 0.5 / root / root


def _arctan(x: Any) -> Any:
    """A step of Newton's method, which triples the digits of the result in float32."""
    y = operator("Atan", x.astype(SINGLE)).astype(x.dtype)
    x, sine, cosine = np.clip(x, -1e30, 1e30), np.sin(y), np.cos(y)
    return y + (x * cosine - sine) / (cosine + x * sine)


def _arctan2(a: Any, b: Any) -> Any:
    ratio = np.where(a == 0, 0 * abs(np.sign(b)), np.where(abs(a) == abs(b), 1, abs(a / b)))
    angle = np.arctan(ratio)
    return _with_sign(np.where(_is_negative(b), math.pi - angle, angle), a)


def _hypot(a: Any, b: Any) -> Any:
    large, small = np.maximum(abs(a), abs(b)), np.minimum(abs(a), abs(b))
    length = np.where(large == 0, 0, large * np.sqrt(1 + (small / large) * (small / large)))
    return np.where((abs(a) == np.inf) | (abs(b) == np.inf), np.inf, length)


def _arcsinh(x: Any) -> Any:
    size = abs(x)
    near = np.log1p(size + size * size / (1 + np.sqrt(1 + size * size)))
    return _with_sign(np.where(size > 1e9, np.log(size) + math.log(2), near), x)


def _arccosh(x: Any) -> Any:
    return np.where(x > 1e9, np.log(x) + math.log(2), np.log1p(x - 1 + np.sqrt(x - 1) * np.sqrt(x + 1)))


def _cbrt(x: Any) -> Any:
    y = abs(x) ** (1 / 3)
    return _with_sign(np.where((y == 0) | (y == np.inf), y, y - (y - abs(x) / (y * y)) / 3), x)


def _ldexp(x: Any, exponent: Any) -> Any:
    """In three factors, each of which is in range."""
    limit = 3 * (np.finfo(x.dtype).maxexp - 3)
    exponent = np.clip(exponent, -limit, limit)
    third = np.trunc(exponent / 3)
    return x * np.exp2(third) * np.exp2(third) * np.exp2(exponent - 2 * third)


def _shifted(direction: str, a: Any, b: Any) -> Any:
    """ONNX shifts only unsigned integers, and by less than their width."""
    ones = -(a < 0).astype(a.dtype) if direction == "RIGHT" and a.dtype.kind == "i" else 0
    distance = b.astype(np.uint64)
    moved = operator("BitShift", (a ^ ones).astype(np.uint64), distance & 63, direction=direction)
    return (moved.astype(a.dtype) * (distance < 64)) ^ ones


def _quotient(a: Any, b: Any) -> Any:
    """A runtime may stop at a division by zero, or at one that overflows."""
    is_odd = (b == 0) | (b == -1) if a.dtype.kind == "i" else b == 0
    wide = np.uint64 if a.dtype == np.uint64 else np.int64
    return np.where(is_odd, a * b, operator("Div", a.astype(wide), np.where(is_odd, 1, b).astype(wide)).astype(a.dtype))


def _whole_power(a: Any, b: Any) -> Any:
    """By squaring, as `Pow` goes through floats."""

    def step(carry: Any) -> Any:
        total, square, rest = carry
        return np.where(rest & 1 == 1, total * square, total), square * square, rest >> 1

    return while_loop(lambda carry: (carry[2] > 0).any(), step, (np.ones_like(a), a, b))[0]


def _gcd(a: Any, b: Any) -> Any:
    def step(pair: Any) -> Any:
        return np.where(pair[1] == 0, *pair), np.fmod(*pair)

    return abs(while_loop(lambda pair: (pair[1] != 0).any(), step, (a, b))[0])


_FORMULAS: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(definition, _ON_TRACED) for name, definition in special.DEFINITIONS.items()},
    "copysign": lambda a, b: _with_sign(abs(a), b),
    "trunc": lambda x: _with_sign(np.floor(abs(x)), x),
    "exp2": lambda x: Array(build.elementwise("power", build.constant(2, x.dtype), x.node)),
    "expm1": lambda x: np.tanh(x / 2) * (np.exp(x) + 1),
    "log1p": _log1p,
    "tan": lambda x: np.sin(x) / np.cos(x),
    "sinh": lambda x: np.tanh(x) * _cosh(x),
    "cosh": _cosh,
    "arctan": _arctan,
    "arctan2": _arctan2,
    "arcsin": lambda x: np.arctan(x / np.sqrt((1 - x) * (1 + x))),
    "arccos": lambda x: 2 * np.arctan(np.sqrt((1 - x) / (1 + x))),
    "arcsinh": _arcsinh,
    "arccosh": _arccosh,
    "arctanh": lambda x: (np.log1p(x) - np.log1p(-x)) / 2,
    "hypot": _hypot,
    "cbrt": _cbrt,
    "ldexp": _ldexp,
    "absorbing_multiply": lambda a, b: np.where((a == 0) | (b == 0), 0, a * b),
    "undefined": lambda x: x * np.nan,
    "undefined_unless_zero": lambda x: np.where(x == 0, x, np.nan),
    "multiply_add": lambda a, b, c: c + a * b,
    "multiply_subtract": lambda a, b, c: c - a * b,
    "bitwise_left_shift": functools.partial(_shifted, "LEFT"),
    "bitwise_right_shift": functools.partial(_shifted, "RIGHT"),
    "quotient": _quotient,
    "gcd": _gcd,
}
_OF_INTEGERS: dict[str, Callable[..., Any]] = {
    "power": _whole_power,
    "fmod": lambda a, b: (a - b * _quotient(a, b)) * (b != 0),
}


def _elementwise(node: Node) -> Node | None:
    inputs = list(map(Array, node.inputs))
    if node.op in _IN_SINGLE and node.dtype == SINGLE:
        return operator(_IN_SINGLE[node.op], *inputs).node
    formula = _FORMULAS.get(node.op) or (node.dtype.kind in "iu" and _OF_INTEGERS[node.op])
    return build.cast(formula(*inputs).node, node.dtype) if formula else None


def _product(node: Node) -> Node | None:
    """Of integers, which runtimes multiply as floats."""
    if node.dtype.kind == "f":
        return None
    y: Any = Array(node.inputs[0])
    for axis in node.attributes["axes"]:
        y = np.cumprod(y, axis, y.dtype)[(slice(None),) * axis + (slice(-1, None),)]
    return y.node


def _slide(node: Node) -> Node:
    axis, count, size, stride, dilation = node.attributes.values()
    places = Array(build.iota(count))[:, None] * stride + Array(build.iota(size)) * dilation
    return operator("Gather", Array(node.inputs[0]), places, shape=node.shape, axis=axis).node


RULES: list[Row] = [
    ([*_FORMULAS, *_OF_INTEGERS], _elementwise),
    (("prod",), _product),
    (("slide",), _slide),
]
