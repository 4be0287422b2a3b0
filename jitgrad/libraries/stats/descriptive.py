"""Summaries of a sample. SciPy's own code for these is mostly about other array libraries, so it is not followed."""

import math
from typing import Any

import numpy as np
from scipy import special, stats
from scipy.stats import _morestats, _stats_py

from jitgrad.errors import TraceError, error
from jitgrad.follow import hooks
from jitgrad.libraries.following import array, attribute, callee, follow, follow_methods, replaces
from jitgrad.libraries.forms import Original
from jitgrad.linalg import solve_triangular
from jitgrad.trace import stable
from jitgrad.trace.array import Array, lift
from jitgrad.trace.functions.numbers import raise_if


class _Sample:
    """Values along an axis, less those that `nan_policy` leaves out."""

    def __init__(self, a: Any, axis: Any, nan_policy: str) -> None:
        if nan_policy not in ("propagate", "omit", "raise"):
            raise error(ValueError, f"nan_policy must be 'propagate', 'omit' or 'raise', not {nan_policy!r}")
        self.values, self.axis = _floats(a), axis
        if nan_policy == "raise":
            raise_if(np.isnan(self.values).any(), ValueError, "the input contains NaN")
        self.kept = ~np.isnan(self.values) if nan_policy == "omit" else np.ones(self.values.shape, bool)
        self.count = self.kept.sum(axis, keepdims=True).astype(self.values.dtype)

    def mean(self, x: Any) -> Any:
        return (
            np.sum(x if type(self.kept) is np.ndarray else np.where(self.kept, x, 0), self.axis, keepdims=True)
            / self.count
        )

    def standardised_moment(self, order: int) -> Any:
        """NaN where the values differ by no more than rounding."""
        centre = self.mean(self.values)
        variance, moment = (self.mean((self.values - centre) ** n) for n in (2, order))
        is_flat = variance <= (np.finfo(centre.dtype).eps * centre) ** 2
        return moment / variance ** (order / 2) * np.where(is_flat, np.nan, 1).astype(centre.dtype)

    def reduced(self, x: Any, keepdims: bool) -> Any:
        return x if keepdims else np.squeeze(x, self.axis)[()]


def _floats(a: Any) -> Any:
    x = Array(lift(hooks.used(hooks.callee(np.asarray)(a))))
    if x.dtype.kind == "c":
        raise error(TraceError, "this function of scipy.stats is not supported on traced complex numbers")
    return x if x.dtype.kind == "f" else x.astype(np.float64)


@replaces(stats.zscore)
def _zscore(original: Original, a: Any, axis: Any = 0, ddof: int = 0, nan_policy: str = "propagate") -> Any:
    sample = _Sample(a, axis, nan_policy)
    deviations = sample.values - (centre := sample.mean(sample.values))
    spread = np.sqrt(sample.mean(deviations**2) * sample.count / (sample.count - ddof))
    return (
        deviations
        / spread
        * np.where(spread <= abs(np.finfo(centre.dtype).eps * centre), np.nan, 1).astype(centre.dtype)
    )


@replaces(stats.skew)
def _skew(
    original: Original,
    a: Any,
    axis: Any = 0,
    bias: bool = True,
    nan_policy: str = "propagate",
    *,
    keepdims: bool = False,
) -> Any:
    sample = _Sample(a, axis, nan_policy)
    skew, n = sample.standardised_moment(3), sample.count
    return sample.reduced(skew if bias else np.where(n > 2, np.sqrt(n * (n - 1)) / (n - 2) * skew, skew), keepdims)


@replaces(stats.kurtosis)
def _kurtosis(
    original: Original,
    a: Any,
    axis: Any = 0,
    fisher: bool = True,
    bias: bool = True,
    nan_policy: str = "propagate",
    *,
    keepdims: bool = False,
) -> Any:
    sample = _Sample(a, axis, nan_policy)
    excess, n = sample.standardised_moment(4) - 3, sample.count
    if not bias:
        excess = np.where(n > 3, (n - 1) / ((n - 2) * (n - 3)) * ((n + 1) * excess + 6), excess)
    return sample.reduced(excess if fisher else excess + 3, keepdims)


