"""NumPy's elementwise functions on traced arrays: dtypes as in NumPy 2, and the ufuncs made of primitives."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from jitgrad.errors import error
from jitgrad.graph import build
from jitgrad.graph.elementwise import COMPARISONS, ELEMENTWISE
from jitgrad.graph.node import Node, Shape
from jitgrad.graph.primitives.complex import ON_COMPLEX, complex_of
from jitgrad.graph.special import NUMPY, polynomial
from jitgrad.graph.symbolic import Symbolic, hint
from jitgrad.trace import stable
from jitgrad.trace.array import Array, as_array, check_range, converted, lift
from jitgrad.trace.formulas import stabilised
from jitgrad.trace.formulas.lengths import is_length
from jitgrad.trace.inputs import supported
from jitgrad.trace.integers import Interval, interval
from jitgrad.trace.operand import FUNCTIONS, implements, is_weak, python_type
from jitgrad.trace.scope import active

# By name, the ufuncs that are written another way for complex operands. `complex.py` has them.
COMPLEX_FORMS: dict[str, Callable[..., Any]] = {}

_ON_BOOLS = {"add": "bitwise_or", "maximum": "bitwise_or", "multiply": "bitwise_and", "minimum": "bitwise_and"}
_ROUNDINGS = ("floor", "ceil", "trunc")
_NEGATIVE_POWER = "integers to negative integer powers are not allowed"
_WIDEST_EXPONENT = 4096  # more than parts any two floats
_LONGEST_POWER_CHAIN = 16  # beyond it, repeated multiplication is less accurate than pow


def broadcast_shape(name: str, *shapes: Shape) -> Shape:
    try:
        return build.common_shape((), *shapes)
    except ValueError:
        raise _mismatch(name, shapes) from None


def _mismatch(name: str, shapes: Sequence[Shape]) -> ValueError:
    return error(ValueError, f"{name} cannot broadcast shapes {' and '.join(map(str, shapes))}")


def _kept_weak(x: Any) -> Any:
    return x if is_weak(x) else as_array(x)


def common_dtype(*operands: Any) -> np.dtype:
    """The dtype that NumPy gives to operands that meet."""
    numbers = [kind() if type(x) is Array and (kind := python_type(x)) else x for x in operands]
    return np.result_type(*[hint(x) if is_weak(x) else as_array(x).dtype for x in numbers])


def promoted(ufunc: np.ufunc, *operands: Any) -> list[Node]:
    """The operands, cast as `ufunc` casts them."""
    kept: list[Any] = []
    given: list[Any] = []
    scope = active.scope
    for x in operands:
        if type(x) is Array and x.scope is scope and not x.weak:
            kept.append(x.node)
            given.append(x.node.dtype)
        else:
            kind = python_type(x)
            kept.append(x := x if kind else as_array(x))
            given.append(build.BOOL if kind is bool else kind or x.node.dtype)
    pairs = zip(kept, _resolved(ufunc, *given))
    return [(x if x.dtype is to else build.cast(x, to)) if isinstance(x, Node) else lift(x, to) for x, to in pairs]


@lru_cache(maxsize=None, typed=True)  # float equals the dtype float64, but is weak
def _resolved(ufunc: np.ufunc, *given: Any) -> list[np.dtype]:
    try:
        dtypes = ufunc.resolve_dtypes((*given, *[None] * ufunc.nout))
    except TypeError:
        names = " and ".join(str(np.dtype(dtype)) for dtype in given)
        raise error(TypeError, f"{ufunc.__name__} is not defined for {names}") from None
    # Where NumPy computes on small integers in float16, float32 stands in.
    return [supported(np.float32 if dtype == np.float16 else dtype) for dtype in dtypes[: len(given)]]


def apply(op: str, *inputs: Node) -> Array:
    name, dtype = op, inputs[-1].dtype
    if dtype.kind == "b":
        op = _ON_BOOLS.get(op, op)
    if dtype.kind == "c" and op not in ON_COMPLEX:
        raise error(TypeError, f"{op} is not supported for {dtype}")
    if (op in _ROUNDINGS and dtype.kind != "f") or (op == "absolute" and dtype.kind in "bu"):
        return Array(inputs[0])
    try:
        node = build.elementwise(op, *inputs)
    except ValueError:
        raise _mismatch(name, [x.shape for x in inputs]) from None
    return stabilised(Array(node))


def _primitive(name: str, *operands: Any) -> Array:
    nodes = promoted(getattr(np, name), *operands)
    if nodes[0].dtype.kind == "c" and name in COMPLEX_FORMS:
        return COMPLEX_FORMS[name](*map(Array, nodes))
    return apply(name, *nodes)


def _compare(name: str, a: Any, b: Any) -> Array:
    """NumPy compares integers exactly, even where no dtype holds both."""
    a, b = _kept_weak(a), _kept_weak(b)
    if (type(a) is Array and a.node.dtype.kind == "f") or common_dtype(a, b).kind == "c":
        return _primitive(name, a, b)
    if (is_weak(a) or is_weak(b)) and common_dtype(a, b).kind != "f":
        a, b = (x if x.__class__ is int else as_array(x) for x in (a, b))
    function = ELEMENTWISE[name].function
    for array, number, result in ((a, b, partial(function, 0)), (b, a, lambda number: function(number, 0))):
        if number.__class__ is int and array.dtype.kind in "iu":
            limits = np.iinfo(array.dtype)
            if not limits.min <= number <= limits.max:
                return Array(build.constant(result(number), build.BOOL, array.shape))
    x, y = promoted(getattr(np, name), a, b)
    if x.dtype == y.dtype:
        return apply(name, x, y)
    unsigned = np.dtype(np.uint64)
    signed, when_negative = (x, function(-1, 0)) if x.dtype.kind == "i" else (y, function(0, -1))
    return where(Array(signed) < 0, when_negative, apply(name, build.cast(x, unsigned), build.cast(y, unsigned)))


for _name, _row in ELEMENTWISE.items():
    if isinstance(_row.function, np.ufunc):
        FUNCTIONS[_row.function] = partial(_compare if _name in COMPARISONS else _primitive, _name)


@implements(np.where)
def where(condition: Any, a: Any = None, b: Any = None) -> Array:
    if a is None and b is None:
        return FUNCTIONS[np.nonzero](condition)
    if a is None or b is None:
        raise error(ValueError, "np.where takes both of its choices, or neither")
    a, b = _kept_weak(a), _kept_weak(b)
    dtype = common_dtype(a, b)
    return apply("where", lift(condition, build.BOOL), lift(a, dtype), lift(b, dtype))


@implements(np.astype)
def astype(x: Any, dtype: Any, copy: bool = True) -> Array:
    return x if not copy and x.dtype == supported(dtype) and not is_weak(x) else Array(converted(x, supported(dtype)))


@implements(np.power)
def power(base: Any, exponent: Any) -> Array:
    x, y = promoted(np.power, base, exponent)
    floating = x.dtype.kind in "fc"
    if not isinstance(exponent, int | float | np.integer | np.floating):
        if floating:
            return apply("power", x, y)
        if x.size:
            check_range(Array(y), 0, 2**64, ValueError, _NEGATIVE_POWER + ": {}")
        return apply("power", x, y if interval(y).low >= 0 else lift(np.maximum(Array(y), 0)))
    if floating and type(exponent) is Symbolic and not (_is_special(exponent) or is_length(x)):
        return apply("power", x, y)
    number = float(exponent) if floating else int(exponent)
    if number == 0.5:
        return apply("sqrt", x)
    if floating and number > 2 and number % 2 and is_length(x):  # such a power is flat where the length has its kink
        return where(Array(x) == 0, 0, _constant_power(x, y, number))
    return _constant_power(x, y, number)


def _is_special(exponent: Any) -> bool:
    """Whether a constant exponent gets a formula of its own."""
    return bool(exponent == 0.5 or (abs(exponent) <= _LONGEST_POWER_CHAIN and exponent % 1 == 0))


def _constant_power(x: Node, y: Node, number: float) -> Array:
    floating = x.dtype.kind in "fc"
    if floating and not _is_special(number):
        return apply("power", x, y)
    if number < 0 and not floating:
        raise error(ValueError, _NEGATIVE_POWER)
    if number == 0:
        return Array(build.constant(1, x.dtype, x.shape))
    factor = result = 1 / Array(x) if number < 0 else Array(x)
    for bit in bin(abs(int(number)))[3:]:
        result = result * result * factor if bit == "1" else result * result
    return result


def _composite(ufunc: np.ufunc) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Registers a ufunc that is written in others. The definition receives operands of one dtype."""

    def register(definition: Callable[..., Any]) -> Callable[..., Any]:
        def function(*operands: Any) -> Any:
            arrays = list(map(Array, promoted(ufunc, *operands)))
            is_special = arrays[0].dtype.kind == "c" and ufunc.__name__ in COMPLEX_FORMS
            return COMPLEX_FORMS[ufunc.__name__](*arrays) if is_special else definition(*arrays)

        FUNCTIONS[ufunc] = function
        return definition

    return register


