"""Random numbers that are new at each call of a compiled function, and the same on every backend.

The arguments are NumPy's. Parameters may be arrays, traced or not, and broadcast to `size`; gradients reach those of
`uniform` and `normal`. Outside a compiled function, loop or `vmap` the results are NumPy arrays.
"""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from jitgrad.errors import TraceError, error
from jitgrad.graph import build
from jitgrad.graph.node import Shape
from jitgrad.graph.symbolic import index
from jitgrad.graph.threefry import on_integers
from jitgrad.trace import stream as _stream
from jitgrad.trace.array import as_array, check
from jitgrad.trace.inputs import host_array
from jitgrad.trace.operand import Operand, is_weak
from jitgrad.trace.scope import active

__all__ = [
    "bernoulli",
    "categorical",
    "integers",
    "load_state_dict",
    "normal",
    "permutation",
    "seed",
    "state_dict",
    "uniform",
]

_HALF = 0xFFFFFFFF
_LONGEST_PACKED = 1 << 20  # a permutation this long leaves 44 random bits beside each position


def seed(seed: int | None = None, stream: int = 0) -> None:
    """Restarts the generator, for compiled functions too. With no seed it starts from the system's entropy.

    One seed gives an independent sequence for each `stream`, such as the rank of a process.
    """
    if seed is None and _stream.is_traced():
        raise error(TraceError, "seed() inside a traced function would give every call one seed: call it outside")
    numbers = [_stream.fresh_key() % (1 << 64) if seed is None else seed, stream]
    for name, number in zip(("seed", "stream"), numbers):
        if not isinstance(number, int | np.integer) or not 0 <= int(number) < 1 << 64:
            raise error(ValueError, f"{name} must be an integer from 0 to 2**64 - 1, not {number!r}")
    _stream.move_to(on_integers(*map(int, numbers)), 0)


def state_dict() -> dict[str, np.ndarray]:
    """The generator's `key`, and its `counter` of draws, as int64 scalars."""
    if _stream.is_traced():
        raise error(TraceError, "the generator's state is not known inside a traced function: read it outside")
    return {name: np.array(value, np.int64) for name, value in zip(("key", "counter"), _stream.position())}


def load_state_dict(state: Mapping[str, Any]) -> None:
    """Goes on from a `state_dict()`. A state that does not fit is an error, and changes nothing."""
    if not isinstance(state, Mapping):
        raise error(TypeError, f"a random state is a dict, not {type(state).__name__}")
    if set(state) != {"key", "counter"}:
        raise error(ValueError, f"a random state has the keys 'key' and 'counter', not {list(state)}")
    values = {name: host_array(value) for name, value in state.items()}
    for name, value in values.items():
        if value.shape or value.dtype != np.int64 or (name == "counter" and value < 0):
            expected = "an int64 scalar, zero or more" if name == "counter" else "an int64 scalar"
            raise error(ValueError, f"{name!r} of a random state must be {expected}, not {value!r}")
    _stream.move_to(int(values["key"]), int(values["counter"]))


def _parameter(value: Any) -> Any:
    """A Python number, a NumPy array or a traced one."""
    if value.__class__ in (bool, int, float):
        return value
    if active.scope and isinstance(value, Operand | list | tuple):
        return as_array(value)
    return host_array(value)


def _shape(size: Any, *parameters: Any) -> Shape:
    shapes = [getattr(x, "shape", ()) for x in parameters]
    try:
        if size is None:
            return build.common_shape((), *shapes)
        shape = tuple(map(index, size)) if np.iterable(size) else (index(size),)
        if min(shape, default=0) >= 0 and build.common_shape(shape, *shapes) == shape:
            return shape
    except (TypeError, ValueError):
        pass
    raise error(ValueError, f"size is {size!r}, but must be a shape that parameters of shapes {shapes} broadcast to")


def _refuse_shape(name: str, first: Any, size: Any) -> None:
    """Other libraries take the shape first, and here it would pass for a vector of parameters."""
    if size is None and type(first) is tuple and all(x.__class__ is int for x in first):
        raise error(TypeError, f"{name} takes its shape as size={first}; for a vector of parameters, pass an array")


