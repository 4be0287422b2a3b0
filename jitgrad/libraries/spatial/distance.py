"""`scipy.spatial.distance`. A metric takes vectors on the last axis. Roots have gradient 0 at zero, as norms do."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import spatial
from scipy.spatial import distance

from jitgrad.autodiff.batching import vmap
from jitgrad.errors import error
from jitgrad.follow.calls import callee
from jitgrad.libraries.forms import data, expect, form_of, inexact, unsupported_option
from jitgrad.trace import stable
from jitgrad.trace.array import as_array
from jitgrad.trace.formulas import lengths


def _total(terms: Any, w: Any) -> Any:
    if w is None:
        return terms.sum(-1)
    expect(data(w) >= 0, "the weights of a distance cannot be negative")
    return (terms * data(w)).sum(-1)


def _sqeuclidean(u: Any, v: Any, w: Any = None) -> Any:
    difference = u - v
    return _total(difference * difference, w)


def _euclidean(u: Any, v: Any, w: Any = None) -> Any:
    difference = u - v
    return np.sqrt(_total((difference * difference.conj()).real, w))


def _cityblock(u: Any, v: Any, w: Any = None) -> Any:
    return _total(abs(u - v), w)


def _chebyshev(u: Any, v: Any, w: Any = None) -> Any:
    return (abs(u - v) if w is None else np.where(data(w) > 0, abs(u - v), 0)).max(-1)


def _minkowski(u: Any, v: Any, p: Any = 2, w: Any = None) -> Any:
    expect(p > 0, "the order of a Minkowski distance must be positive")
    if simpler := {1: _cityblock, 2: _euclidean, np.inf: _chebyshev}.get(float(p)):
        return simpler(u, v, w)
    return np.linalg.vector_norm((u - v) * (1 if w is None else data(w) ** (1 / p)), axis=-1, ord=p)


def _cosine(u: Any, v: Any, w: Any = None) -> Any:
    if "c" in (u.dtype.kind, v.dtype.kind):
        raise error(TypeError, "the cosine and correlation distances take real vectors")
    return np.clip(1 - _total(u * v, w) / np.sqrt(_total(u * u, w)) / np.sqrt(_total(v * v, w)), 0, 2)


def _correlation(u: Any, v: Any, w: Any = None, centered: bool = True) -> Any:
    if centered:
        u, v = (x - (_total(x, w) / _total(np.ones_like(x), w))[..., None] for x in (u, v))
    return _cosine(u, v, w)


def _seuclidean(u: Any, v: Any, V: Any) -> Any:
    return _euclidean(u, v, 1 / data(V))


def _mahalanobis(u: Any, v: Any, VI: Any) -> Any:
    difference = u - v
    square = ((difference @ np.atleast_2d(data(VI))) * difference).sum(-1)
    return stable.root(square, lengths.square_probe(difference).sum(-1))


def _canberra(u: Any, v: Any, w: Any = None) -> Any:
    scale = abs(u) + abs(v)
    return _total(np.where(scale == 0, 0, abs(u - v) / scale), w)


def _braycurtis(u: Any, v: Any, w: Any = None) -> Any:
    return _total(abs(u - v), w) / _total(abs(u + v), w)


def _hamming(u: Any, v: Any, w: Any = None) -> Any:
    return _total(np.where(u != v, 1.0, 0.0), w) / _total(np.ones(u.shape[-1]), w)


_METRICS: dict[str, Callable[..., Any]] = {
    metric.__name__[1:]: metric
    for metric in (
        *(_sqeuclidean, _euclidean, _cityblock, _chebyshev, _minkowski, _cosine, _correlation, _seuclidean),
        *(_mahalanobis, _canberra, _braycurtis, _hamming),
    )
}


def _of_vectors(metric: Callable[..., Any]) -> Callable[..., Any]:
    def form(u: Any, v: Any, *args: Any, **options: Any) -> Any:
        u, v = as_array(inexact(u)), as_array(inexact(v))
        if u.ndim != 1 or v.ndim != 1:
            raise error(ValueError, f"a distance is between vectors, not shapes {u.shape} and {v.shape}")
        return metric(u, v, *args, **options)

    return form


for _name, _metric in _METRICS.items():
    form_of(getattr(distance, _name))(_of_vectors(_metric))


def _points(*sets: Any) -> list[Any]:
    arrays = [as_array(x.astype(np.result_type(x, np.float64))) for x in map(data, sets)]
    if any(x.ndim != 2 or x.shape[1:] != arrays[0].shape[1:] for x in arrays):
        raise error(ValueError, f"points are the rows of matrices of one width, not of {[x.shape for x in arrays]}")
    return arrays


def _between(u: Any, v: Any, points: list[Any], metric: Any, options: dict[str, Any]) -> Any:
    """The scales that some metrics need come by default from all the points."""
    if options.pop("out", None) is not None:
        raise unsupported_option("a distance", out=...)
    name = (
        metric.lower() if isinstance(metric, str) else next((x for x in _METRICS if metric is getattr(distance, x)), "")
    )
    if name == "seuclidean" and options.get("V") is None:
        options["V"] = np.var(np.concatenate(points), axis=0, ddof=1)
    if name == "mahalanobis" and options.get("VI") is None:
        expect(sum(map(len, points)) > u.shape[-1], "there are too few points for their covariance to have an inverse")
        options["VI"] = np.linalg.inv(np.atleast_2d(np.cov(np.concatenate(points).T)))
    if name in _METRICS:
        return _METRICS[name](u, v, **options)
    if not callable(metric):
        raise unsupported_option("a distance", metric=metric)
    u, v = np.broadcast_arrays(u, v)
    pairs = (x.reshape(math.prod(x.shape[:-1]), x.shape[-1]) for x in (u, v))
    return vmap(lambda a, b: callee(metric)(a, b, **options))(*pairs).reshape(u.shape[:-1]).astype(np.float64)


@form_of(distance.cdist)
def cdist(XA: Any, XB: Any, metric: Any = "euclidean", **options: Any) -> Any:
    a, b = points = _points(XA, XB)
    return _between(a[:, None], b[None], points, metric, options)


@form_of(distance.pdist)
def pdist(X: Any, metric: Any = "euclidean", **options: Any) -> Any:
    (x,) = _points(X)
    first, second = (x.take(rows, 0, mode="clip") for rows in np.triu_indices(len(x), 1))
    return _between(first, second, [x], metric, options)


@form_of(distance.squareform)
def squareform(X: Any, force: str = "no", checks: bool = True) -> Any:
    x = as_array(X)
    if x.ndim not in {"tomatrix": [1], "tovector": [2]}.get(force.lower(), [1, 2]) or len(set(x.shape)) > 1:
        raise error(ValueError, f"squareform with force={force!r} cannot take shape {x.shape}")
    if x.ndim == 2:
        if checks:
            expect(x == x.T, "a distance matrix must be symmetric")
            expect(x.diagonal() == 0, "a distance matrix must have zeros on its diagonal")
        return x[np.triu_indices(len(x), 1)]
    side = math.isqrt(2 * len(x)) + 1
    expect(side * (side - 1) == 2 * len(x), f"no number of points has {len(x)} distances")
    return np.pad(x, (1, 0))[distance.squareform(np.arange(1, len(x) + 1))]


@form_of(spatial.distance_matrix)
def distance_matrix(x: Any, y: Any, p: Any = 2, threshold: int = 0) -> Any:
    return cdist(x, y, "minkowski", p=p)