def _rounded_up(rest: Array, divisor: Array) -> Array:
    """Where division toward zero gives one more than division toward minus infinity."""
    return (rest != 0) & ((rest < 0) != (divisor < 0))


def _signed_if_zero(x: Any, negative: Any) -> Array:
    """Chooses the sign of a zero. Unlike `copysign`, it passes the gradient there."""
    return where(negative, -(0 - x), x + 0)


def _never_negative(*operands: Array) -> bool:
    return all(x.dtype.kind != "f" and interval(x.node).low >= 0 for x in operands)


@_composite(np.remainder)
def _remainder(a: Any, b: Any) -> Any:
    rest: Any = np.fmod(a, b)
    if _never_negative(a, b):
        return rest
    rest = where(_rounded_up(rest, b), rest + b, rest)
    if a.dtype.kind == "f":
        return _signed_if_zero(rest, b < 0)
    low, high = interval(b.node)
    rest.node.memo[Interval] = Interval(min(low + 1, 0), max(high - 1, 0))
    return rest


@_composite(np.floor_divide)
def _floor_divide(a: Any, b: Any) -> Any:
    if _never_negative(a, b):
        return apply("quotient", a.node, b.node)
    rest: Any = np.fmod(a, b)
    if a.dtype.kind == "f":
        return where(b == 0, np.floor(a / b), np.rint((a - rest) / b) - _rounded_up(rest, b))
    return apply("quotient", a.node, b.node) - _rounded_up(rest, b)


