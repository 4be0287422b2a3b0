"""Statistics that are built on the reductions: weighted means, covariances, quantiles, and those that skip NaN."""

import math
from functools import partial
from typing import Any

import numpy as np

from jitgrad.errors import TraceError, error
from jitgrad.graph.symbolic import derived
from jitgrad.trace.array import Array, as_array, check
from jitgrad.trace.functions.complex import by_parts
from jitgrad.trace.functions.indexing import take_along_axis
from jitgrad.trace.functions.reductions import floating, mean, std, var
from jitgrad.trace.functions.shapes import array, axes_of, broadcast_to, concatenate, expand_dims, moveaxis
from jitgrad.trace.functions.ufuncs import common_dtype, where
from jitgrad.trace.operand import FUNCTIONS, implements, is_weak
from jitgrad.trace.stable import constant, surrogate


@implements(np.ptp)
def ptp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Array:
    return a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims)


@implements(np.count_nonzero)
def count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Array:
    return (a != 0).sum(axis, keepdims=keepdims)


@implements(np.average)
def average(a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False) -> Any:
    x, axes = as_array(a), axes_of(axis, np.ndim(a))
    if weights is None:
        result = mean(x, axis, keepdims=keepdims)
        total = array(math.prod(x.shape[i] for i in axes), result.dtype)
    else:
        w = as_array(weights)
        w = array(w, np.result_type(x.dtype, w.dtype, *([] if x.dtype.kind in "fc" else [np.float64])))
        if w.shape != x.shape:
            if axis is None or w.shape != tuple(x.shape[i] for i in axes):
                raise error(ValueError, f"weights of shape {w.shape} do not fit axis {axis} of shape {x.shape}")
            w = moveaxis(w.reshape(w.shape + (1,) * (x.ndim - w.ndim)), range(w.ndim), axes)
        total = w.sum(axes, keepdims=keepdims)
        check((total == 0).any(), array(0), ZeroDivisionError, "the weights of an average sum to {}")
        result = (x * w).sum(axes, keepdims=keepdims) / total
    return (result, array(broadcast_to(total, result.shape))) if returned else result


@implements(np.cov)
def cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: Any = None,
    *,
    aweights: Any = None,
    dtype: Any = None,
) -> Any:
    given = [as_array(x) for x in (m, y) if x is not None]
    if any(x.ndim > 2 for x in given):
        raise error(ValueError, "cov takes vectors and matrices only")
    dtype = dtype or common_dtype(*given, np.float64(0))
    rows = concatenate([array(x if rowvar else x.T, dtype, ndmin=2) for x in given])
    ddof = (not bias) if ddof is None else ddof
    if aweights is not None:
        weights = array(aweights, np.float64)
        check((weights < 0).any(), array(0), ValueError, "aweights cannot be negative")
        centred, total = rows - average(rows, 1, weights, keepdims=True), weights.sum()
        freedom = np.maximum(total - ddof * (weights * weights).sum() / total, 0)
        return (centred * weights @ centred.conj().T / freedom).squeeze()
    centred = rows - mean(rows, 1, keepdims=True)
    return (centred @ centred.conj().T / derived(float, max(rows.shape[1] - ddof, 0))).squeeze()


@implements(np.corrcoef)
def corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Any:
    covariance = cov(x, y, rowvar, dtype=dtype)
    if not covariance.ndim:
        return covariance / covariance
    scale = np.sqrt(covariance.diagonal().real)
    correlation = covariance / scale[:, None] / scale
    return surrogate(by_parts(lambda x: x.clip(-1, 1), correlation), correlation)  # the clip only undoes rounding


# Where each method puts a quantile, from its place between two values.
_QUANTILES: dict[str, Any] = {
    **{"linear": lambda place: place, "midpoint": lambda place: (np.floor(place) + np.ceil(place)) / 2},
    **{"lower": np.floor, "higher": np.ceil, "nearest": np.rint},
}


