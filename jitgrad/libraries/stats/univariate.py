"""What every distribution of one variable does around its formulas: `loc`, `scale`, the support and invalid parameters.

SciPy picks out the elements inside the support, and gives only those to a formula. Here the formula gets all of them,
and `where` then keeps the others out of the result and its gradients.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy.stats import rv_continuous, rv_discrete
from scipy.stats._distn_infrastructure import rv_continuous_frozen, rv_discrete_frozen, rv_frozen, rv_generic

from jitgrad.autodiff.transforms import grad
from jitgrad.follow import hooks, reads
from jitgrad.follow.calls import follows, holds_traced, used
from jitgrad.follow.twins import is_followed_class
from jitgrad.libraries.following import array, attribute, callee, follow_methods, replaces
from jitgrad.libraries.forms import Original
from jitgrad.libraries.stats.masks import broadcast
from jitgrad.trace.array import Array, lift
from jitgrad.trace.stable import constant, surrogate

_FLOAT = np.dtype(np.float64)
# What each function gives below the support, and above it.
_OUTSIDE = {
    **{"pdf": (0.0, 0.0), "pmf": (0.0, 0.0), "logpdf": (-np.inf, -np.inf), "logpmf": (-np.inf, -np.inf)},
    **{"cdf": (0.0, 1.0), "logcdf": (-np.inf, 0.0), "sf": (1.0, 0.0), "logsf": (0.0, -np.inf)},
}
_METHODS = (*_OUTSIDE, "ppf", "isf", "stats", "entropy")
_PUBLIC = (*_METHODS, "mean", "var", "std", "median", "moment", "interval", "support", "nnlf", "freeze", "__call__")
_PRIVATE = (*(f"_{name}" for name in _METHODS), "_munp", "_argcheck", "_get_support")


def call(distribution: Any, name: str, *args: Any) -> Any:
    """Calls a method, for code that has no hooks."""
    result = callee(attribute(distribution, name))(*args)
    return tuple(map(array, result)) if type(result) is tuple else array(result)


def traced(x: Any) -> Any:
    """As a traced array of SciPy's precision. A program reads a plain one by reference, with no guard on its values."""
    return Array(lift(used(hooks.callee(np.asarray)(x)), _FLOAT))


def _is(x: Any, number: int) -> bool:
    return type(x) in (int, float) and x == number


def _uniform(mask: Any) -> Any:
    """A plain mask that is the same throughout is one constant, which no kernel has to read."""
    return np.bool_(mask.all()) if type(mask) is np.ndarray and mask.all() == mask.any() else mask


def _steady(value: Any, x: Any) -> Any:
    """No parameter moves a point or a bound that is infinite, so there the value has no gradient."""
    return np.where(_uniform(abs(x) == np.inf), constant(value), value) if holds_traced(value) else value


def _parameters(distribution: Any, args: Any, kwds: dict[str, Any]) -> tuple[list[Any], Any, Any, Any]:
    """The shapes, `loc`, `scale`, and where they are valid."""
    shapes, loc, scale = distribution._parse_args(*args, **kwds)
    shapes = [x.astype(_FLOAT) if x.dtype == np.float32 else x for x in map(array, shapes)]
    if type(distribution)._get_support is not rv_generic._get_support:
        shapes = [_steady(x, x) if x.dtype.kind == "f" else x for x in shapes]
    valid = call(distribution, "_argcheck", *shapes).astype(bool)
    scale = scale if _is(scale, 1) else traced(scale)
    return shapes, loc, scale, valid if _is(scale, 1) else valid & (scale > 0)


def _formula(distribution: Any, name: str, inside: Any, x: Any, shapes: Sequence[Any]) -> Any:
    """A private method on all elements. SciPy's own take any shapes and values, but a user's may count on vectors of
    valid elements, so there the first such element stands in for the others."""
    if not is_followed_class(type(distribution)):
        x = broadcast(x, *shapes)[0]
        return call(distribution, f"_{name}", np.atleast_1d(x), *shapes).reshape(x.shape)
    inside, *spread = broadcast(inside, x, *shapes)
    if not inside.size:
        return np.zeros(inside.shape)
    chosen, first = inside.ravel(), inside.argmax()
    vectors = [
        y.ravel() if given.size == 1 else np.where(chosen, y.ravel(), hooks.item(y.ravel(), first))
        for given, y in zip((x, *shapes), spread)
    ]
    return np.broadcast_to(call(distribution, f"_{name}", *vectors), inside.size).reshape(inside.shape)


def _finished(distribution: Any, known: Any, inside: Any, value: Any, otherwise: Any) -> Any:
    """Where the result is not `known` it is NaN, and so is its gradient."""
    known, inside = _uniform(known), _uniform(inside)
    if math.isnan(bad := attribute(distribution, "badvalue")):
        return (np.where(inside | ~known, value, otherwise) * np.where(known, 1.0, np.nan))[()]
    return np.where(known, np.where(inside, value, otherwise), bad)[()]


def _standardised(x: Any, loc: Any, scale: Any) -> Any:
    x = traced(x) if _is(loc, 0) else traced(x) - traced(loc)
    return x if _is(scale, 1) else x / scale


def _is_whole_line(distribution: Any) -> bool:
    """Whether it is one of SciPy's that take every point, and give NaN for NaN. These need fewer masks."""
    kind = type(distribution)
    is_generic = (kind._support_mask, kind._get_support) == (rv_generic._support_mask, rv_generic._get_support)
    ends = [attribute(distribution, name) for name in ("a", "b", "badvalue")]
    return is_generic and not is_followed_class(kind) and np.array_equal(ends, [-np.inf, np.inf, np.nan], True)


