"""Ops on each element, on Python's numbers, and those that make new arrays."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from jitgrad import nn, random
from jitgrad.graph import symbolic
from jitgrad.graph.primitives.complex import complex_of
from jitgrad.pytorch.operators.table import cast, row, rows
from jitgrad.trace import stable
from jitgrad.trace.array import as_array, check
from jitgrad.trace.functions import creation
from jitgrad.trace.operand import Operand, is_weak

_SAME_NAME = """exp exp2 expm1 log log2 log10 log1p sqrt square sin cos tan sinh cosh tanh floor ceil trunc
    reciprocal maximum minimum fmod remainder floor_divide hypot copysign logaddexp bitwise_and bitwise_or
    bitwise_xor"""
_PROMOTING: dict[str, Callable[..., Any]] = {name: getattr(np, name) for name in _SAME_NAME.split()} | {
    **{f"a{name} arc{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    # These have PyTorch's gradients at ties and at the origin.
    "fmax": lambda a, b: np.where((a >= b) | np.isnan(b), a, b),
    "fmin": lambda a, b: np.where((a <= b) | np.isnan(b), a, b),
    "atan2 arctan2": lambda a, b: np.where((a == 0) & (b == 0), stable.constant(y := np.arctan2(a, b)), y),
    "xlogy": lambda a, b: np.where((a == 0) & (b <= 0), stable.constant(y := special.xlogy(a, b)), y),
    "neg negative": np.negative,
    "mul multiply": np.multiply,
    "max.other": np.maximum,
    "min.other": np.minimum,
    "__and__": np.bitwise_and,
    "__or__": np.bitwise_or,
    "__xor__": np.bitwise_xor,
    "bitwise_not": np.invert,
    "__lshift__ bitwise_left_shift": np.left_shift,
    "__rshift__ bitwise_right_shift": np.right_shift,
    "sign": lambda x: np.where(np.isnan(x), 0, np.sign(x)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid special_expit": nn.sigmoid,
    "erf special_erf": special.erf,
    "erfc special_erfc": special.erfc,
    "lgamma special_gammaln": special.gammaln,
    "digamma": special.digamma,
}
_PLAIN = "abs isnan isinf isfinite signbit logical_and logical_or logical_xor logical_not real imag"


def _promoting(function: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch has its own rules for the dtype of mixed operands, so they are cast to that of its result."""
    return lambda *operands, dtype: function(*(cast(x, dtype) for x in operands))


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: function(*operands)


def _comparing(function: Callable[..., Any]) -> Callable[..., Any]:
    """Floats are compared in the dtype of those with axes, or else of the 0-d ones, or else in float32."""

    def compare(*operands: Any) -> Any:
        kinds = [as_array(x).dtype.kind for x in operands]
        if "f" not in kinds or "c" in kinds:
            return function(*operands)
        tensors = [x for x, kind in zip(operands, kinds) if kind == "f" and isinstance(x, Operand) and not is_weak(x)]
        dtype = np.result_type(np.float32, *(x.dtype for x in [y for y in tensors if y.ndim] or tensors))
        return function(*(cast(x, dtype) for x in operands))

    return compare


rows({names: _promoting(function) for names, function in _PROMOTING.items()})
rows({name: _comparing(getattr(operator, name)) for name in ("eq", "ne", "lt", "le", "gt", "ge")})
rows({name: _plain(getattr(np, name)) for name in _PLAIN.split()})


def _scaled(x: Any, alpha: Any, dtype: np.dtype) -> Any:
    return cast(x, dtype) if type(alpha) in (int, float) and alpha == 1 else cast(x, dtype) * cast(alpha, dtype)


@row("div true_divide divide")
def _divide(a: Any, b: Any, *, rounding_mode: str | None = None, dtype: np.dtype) -> Any:
    a, b = cast(a, dtype), cast(b, dtype)
    if rounding_mode == "trunc":
        return np.trunc(a / b) if dtype.kind == "f" else (a - np.fmod(a, b)) // b
    return a // b if rounding_mode else a / b


@row("pow")
def _power(x: Any, exponent: Any, *, dtype: np.dtype) -> Any:
    return cast(x, dtype) ** (cast(exponent, dtype) if isinstance(exponent, Operand) else exponent)


@row("clamp clip")
def _clamp(x: Any, low: Any = None, high: Any = None, *, dtype: np.dtype) -> Any:
    """At a bound the whole gradient goes to `x`, where `np.clip` would share it."""
    x = cast(x, dtype)
    for bound, beyond in ((low, np.less), (high, np.greater)):
        if bound is not None:
            bound = cast(bound, dtype)
            x = np.where(beyond(x, bound) | np.isnan(bound), bound, x)
    return x


def _filled(like: Any, value: Any, dtype: np.dtype) -> Any:
    return np.broadcast_to(cast(value, dtype), like.shape)


def _uniform(shape: Any, dtype: np.dtype) -> Any:
    return random.uniform(size=shape, dtype=dtype)


def _normal(shape: Any, dtype: np.dtype) -> Any:
    return random.normal(size=shape, dtype=dtype)