def _require(holds: Any, message: str) -> None:
    if isinstance(holds, Operand):
        check(as_array(~np.all(holds)), as_array(0), ValueError, message)
    elif not np.all(holds):
        raise error(ValueError, message)


def _float_dtype(dtype: Any, *parameters: Any) -> np.dtype:
    if dtype is None:
        strong = [x.dtype for x in parameters if not is_weak(x) and np.dtype(getattr(x, "dtype", bool)).kind == "f"]
        dtype = np.result_type(np.float32, *strong or [np.float64])
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise error(TypeError, f"dtype must be float32 or float64, not {np.dtype(dtype)}")
    return np.dtype(dtype)


def _cast(x: Any, dtype: Any) -> Any:
    return x.astype(dtype) if isinstance(x, Operand) else np.asarray(x, dtype)[()]


def _result(x: Any) -> Any:
    return x[()] if isinstance(x, np.ndarray) and not x.ndim else x


def _stretched(x: Any, scale: Any, shift: Any) -> Any:
    """`x * scale + shift`, in place where a second array could be large."""
    scale, shift = _cast(scale, x.dtype), _cast(shift, x.dtype)
    if any(isinstance(y, Operand) for y in (x, scale, shift)):
        return x * scale + shift
    x *= scale
    x += shift
    return _result(x)


def _fraction(dtype: np.dtype, bits: Any) -> Any:
    """In [0, 1), from as many of the lowest bits as the dtype holds."""
    digits = np.finfo(dtype).nmant + 1
    return (bits.astype(f"i{dtype.itemsize}") & (1 << digits) - 1).astype(dtype) * 2.0**-digits


def _open_fraction(bits: Any) -> Any:
    return ((bits & (1 << 52) - 1).astype(np.float64) + 0.5) * 2.0**-52


def uniform(low: Any = 0.0, high: Any = 1.0, size: Any = None, dtype: Any = None) -> Any:
    """Evenly spread from `low` up to `high`. The dtype is by default that of the parameters, or else float64."""
    _refuse_shape("uniform", low, size)
    low, high = _parameter(low), _parameter(high)
    shape, dtype = _shape(size, low, high), _float_dtype(dtype, low, high)
    _require((low <= high) & (abs(low) < math.inf) & (abs(high) < math.inf), "uniform needs finite bounds, low <= high")
    return _stretched(_stream.draw(shape, partial(_fraction, dtype)), _cast(high, float) - _cast(low, float), low)


def _box_muller(radial: Any, angular: Any) -> Any:
    return np.sqrt(-2 * np.log(radial)) * np.cos(2 * math.pi * angular)


def _normal32(bits: Any) -> Any:
    radial = ((bits >> 32).astype(np.uint32).astype(np.float32) + 0.5) * 2.0**-32
    return _box_muller(radial, _fraction(np.dtype(np.float32), bits))


def _normal64(first: Any, second: Any) -> Any:
    return _box_muller(_open_fraction(first), _fraction(np.dtype(np.float64), second))


def normal(loc: Any = 0.0, scale: Any = 1.0, size: Any = None, dtype: Any = None) -> Any:
    """Gaussian, with mean `loc` and standard deviation `scale`. The dtype is as for `uniform`."""
    _refuse_shape("normal", loc, size)
    loc, scale = _parameter(loc), _parameter(scale)
    shape, dtype = _shape(size, loc, scale), _float_dtype(dtype, loc, scale)
    _require(np.logical_not(scale < 0), "the scale of normal cannot be negative")
    standard = _stream.draw(shape, _normal32) if dtype == np.float32 else _stream.draw(shape, _normal64, 2)
    return _stretched(standard, scale, loc)