def _log_of_sum(log1p_of_power: Callable[[Any], Any], a: Any, b: Any) -> Any:
    # A choice, unlike maximum and absolute, leaves no kink at a tie. Equal infinities have no difference.
    larger, smaller = where(a > b, a, b), where(a > b, b, a)
    return larger + log1p_of_power(where(np.isinf(a) & (a == b), 0, smaller - larger))


@_composite(np.sign)
def _sign(x: Any) -> Any:
    return where(x != x, np.floor(x), (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype))


@_composite(np.reciprocal)
def _reciprocal(x: Any) -> Any:
    return 1 / x if x.dtype.kind in "fc" else apply("quotient", lift(1, x.dtype), x.node)


def _logarithm(base: int, x: Any) -> Any:
    """Near a power of the base it is measured from that power, so `floor(log10(x))` steps from 2 to 3 at 1000."""
    rough, eps = np.log(x) / math.log(base), float(np.finfo(x.dtype).eps)
    whole = np.rint(rough)
    excess = (apply("ldexp", x.node, (-whole).node) if base == 2 else x / base**whole) - 1
    exact = whole + where(abs(excess) > (0 if base == 2 else 2 * eps), excess, 0) / math.log(base)
    near = (abs(whole - rough) < abs(whole) * (4 * eps)) & (abs(excess) < 0.5)  # `x` may be out of range, if rewritten
    return stable.surrogate(where(near, exact, rough), rough)


def _ignoring_nan(extreme: np.ufunc, a: Any, b: Any) -> Any:
    return where(b != b, a, where(a != a, b, extreme(a, b)))


@_composite(np.modf)
def _modf(x: Any) -> tuple[Any, Any]:
    return _signed_if_zero(where(np.isinf(x), 0, x - np.trunc(x)), np.signbit(x)), np.trunc(x)


@implements(np.ldexp)
def _ldexp(x: Any, exponent: Any) -> Any:
    value, whole = promoted(np.ldexp, x, exponent)
    return apply("ldexp", value, lift(clip(Array(whole), -_WIDEST_EXPONENT, _WIDEST_EXPONENT), value.dtype))


@_composite(np.frexp)
def _frexp(x: Any) -> tuple[Any, Any]:
    ordinary = np.isfinite(x) & (x != 0)
    nearest = np.rint(np.log(where(ordinary, abs(x), 1)) / math.log(2)).astype(np.int32)
    exponent = nearest + (ordinary & (abs(_ldexp(x, -nearest)) >= 1))
    return _ldexp(x, -exponent), exponent