rows(
    {
        "add": lambda a, b, alpha=1, *, dtype: cast(a, dtype) + _scaled(b, alpha, dtype),
        "sub subtract": lambda a, b, alpha=1, *, dtype: cast(a, dtype) - _scaled(b, alpha, dtype),
        "rsub": lambda a, b, alpha=1, *, dtype: cast(b, dtype) - _scaled(a, alpha, dtype),
        "round": lambda x, *, decimals=0: np.round(x, decimals),
        "clamp_min": lambda x, low, *, dtype: _clamp(x, low, dtype=dtype),
        "clamp_max": lambda x, high, *, dtype: _clamp(x, None, high, dtype=dtype),
        "where.self where.ScalarSelf where.ScalarOther where.Scalar": (
            lambda test, a, b, *, dtype: np.where(test, cast(a, dtype), cast(b, dtype))
        ),
        "masked_fill": lambda x, mask, value: np.where(mask, cast(value, x.dtype), x),
        "angle": lambda x: np.angle(x if x.dtype.kind == "c" else np.where(x == 0, 0, x)),  # -0 is not negative
        "complex": lambda real, imaginary: complex_of(real, imaginary),
        "polar": lambda length, angle: length * np.cos(angle) + 1j * (length * np.sin(angle)),
        "_conj conj conj_physical": lambda x: np.conj(x),
        "view_as_complex": lambda x: complex_of(x[..., 0], x[..., 1]),
        "view_as_real": lambda x: np.stack([x.real, x.imag], -1),
        "detach": lambda x: stable.constant(as_array(x)),
        "copy": lambda x, source, non_blocking=False: _filled(x, source, x.dtype),
        "scalar_tensor": lambda value, *, dtype: cast(value, dtype),
        "full": lambda shape, value, *, dtype: creation.full(shape, cast(value, dtype)),
        "zeros empty": lambda shape, *, dtype: creation.full(shape, 0, dtype),
        "empty_strided empty_permuted": lambda shape, order, *, dtype: creation.full(shape, 0, dtype),
        "ones": lambda shape, *, dtype: creation.full(shape, 1, dtype),
        "new_full": lambda x, shape, value, *, dtype: creation.full(shape, cast(value, dtype)),
        "new_zeros new_empty": lambda x, shape, *, dtype: creation.full(shape, 0, dtype),
        "new_ones": lambda x, shape, *, dtype: creation.full(shape, 1, dtype),
        "full_like fill": lambda x, value, *, dtype: _filled(x, value, dtype),
        "zeros_like empty_like zero": lambda x, *, dtype: _filled(x, 0, dtype),
        "ones_like": lambda x, *, dtype: _filled(x, 1, dtype),
        "arange": lambda *bounds: creation.arange(*bounds),
        "linspace": lambda start, stop, count: creation.linspace(start, stop, count),
        "eye": lambda *shape: creation.eye(*shape),
        "rand": lambda shape, *, dtype: _uniform(shape, dtype),
        "randn": lambda shape, *, dtype: _normal(shape, dtype),
        "rand_like": lambda x, *, dtype: _uniform(x.shape, dtype),
        "randn_like": lambda x, *, dtype: _normal(x.shape, dtype),
        "uniform": lambda x, low=0.0, high=1.0: low + (high - low) * _uniform(x.shape, x.dtype),
        "normal.default": lambda x, mean=0.0, deviation=1.0: mean + deviation * _normal(x.shape, x.dtype),
        "bernoulli.default": lambda p: random.bernoulli(p, p.shape),
        "bernoulli": lambda x, p=0.5: random.bernoulli(p, x.shape),
        "randint.default": lambda high, shape: random.integers(high, size=shape),
        "randint.low": lambda low, high, shape: random.integers(low, high, shape),
        "randperm.default": lambda count: random.permutation(count),
    }
)


@row("_assert_scalar _assert_async")
def _require(holds: Any, message: str = "an assertion of the model failed") -> None:
    if holds is not True:
        check((as_array(holds) == 0).any(), as_array(0), RuntimeError, message.translate(_BRACES))


def _number(function: Callable[..., Any], on_traced: Callable[..., Any]) -> Callable[..., Any]:
    """A size stays an expression, and a number that came from `.item()` stays traced."""
    return lambda *xs: on_traced(*xs) if any(isinstance(x, Operand) for x in xs) else symbolic.derived(function, *xs)


_BRACES = str.maketrans("{}", "()")
_OPERATORS = "add sub mul truediv floordiv mod pow neg pos eq ne lt le gt ge and_ or_ lshift rshift getitem"
rows({f"python.{name}": _plain(getattr(operator, name)) for name in _OPERATORS.split()})
rows(
    {
        "sym_size.int": lambda x, axis: x.shape[axis],
        "sym_numel": lambda x: x.size,
        "item _local_scalar_dense": lambda x: stable.constant(as_array(x).reshape(())),
        "_assert_tensor_metadata sym_constrain_range sym_constrain_range_for_size": lambda *args, **kwargs: None,
        "python.sym_sum": lambda terms: sum(terms),
        "python.sym_max": _number(max, np.maximum),
        "python.sym_min": _number(min, np.minimum),
        "python.sym_not": _number(operator.not_, np.logical_not),
        "python.sym_ite": _number(lambda test, a, b: a if test else b, np.where),
        "python.sym_float": _number(float, lambda x: x.astype(np.float64)),
        "python.sym_int python.trunc": _number(math.trunc, lambda x: x.astype(np.int64)),
        "python.floor": _number(math.floor, lambda x: np.floor(x).astype(np.int64)),
        "python.ceil": _number(math.ceil, lambda x: np.ceil(x).astype(np.int64)),
        "python.round": _number(round, lambda x: np.rint(x).astype(np.int64)),
        "python._sym_sqrt": _number(math.sqrt, np.sqrt),
    }
)
