"""SciPy's special functions on traced arrays. They are found by name, so SciPy is never imported."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jitgrad.graph.elementwise import AT_KINKS
from jitgrad.graph.special import ON_ARRAYS
from jitgrad.trace import stable
from jitgrad.trace.array import Array, as_array, lift
from jitgrad.trace.functions.ufuncs import apply
from jitgrad.trace.operand import FUNCTIONS, SPECIAL_UFUNCS, is_weak


def float_dtype(*operands: Any) -> np.dtype:
    """SciPy computes in float64 unless it is given float32. Python numbers widen nothing here, as elsewhere."""
    single = {as_array(x).dtype for x in operands if not is_weak(x)} == {np.dtype(np.float32)}
    return np.dtype(np.float32 if single else np.float64)


def on_floats(definition: Callable[..., Any], *operands: Any) -> Any:
    dtype = float_dtype(*operands)
    return definition(*(Array(lift(x, dtype)) for x in operands))


def _primitive(name: str, *operands: Array) -> Array:
    return apply(name, *(x.node for x in operands))


def _logit(p: Any) -> Any:
    # Near a half the two logarithms would cancel. From a quarter up, 2 * p - 1 is exact.
    return np.where(p < 0.25, np.log(p) - np.log1p(-p), 2 * np.arctanh(2 * p - 1))


def _ndtr(x: Any) -> Any:
    return 0.5 * ON_ARRAYS["erfc"](x * -math.sqrt(0.5))


def _log_ndtr(x: Any) -> Any:
    """Before the lower tail underflows, its asymptotic series takes over."""
    edge = -6 if x.dtype == np.float32 else -20
    far, near = np.where(x < edge, x, edge), np.where(x < edge, edge, x)
    inverse, series = 1 / (far * far), 1
    for odd in range(19, 0, -2):
        series = 1 - odd * inverse * series
    tail = -0.5 * far * far - np.log(far / series * -math.sqrt(2 * math.pi))
    smaller = _ndtr(np.where(x > 0, -near, near))
    return np.where(x < edge, tail, np.where(x > 0, np.log1p(-smaller), np.log(smaller)))


@stable.named
def times_logarithm(x: Any, y: Any, *, plus_one: bool) -> Any:
    """`x * log(y)` or `x * log1p(y)`, but zero where `x` is, unless `y` is NaN."""
    return np.where((x == 0) & (y == y), 0, x * (np.log1p(y) if plus_one else np.log(y)))


for _name, _function in (ON_ARRAYS | AT_KINKS).items():
    FUNCTIONS[_function] = partial(on_floats, partial(_primitive, _name))

_DEFINITIONS: dict[str, Callable[..., Any]] = {
    **{name: ON_ARRAYS[name] for name in ("erf", "erfc", "gammaln")},
    "psi": ON_ARRAYS["digamma"],  # the name of the ufunc `digamma`
    "ndtr": _ndtr,
    "log_ndtr": _log_ndtr,
    "expit": stable.logistic,
    "log_expit": stable.log_sigmoid,
    "logit": _logit,
    "xlogy": lambda x, y: times_logarithm(*np.broadcast_arrays(x, y), plus_one=False),
    "xlog1py": lambda x, y: times_logarithm(*np.broadcast_arrays(x, y), plus_one=True),
}
SPECIAL_UFUNCS.update({name: partial(on_floats, definition) for name, definition in _DEFINITIONS.items()})