def _quantile(
    skips_nan: bool, a: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False
) -> Array:
    if method not in _QUANTILES:
        raise error(TraceError, f"quantile with method={method!r} is not supported: index np.sort(x)")
    interpolates = method in ("linear", "midpoint")
    x, fraction = floating(a) if interpolates else as_array(a), array(q, np.float64)
    axes = axes_of(axis, x.ndim)
    x = moveaxis(x, axes, range(-len(axes), 0))
    kept, length = x.shape[: x.ndim - len(axes)], math.prod(x.shape[x.ndim - len(axes) :])
    if not length:
        raise error(ValueError, f"an empty axis of shape {np.shape(a)} has no quantile")
    check(~((fraction >= 0) & (fraction <= 1)).all(), array(1), ValueError, "quantiles must lie between 0 and {}")
    ordered = moveaxis(FUNCTIONS[np.sort](x.reshape((*kept, length))), -1, 0)  # NaN sorts last
    last = np.maximum((ordered == ordered).sum(0) - 1, 0) if skips_nan else length - 1

    def at(place: Any) -> Array:
        index = array(np.minimum(place, last), np.int64)
        if skips_nan:
            return take_along_axis(ordered, index.reshape((fraction.size, *kept)), 0).reshape(index.shape)
        return ordered.take(index.reshape(fraction.shape), 0, mode="clip")

    place = _QUANTILES[method](fraction.reshape(fraction.shape + (1,) * len(kept)) * last)
    if interpolates:
        below = np.minimum(np.floor(place), np.maximum(last - 1, 0))
        low, high, weight = at(below), at(below + 1), array(place - below, common_dtype(x, q))
        gap = high - low  # measured from the nearer end, equal values give just that value
        result = where(weight < 0.5, low + gap * weight, high - gap * (1 - weight))
        extreme = where(weight == 1, 0, low * (1 - weight)) + where(weight == 0, 0, high * weight)
        result = where(np.isfinite(gap), result, extreme)
    else:
        result = at(place)
    result = result if skips_nan else where(ordered[-1] != ordered[-1], constant(ordered[-1]), result)
    return expand_dims(result, [fraction.ndim + i for i in axes]) if keepdims else result


def _percentile(
    skips_nan: bool, a: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False
) -> Array:
    fraction = q / 100 if isinstance(q, int | float) or is_weak(q) else as_array(q) / 100
    return _quantile(skips_nan, a, fraction, axis, method=method, keepdims=keepdims)


def _median(skips_nan: bool, a: Any, axis: Any = None, *, keepdims: bool = False) -> Array:
    return _quantile(skips_nan, a, 0.5, axis, keepdims=keepdims)


for _name, _form in (("quantile", _quantile), ("percentile", _percentile), ("median", _median)):
    FUNCTIONS[getattr(np, _name)], FUNCTIONS[getattr(np, f"nan{_name}")] = partial(_form, False), partial(_form, True)


def _skipping_nan(function: Any, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    return function(a, axis, dtype, keepdims=keepdims, where=a == a)


def _spread_skipping_nan(
    function: Any, a: Any, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
) -> Array:
    spread = function(a, axis, dtype, ddof=ddof, keepdims=keepdims, where=a == a)
    if a.dtype.kind not in "fc":
        return spread
    return where((a == a).sum(axis, keepdims=keepdims) > ddof, spread, np.nan)


def _extreme_skipping_nan(function: Any, worst: float, a: Any, axis: Any = None, *, keepdims: bool = False) -> Array:
    if a.dtype.kind not in "fc":
        return function(a, axis, keepdims=keepdims)
    result = function(where(a == a, a, worst), axis, keepdims=keepdims)
    return where((a == a).any(axis, keepdims=keepdims), result, np.nan)


FUNCTIONS[np.nansum], FUNCTIONS[np.nanprod] = partial(_skipping_nan, np.sum), partial(_skipping_nan, np.prod)
FUNCTIONS[np.nanmean] = partial(_skipping_nan, mean)
FUNCTIONS[np.nanvar], FUNCTIONS[np.nanstd] = partial(_spread_skipping_nan, var), partial(_spread_skipping_nan, std)
FUNCTIONS[np.nanmax] = partial(_extreme_skipping_nan, np.max, -np.inf)
FUNCTIONS[np.nanmin] = partial(_extreme_skipping_nan, np.min, np.inf)
