"""The quantiles and probabilities that have no formula to follow, because SciPy searches or integrates for them.

SciPy computes these on the host. Their derivatives come from the density.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
from scipy import integrate, special, stats
from scipy.stats import rv_continuous, rv_discrete

from jitgrad.autodiff.bundles import with_rule
from jitgrad.autodiff.host_calls import host_call
from jitgrad.autodiff.transforms import grad
from jitgrad.errors import Line, TraceError, error, user_line
from jitgrad.follow import hooks, reads
from jitgrad.follow.calls import applied, holds_traced
from jitgrad.follow.twins import is_followed_class
from jitgrad.graph import masks
from jitgrad.graph.primitive import Risk
from jitgrad.libraries.following import replaces
from jitgrad.libraries.forms import Original
from jitgrad.libraries.stats.masks import broadcast
from jitgrad.libraries.stats.selections import where
from jitgrad.libraries.stats.univariate import call, subclasses, traced
from jitgrad.trace.array import Array

_QUANTILES, _DENSITIES = ("_ppf", "_isf"), ("_pdf", "_logpdf", "_pmf")
_SEARCHED = (
    *("beta", "cauchy", "cosine", "genexpon", "invgauss", "ksone", "kstwo", "kstwobign", "landau", "ncf", "nct"),
    *("ncx2", "norminvgauss", "rice", "skewnorm"),
)
_COMPILED = (  # those whose densities have no formula either, and so no derivative
    *("genhyperbolic", "geninvgauss", "irwinhall", "ksone", "kstwo", "kstwobign", "landau", "levy_stable", "ncf"),
    *("nct", "studentized_range"),
)
_INTEGRATED = (*_COMPILED, "norminvgauss", "skewnorm", "vonmises")


def _on_plain(method: Any, distribution: Any, *arrays: np.ndarray) -> list[np.ndarray]:
    """NaN for the elements that SciPy would keep from the method."""
    x, *shapes = (y.ravel() for y in arrays)
    with np.errstate(all="ignore"):
        inside = (x > 0) & (x < 1) if method.__name__ in _QUANTILES else distribution._support_mask(x, *shapes)
        valid = np.logical_and(distribution._argcheck(*shapes), inside & np.isfinite(x))
    result = np.full(x.shape, np.nan)
    if valid.any():
        result[valid] = method(distribution, x[valid], *(y[valid] for y in shapes))
    return [result.reshape(arrays[0].shape)]


def _rule(slopes: Callable[..., Any], dys: Any, ys: Any, *arguments: Any, wanted: Sequence[Risk]) -> list[Any]:
    positions, (dy, mask) = [i for i, risk in enumerate(wanted) if risk], masks.selection(dys[0].node)
    parts = [Array(dy) * slope for slope in slopes(ys[0], arguments, positions)]
    found = {i: np.where(Array(mask), x, 0) if mask else x for i, x in zip(positions, parts)}
    return list(map(found.get, range(len(arguments))))


def _refuse(name: str, line: Line, *arrays: Any, wanted: Sequence[Risk]) -> NoReturn:
    argument = "a shape parameter" if any(wanted[1:]) else "its point, `loc` or `scale`"
    raise error(TraceError, f"the derivative of {name} is not available in {argument}: hold that constant", line)


def _on_host(original: Original, self: Any, *arguments: Any) -> Any:
    arrays, function = broadcast(*arguments), functools.partial(_on_plain, original, self)
    if not holds_traced(arrays) and not is_followed_class(type(self)):
        reads.walk(self)
        return function(*arrays)[0]
    nodes = [traced(x).node for x in arrays]
    name = f"scipy.stats.{self.name}.{original.__name__[1:]}"
    result = Array(host_call(name, function, nodes, [(nodes[0].shape, nodes[0].dtype)])[1][0])
    if original.__name__ in _DENSITIES or isinstance(self, type(stats.poisson_binom)):
        return with_rule(functools.partial(_refuse, name, user_line()), [result], nodes)[0]
    if isinstance(self, rv_discrete):  # the result or its parameters are whole numbers
        return result
    slopes = functools.partial(_of_quantile if original.__name__ in _QUANTILES else _of_probability, self, original)
    return with_rule(functools.partial(_rule, slopes), [result], nodes)[0]


def _by_shapes(function: Callable[..., Any], arguments: Sequence[Any], positions: Sequence[int]) -> list[Any]:
    """The slopes of an elementwise function in the shapes at some positions. Position zero is that of its point."""
    shapes = tuple(i for i in positions if i)
    return list(grad(lambda *given: function(*given).sum(), shapes)(*arguments)) if shapes else []


def _vector_call(distribution: Any, name: str, *arguments: Any) -> Any:
    return call(distribution, name, *(x.ravel() for x in arguments)).reshape(arguments[0].shape)


def _of_quantile(distribution: Any, method: Any, x: Any, arguments: Any, positions: Sequence[int]) -> list[Any]:
    """By the implicit function theorem, from `cdf(x) = q` or `sf(x) = q`."""
    given, (tail, sign) = (x, *arguments[1:]), ("_cdf", 1) if method.__name__ == "_ppf" else ("_sf", -1)
    by_q = sign / _vector_call(distribution, "_pdf", *given)
    slopes = _by_shapes(functools.partial(_vector_call, distribution, tail), given, positions)
    return [by_q] * (0 in positions) + [-by_q * slope for slope in slopes]


def _integrals(distribution: Any, is_lower: bool, is_wanted: Any, x: Any, *shapes: Any) -> Any:
    """Those of the density up to each point, or on from it, as far as they depend on the shapes."""

    def integral(a: Any, b: Any, *own: Any) -> Any:
        return hooks.callee(integrate.quad)(lambda t: _vector_call(distribution, "_pdf", *broadcast(t, *own)), a, b)[0]

    start, end = call(distribution, "_get_support", *shapes)
    start = 0 if type(distribution) is type(stats.vonmises) else start  # which is periodic, and symmetric
    limits = [np.where(is_wanted, y, 0) for y in ((start, x) if is_lower else (x, end))]
    return hooks.callee(np.vectorize(integral, otypes="d"))(*limits, *shapes)


def _of_probability(distribution: Any, method: Any, p: Any, arguments: Any, positions: Sequence[int]) -> list[Any]:
    sign, (x, *shapes) = 1 if method.__name__ == "_cdf" else -1, arguments
    by_x = [sign * _vector_call(distribution, "_pdf", *arguments)] if 0 in positions else []
    if type(distribution) is type(stats.skewnorm):  # whose integral has a closed form
        spread = 1 + shapes[0] * shapes[0]
        return by_x + [-sign * np.exp(-0.5 * x * x * spread) / (np.pi * spread)] * (1 in positions)
    return by_x + _by_shapes(functools.partial(_integrals, distribution, sign > 0, p == p), arguments, positions)


def _own(names: Sequence[str], *methods: str) -> list[Any]:
    return [vars(type(getattr(stats, name))).get(x) for name in names for x in methods]


replaces(
    *(rv_continuous._ppf, *_own(_SEARCHED, *_QUANTILES)),
    *(rv_continuous._cdf, *_own(_INTEGRATED, "_cdf", "_sf")),
    *(vars(kind).get(name) for kind in subclasses(rv_discrete) for name in _QUANTILES),
    *(type(stats.nchypergeom_fisher)._pmf, *_own(_COMPILED, *_DENSITIES), *_own(["poisson_binom"], "_pmf", "_cdf")),
    *_own(["hypergeom"], "_logcdf", "_logsf"),
)(_on_host)


@replaces(rv_discrete._cdf)
def _summed(original: Original, self: Any, k: Any, *shapes: Any) -> Any:
    """A trace holds for all calls with the same largest count."""
    start, end = call(self, "_get_support", *shapes)
    k, *spread = broadcast(k, *shapes)
    first = int(np.min(start))
    counts = np.arange(first, int(np.max(np.where(k < end, k, first), initial=first)) + 1)
    grid = broadcast(counts, *(x[..., None] for x in spread))
    terms = _vector_call(self, "_pmf", *grid)
    return np.sum(where((start[..., None] <= counts) & (counts <= k[..., None]), terms, 0), -1)


@replaces(rv_continuous._entropy)
def _entropy(original: Original, self: Any, *shapes: Any) -> Any:
    """Where the density has underflowed, the slope of `entr` is infinite and adds nothing."""

    def integrand(x: Any) -> Any:
        density = _vector_call(self, "_pdf", *broadcast(x, *shapes))
        return np.where(density == 0, 0, special.entr(density))

    if not holds_traced(shapes) and not is_followed_class(type(self)):
        return applied(original, (self, *shapes), {})
    return hooks.callee(integrate.quad)(integrand, *call(self, "_get_support", *shapes))[0]
