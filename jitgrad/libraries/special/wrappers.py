"""The functions of `scipy.special` that are Python around its ufuncs."""

import math
import operator
from typing import Any

import numpy as np
from scipy import special

from jitgrad.follow.calls import holds_traced
from jitgrad.libraries.forms import Original, data, expect, form_of, unsupported_option
from jitgrad.libraries.special import bessel
from jitgrad.libraries.special.analytic import lambertw
from jitgrad.libraries.special.factorials import binom, hurwitz, poch, riemann, whole_zeta
from jitgrad.libraries.special.gamma import digamma, gamma, gammaln
from jitgrad.libraries.special.table import in_double
from jitgrad.trace.array import Array, as_array, lift

_MOST_REFLECTED = 20  # a higher order goes to SciPy, as its polynomial would be long


def _double(x: Any) -> Array:
    return Array(lift(as_array(x), np.dtype(np.float64)))


@form_of(special.zeta)
def _zeta(x: Any, q: Any = None) -> Any:
    if q is None:
        return riemann(x)
    if isinstance(x, int | float | np.integer) and x in range(2, _MOST_REFLECTED):
        return in_double(lambda q: whole_zeta(int(x), q))(q)
    return hurwitz(x, q)


@form_of(special.polygamma)
def _polygamma(n: Any, x: Any) -> Any:
    x = _double(x)
    if not holds_traced(n) and np.ndim(n) == 0:
        return digamma(x) if n == 0 else (-1.0) ** (n + 1) * float(special.gamma(n + 1)) * _zeta(n + 1, x)
    n = _double(n)
    return np.where(n == 0, digamma(x), (-1.0) ** (n + 1) * gamma(n + 1) * hurwitz(n + 1, x))


@form_of(special.multigammaln)
def _multigammaln(a: Any, d: Any) -> Any:
    expect(np.ndim(d) == 0 and d == np.floor(d), "multigammaln takes a positive integer for d")
    a, d = as_array(a), int(d)
    expect(~(a <= 0.5 * (d - 1)), f"multigammaln needs a > (d - 1) / 2, which is {0.5 * (d - 1)}")
    return 0.25 * d * (d - 1) * math.log(math.pi) + gammaln(_double(a)[..., None] - 0.5 * np.arange(d)).sum(-1)


def _exactly(original: Original, *counts: Any, **options: Any) -> Any:
    """The result may be any of Python's ints, so the trace holds for these counts only."""
    if any(np.ndim(x) or as_array(x).dtype.kind == "f" for x in counts if holds_traced(x)):
        raise unsupported_option(original.__name__, exact=True)
    return original(*(operator.index(x) if holds_traced(x) else x for x in counts), exact=True, **options)


@form_of(special.comb)
def _comb(N: Any, k: Any, *, exact: bool = False, repetition: bool = False) -> Any:
    if exact:
        return _exactly(special.comb, N, k, repetition=repetition)
    n, k = as_array(N), as_array(k)
    if repetition:
        return np.where((k == 0) & (n >= 0), 1, binom(n + k - 1, k))
    return np.where((k <= n) & (n >= 0) & (k >= 0), binom(n, k), 0)


@form_of(special.perm)
def _perm(N: Any, k: Any, exact: bool = False) -> Any:
    if exact:
        return _exactly(special.perm, N, k)
    n, k = as_array(N), as_array(k)
    return np.where((k <= n) & (n >= 0) & (k >= 0), poch(n - k + 1, k), 0)


@form_of(special.factorial)
def _factorial(n: Any, exact: bool = False, extend: str = "zero") -> Any:
    if extend != "zero":
        raise unsupported_option("factorial", extend=extend)
    if exact:
        return _exactly(special.factorial, n)
    n = _double(n)
    return np.where(n < 0, 0, gamma(n + 1))


@form_of(special.lambertw)
def _lambertw(z: Any, k: Any = 0, tol: Any = 1e-8) -> Any:
    return lambertw(z, data(k, np.int64), tol)


@form_of(special.assoc_laguerre)
def _assoc_laguerre(x: Any, n: Any, k: Any = 0.0) -> Any:
    return special.eval_genlaguerre(as_array(n), as_array(k), as_array(x))


def _spherical(name: str) -> None:
    @form_of(getattr(special, f"spherical_{name}"))
    def form(n: Any, z: Any, derivative: bool = False) -> Any:
        return bessel.spherical(name, _double(n), z, bool(derivative))


def _differentiated(original: Original, function: Any, below: int, above: int) -> None:
    """Each derivative is half of the functions of the orders below and above, with these signs."""

    @form_of(original)
    def form(v: Any, z: Any, n: int = 1) -> Any:
        expect((n := operator.index(n)) >= 0, f"{original.__name__} takes an n that is not negative")
        v, z = as_array(v), as_array(z)
        weights = [math.comb(n, i) * below ** (n - i) * above**i / 2**n for i in range(n + 1)]
        return sum(weight * function(v + (2 * i - n), z) for i, weight in enumerate(weights))


for _name in ("jn", "yn", "in", "kn"):
    _spherical(_name)
_differentiated(special.jvp, special.jv, 1, -1)
_differentiated(special.yvp, special.yv, 1, -1)
_differentiated(special.h1vp, special.hankel1, 1, -1)
_differentiated(special.h2vp, special.hankel2, 1, -1)
_differentiated(special.ivp, special.iv, 1, 1)
_differentiated(special.kvp, special.kv, -1, -1)
