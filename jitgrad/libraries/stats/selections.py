"""The helpers that SciPy's formulas call. Most compute on some elements only, and here on all, and then choose."""

from typing import Any

import numpy as np
from scipy import integrate
from scipy._lib import _util
from scipy.stats import _continuous_distns, _distn_infrastructure

from jitgrad.follow import hooks
from jitgrad.follow.calls import holds_traced
from jitgrad.libraries.following import array, callee, follow, replaces
from jitgrad.libraries.forms import Original
from jitgrad.libraries.stats.masks import broadcast

_APPLY_WHERE = getattr(getattr(_continuous_distns, "xpx", None), "apply_where", None)
_LAZY_WHERE = getattr(_util, "_lazywhere", None)  # its name before SciPy 1.16


def where(condition: Any, a: Any, b: Any) -> Any:
    return hooks.callee(np.where)(condition, a, b)


@replaces(_APPLY_WHERE)
def _apply_where(original: Original, cond: Any, args: Any, f1: Any, f2: Any = None, *, fill_value: Any = None) -> Any:
    args = list(map(array, args if isinstance(args, tuple) else [args]))
    cond = array(cond)
    # A side that a plain condition never takes is not traced.
    first = callee(f1)(*args) if holds_traced(cond) or cond.any() else 0.0
    second = fill_value if f2 is None else callee(f2)(*args) if holds_traced(cond) or not cond.all() else 0.0
    result = where(cond, first, second)
    shape = np.broadcast_shapes(result.shape, *(x.shape for x in args))
    return hooks.callee(np.array)(result if result.shape == shape else hooks.callee(np.broadcast_to)(result, shape))


@replaces(_LAZY_WHERE)
def _lazy_where(original: Original, cond: Any, arrays: Any, f: Any, fillvalue: Any = None, f2: Any = None) -> Any:
    return _apply_where(original, cond, tuple(arrays), f, f2, fill_value=fillvalue)


@replaces(_continuous_distns._lazyselect)
def _lazy_select(original: Original, condlist: Any, choicelist: Any, arrays: Any, default: Any = 0) -> Any:
    vectors, shape = tuple(np.atleast_1d(array(x)) for x in arrays), broadcast(*arrays)[0].shape
    for condition, function in zip(condlist, choicelist):
        default = _apply_where(original, condition, vectors, function, fill_value=default)
    return array(default).reshape(shape)


@replaces(_distn_infrastructure.argsreduce)
def _reduced(original: Original, cond: Any, *args: Any) -> list[Any]:
    return [np.atleast_1d(x) for x in broadcast(cond, *args)[1:]]


@replaces(integrate.quad)
def _quad(original: Original, func: Any, *args: Any, **kwargs: Any) -> Any:
    """An integrand of SciPy's is followed too."""
    return hooks.callee(original)(callee(func), *args, **kwargs)


follow([_APPLY_WHERE, _LAZY_WHERE, _continuous_distns._lazyselect])  # users' subclasses import them