@replaces(stats.gmean)
def _geometric_mean(
    original: Original,
    a: Any,
    axis: Any = 0,
    dtype: Any = None,
    weights: Any = None,
    *,
    nan_policy: str = "propagate",
    keepdims: bool = False,
) -> Any:
    values = _floats(a).astype(dtype or _floats(a).dtype)
    values, weights = np.broadcast_arrays(values, np.ones((), values.dtype) if weights is None else _floats(weights))
    sample = _Sample(np.where(np.isnan(weights), weights, values), axis, nan_policy)
    return sample.reduced(np.exp(sample.mean(weights * np.log(values)) / sample.mean(weights)), keepdims)


@replaces(stats.entropy)
def _entropy(
    original: Original,
    pk: Any,
    qk: Any = None,
    base: float | None = None,
    axis: Any = 0,
    *,
    nan_policy: str = "propagate",
    keepdims: bool = False,
) -> Any:
    p, q = np.broadcast_arrays(_floats(pk), _floats(pk if qk is None else qk))
    sample = _Sample(np.where(np.isnan(q), q, p), axis, nan_policy)
    p, q = (x / (sample.mean(x) * sample.count) for x in (p, q))
    total = sample.mean(special.entr(p) if qk is None else special.rel_entr(p, q)) * sample.count
    if base is not None:
        raise_if(_floats(base) <= 0, ValueError, "`base` must be positive")
        total = total / hooks.callee(math.log)(base)
    return sample.reduced(total, keepdims)


@replaces(_morestats._yeojohnson_transform)
def _yeo_johnson(original: Original, x: Any, lmbda: Any, xp: Any = None) -> Any:
    """SciPy has branches for a `lmbda` of 0 and of 2, which would give it no gradient there."""
    x = _floats(x)
    return np.where(x >= 0, special.boxcox1p(x, lmbda), -special.boxcox1p(-x, 2 - lmbda)).astype(x.dtype)


@replaces(_stats_py._cdf_distance)
def _cdf_distance(original: Original, p: int, u: Any, v: Any, u_weights: Any = None, v_weights: Any = None) -> Any:
    """SciPy counts tied values together, which would give one of them the gradient of all."""
    samples = [callee(_stats_py._validate_distribution)(*x) for x in ((u, u_weights), (v, v_weights))]
    values = Array(lift(np.concatenate([array(x) for x, _ in samples])))
    order, cdfs = np.argsort(values), []
    for (x, weights), is_first in zip(samples, (True, False)):
        masses = np.ones(len(x)) if weights is None else array(weights)
        others = len(values) - len(x)
        sums = np.cumsum(Array(lift(np.pad(masses, (0, others) if is_first else (others, 0))))[order])
        cdfs.append(sums[:-1] / sums[-1])
    return np.sum(abs(cdfs[0] - cdfs[1]) ** p * np.diff(values[order])) ** (1 / p)


@replaces(stats.gaussian_kde.logpdf, stats.gaussian_kde.evaluate)
def _kernel_density(original: Original, self: Any, points: Any = None, x: Any = None) -> Any:
    """SciPy sums the kernels in compiled code."""
    data, factor, weights = (_floats(attribute(self, name)) for name in ("dataset", "cho_cov", "weights"))
    points = np.atleast_2d(_floats(x if points is None else points))
    points = points.T if points.shape == (1, len(data)) else points
    if len(points) != len(data):
        raise error(ValueError, f"the points have dimension {len(points)}, and the data set has {len(data)}")
    points, data = (solve_triangular(factor, y.astype(np.float64), lower=True) for y in (points, data))
    exponents = np.log(weights) - 0.5 * np.square(points[:, :, None] - data[:, None, :]).sum(0)
    logarithm = stable.logsumexp(exponents, axis=1)[:, 0] - np.log(math.sqrt(2 * math.pi) * np.diagonal(factor)).sum()
    return logarithm if original.__name__ == "logpdf" else np.exp(logarithm)


follow([stats.zscore, stats.skew, stats.kurtosis, stats.gmean, stats.entropy, stats.gaussian_kde])
follow_methods(stats.gaussian_kde, ("__call__", "evaluate", "pdf", "logpdf"))