@_composite(np.lcm)
def _lcm(a: Any, b: Any) -> Any:
    return apply("quotient", abs(a).node, np.gcd(a, b).node) * abs(b)


@_composite(np.bitwise_count)
def _bitwise_count(x: Any) -> Any:
    """Adds neighbouring fields of doubling width."""
    counts, bits = abs(x).astype(f"u{x.dtype.itemsize}"), 8 * x.dtype.itemsize
    for width in (1 << i for i in range(bits.bit_length() - 1)):
        alternate = (2**bits - 1) // (2**width + 1)
        counts = (counts & alternate) + (counts >> width & alternate)
    return counts.astype(np.uint8)


_DEFINITIONS: dict[np.ufunc, Callable[..., Any]] = {
    np.positive: lambda x: x,
    np.fabs: np.absolute,
    np.square: lambda x: x * x,
    np.float_power: np.power,
    np.conjugate: lambda x: x,
    np.divmod: lambda a, b: (a // b, a % b),
    np.fmax: partial(_ignoring_nan, np.maximum),
    np.fmin: partial(_ignoring_nan, np.minimum),
    np.heaviside: lambda x, at_zero: where(x == 0, at_zero, np.maximum(np.sign(x), 0)),
    np.signbit: lambda x: np.copysign(1, x) < 0,
    np.spacing: lambda x: np.nextafter(x, where(x < 0, -np.inf, np.inf).astype(x.dtype)) - x,
    **dict.fromkeys((np.deg2rad, np.radians), lambda x: x * (math.pi / 180)),
    **dict.fromkeys((np.rad2deg, np.degrees), lambda x: x * (180 / math.pi)),
    np.logaddexp: partial(_log_of_sum, lambda x: np.log1p(np.exp(x))),
    np.logaddexp2: partial(_log_of_sum, lambda x: np.log1p(np.exp2(x)) / math.log(2)),
    np.log2: partial(_logarithm, 2),
    np.log10: partial(_logarithm, 10),
    np.isnan: lambda x: x != x,
    np.isinf: lambda x: abs(x) == np.inf,
    np.isfinite: lambda x: abs(x) < np.inf,
    np.logical_and: lambda a, b: a.astype(bool) & b.astype(bool),
    np.logical_or: lambda a, b: a.astype(bool) | b.astype(bool),
    np.logical_xor: lambda a, b: a.astype(bool) ^ b.astype(bool),
    np.logical_not: lambda x: ~x.astype(bool),
}
for _ufunc, _definition in _DEFINITIONS.items():
    _composite(_ufunc)(_definition)


@implements(np.clip)
def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Array:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    result: Any = Array(lift(a))
    if result.dtype.kind in "iu":  # a Python int beyond the dtype's range is no bound
        low = None if low.__class__ is int and low < np.iinfo(result.dtype).min else low
        high = None if high.__class__ is int and high > np.iinfo(result.dtype).max else high
    result = result if low is None else np.maximum(result, low)
    result = result if high is None else np.minimum(result, high)
    are_apart = low is None or high is None or ({type(low), type(high)} <= {int, float} and low < high)
    if are_apart or result.dtype.kind != "f":
        return result
    # Equal bounds leave nothing to `a`, which would get a share of each tie.
    return stable.surrogate(result, where(np.equal(low, high), high, result))


@implements(np.sinc)
def sinc(x: Any) -> Any:
    """Near zero the quotient's derivatives cancel badly, so the series stands in."""
    angle: Any = math.pi * as_array(x)
    series = polynomial(NUMPY.fma, angle * angle, [(-1) ** i / math.factorial(2 * i + 1) for i in range(11)])
    return where(abs(angle) < 1, series, np.sin(angle) / angle)


implements(np.fix)(lambda x: np.trunc(x))


@implements(np.round, np.around)
def round_to(a: Any, decimals: int = 0) -> Any:
    x: Any = Array(lift(a))
    if x.dtype.kind == "c":
        return complex_of(round_to(x.real, decimals), round_to(x.imag, decimals))
    if x.dtype.kind != "f" and decimals >= 0:
        return x
    scale = 10.0 ** abs(decimals)
    return (np.rint(x * scale) / scale if decimals >= 0 else np.rint(x / scale) * scale).astype(x.dtype)