def bernoulli(p: Any = 0.5, size: Any = None, dtype: Any = bool) -> Any:
    """True with probability `p`, which is rounded down to a multiple of 2**-31."""
    _refuse_shape("bernoulli", p, size)
    p = _parameter(p)
    shape = _shape(size, p)
    _require((p >= 0) & (p <= 1), "a probability must be from 0 to 1")
    threshold = _cast(_cast(p, np.float64) * 2.0**31, np.uint32)
    return _result(_cast(_stream.draw(shape, lambda bits: bits.astype(np.uint32) & _HALF >> 1) < threshold, dtype))


def _high_product(a: Any, b: Any) -> Any:
    """The upper half of the 128-bit product."""
    middle = (a >> 32) * (b & _HALF) + ((a & _HALF) * (b & _HALF) >> 32)
    return (a >> 32) * (b >> 32) + (middle >> 32) + ((a & _HALF) * (b >> 32) + (middle & _HALF) >> 32)


def _wrapped(x: Any) -> Any:
    return np.uint64(x % (1 << 64)) if isinstance(x, int) else x.astype(np.uint64)


def integers(low: Any, high: Any = None, size: Any = None, dtype: Any = np.int64) -> Any:
    """From `low` up to but not including `high`; or, given one bound, from zero up to that."""
    low, high = (0, _parameter(low)) if high is None else (_parameter(low), _parameter(high))
    shape, dtype = _shape(size, low, high), np.dtype(dtype)
    whole = all(isinstance(x, int) or np.result_type(x).kind in "iu" for x in (low, high))
    if not whole or dtype.kind not in "iu":
        raise error(TypeError, "integers needs integer bounds and an integer dtype")
    _require(low < high, "integers needs low < high")
    for bound in (low, high - 1):
        own = np.iinfo(dtype if isinstance(bound, int) else bound.dtype)
        least, most = max(np.iinfo(dtype).min, own.min), min(np.iinfo(dtype).max, own.max)
        _require((bound >= least) & (bound <= most), f"the bounds of integers do not fit in {dtype}")
    first, second = (_stream.draw(shape, lambda bits: bits.astype(np.uint64)) for _ in range(2))
    with np.errstate(over="ignore"):
        # A fraction of 128 bits times the span leaves no measurable bias, with no loop. A span of 2**64 wraps to zero.
        span = _wrapped(high) - _wrapped(low)
        below = first * span
        offset = _high_product(first, span) + (below + _high_product(second, span) < below)
        return _result((np.where(span == 0, first, offset) + _wrapped(low)).astype(dtype))


def permutation(x: Any, axis: int = 0) -> Any:
    """The numbers below the integer `x` in a random order; or a copy of the array `x`, shuffled along `axis`."""
    if not isinstance(x, int | np.integer):
        x = as_array(x) if _stream.is_traced() else _parameter(x)
        if not -np.ndim(x) <= axis < np.ndim(x):
            raise error(ValueError, f"permutation needs a Python int, or an array with axis {axis}, not {np.shape(x)}")
        return np.take(x, permutation(x.shape[axis]), axis)
    length = int(x)
    if length < 0:
        raise error(ValueError, f"permutation needs a length of zero or more, not {length}")
    bits = _stream.draw((length,), lambda bits: bits)
    if length > _LONGEST_PACKED:
        return np.argsort(bits, kind="stable")
    places = (1 << max(length - 1, 0).bit_length()) - 1  # to sort numbers is much quicker than to find their order
    return np.sort(bits & ~places | np.arange(length, like=bits)) & places


def categorical(logits: Any, size: Any = None) -> Any:
    """Class numbers, with the probabilities `softmax(logits)` along the last axis. A logit of -inf is never drawn."""
    logits = _parameter(logits)
    if not np.ndim(logits) or not logits.shape[-1]:
        raise error(ValueError, f"categorical needs classes on the last axis, not shape {np.shape(logits)}")
    largest = logits.max(-1, keepdims=True)
    shape = _shape(size, largest[..., 0])
    _require(np.isfinite(largest), "categorical needs a finite logit in each row, and none that is NaN or +inf")
    gumbel = _stream.draw((*shape, logits.shape[-1]), lambda bits: -np.log(-np.log(_open_fraction(bits))))
    return np.argmax(gumbel + (_cast(logits, np.float64) - largest), -1)