@replaces(rv_continuous.pdf, rv_continuous.logpdf)
def _density(original: Original, self: Any, x: Any, *args: Any, **kwds: Any) -> Any:
    name, (shapes, loc, scale, valid) = original.__name__, _parameters(self, args, kwds)
    x = _standardised(x, loc, scale)
    is_whole = _is_whole_line(self)
    inside = np.True_ if is_whole else call(self, "_support_mask", x, *shapes)
    value = traced(_formula(self, name, valid & inside, x, shapes))
    if not _is(scale, 1):
        value = value / scale if name == "pdf" else value - np.log(scale)
    return _finished(self, valid if is_whole else valid & (x == x), inside, _steady(value, x), _OUTSIDE[name][0])


@replaces(rv_continuous.cdf, rv_continuous.logcdf, rv_continuous.sf, rv_continuous.logsf)
def _probability(original: Original, self: Any, x: Any, *args: Any, **kwds: Any) -> Any:
    name, (shapes, loc, scale, valid) = original.__name__, _parameters(self, args, kwds)
    x, (below, above) = _standardised(x, loc, scale), _OUTSIDE[name]
    is_whole, (_, end) = _is_whole_line(self), call(self, "_get_support", *shapes)
    inside = abs(x) != np.inf if is_whole else call(self, "_open_support_mask", x, *shapes)
    value = _formula(self, name, valid & inside, x, shapes)
    return _finished(self, valid if is_whole else valid & (x == x), inside, value, np.where(x >= end, above, below))


@replaces(*(getattr(rv_discrete, name, None) for name in _OUTSIDE))
def _of_counts(original: Original, self: Any, k: Any, *args: Any, **kwds: Any) -> Any:
    """Plain counts stay plain, so their factorials are worked out once."""
    name, (shapes, loc, _, valid) = original.__name__, _parameters(self, args, kwds)
    k, (below, above), (start, end) = array(k) - array(loc), _OUTSIDE[name], call(self, "_get_support", *shapes)
    if name.endswith("pmf"):
        inside = (start <= k) & (k <= end)
        if name == "logpmf" or not hasattr(self, "xk"):  # a sample's points need not be whole
            inside = inside & call(self, "_nonzero", k, *shapes)
    else:
        inside = (start <= k) & (k < end) & (k > -np.inf)
    value = traced(_formula(self, name, valid & inside, k, shapes))
    if not name.startswith("log"):
        value = surrogate(value.clip(0, 1), value)
    otherwise = below if above == below else np.where(k >= end, above, below)
    return _finished(self, valid & _uniform(k == k), inside, _steady(value, k), otherwise)


@replaces(rv_continuous.ppf, rv_continuous.isf, rv_discrete.ppf, rv_discrete.isf)
def _quantile(original: Original, self: Any, q: Any, *args: Any, **kwds: Any) -> Any:
    name, (shapes, loc, scale, valid) = original.__name__, _parameters(self, args, kwds)
    q, (start, end) = array(q).astype(_FLOAT), call(self, "_get_support", *shapes)
    if holds_traced((q, *shapes)) or is_followed_class(type(self)):
        inside, start = (q > 0) & (q < 1), start - 1 if isinstance(self, rv_discrete) else start
        edge = np.where(q == (0 if name == "ppf" else 1), start, end)
        x = np.where(inside, _formula(self, name, valid & inside, q, shapes), edge)
    else:
        reads.walk(self)
        x = original(self, q, *shapes)
    x, loc = traced(x), traced(loc)
    known = valid & (loc == loc) & (q >= 0) & (q <= 1)
    return _finished(self, known, ~np.isinf(x), x * scale + loc, constant(x))


@replaces(*(vars(rv_continuous).get(name) for name in ("_logcdf", "_logsf")))
def _log_probability(original: Original, self: Any, x: Any, *shapes: Any) -> Any:
    """SciPy tells which tail is the smaller from the median, which may take a search."""
    names = ("_cdf", "_sf") if original.__name__ == "_logcdf" else ("_sf", "_cdf")
    own, other = (call(self, name, x, *shapes) for name in names)
    return np.where(own < 0.5, np.log(own), np.log1p(-other))


@replaces(rv_continuous._pdf)
def _slope_of_cdf(original: Original, self: Any, x: Any, *shapes: Any) -> Any:
    """SciPy takes finite differences."""
    return grad(lambda x: call(self, "_cdf", x, *shapes).sum())(traced(broadcast(x, *shapes)[0]))


@replaces(rv_frozen.__init__)
def _freeze(original: Original, self: Any, dist: Any, /, *args: Any, **kwds: Any) -> None:
    """SciPy makes the distribution anew, which takes longer than all the rest, and matters only to a user's class."""
    if is_followed_class(type(dist)):
        dist = hooks.callee(type(dist))(**callee(attribute(dist, "_updated_ctor_param"))())
    self.args, self.kwds, self.dist = args, hooks.made(kwds), dist
    self.a, self.b = callee(attribute(dist, "_get_support"))(*dist._parse_args(*args, **kwds)[0])


@follows(rv_continuous.__init__)
def _initialise(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    """It takes a seed, but draws nothing."""
    original(*args, **kwargs)


def subclasses(kind: type) -> Iterator[type]:
    """A class, and those of SciPy's that derive from it."""
    yield kind
    subclass: type
    for subclass in kind.__subclasses__():
        if subclass.__module__.startswith("scipy.stats."):
            yield from subclasses(subclass)


for _kind in subclasses(rv_generic):
    follow_methods(_kind, _PUBLIC + _PRIVATE)  # a user's class may call the private ones
for _kind in (rv_frozen, rv_continuous_frozen, rv_discrete_frozen):
    follow_methods(_kind, _PUBLIC)
