"""Elementary functions, and those of statistics and information theory that are made of them."""

import math
from typing import Any

import numpy as np

from jitgrad.graph.elementwise import absorbing_multiply
from jitgrad.graph.special import NUMPY, polynomial
from jitgrad.libraries.special.inverses import inverted
from jitgrad.libraries.special.table import Form, external, formula, with_slopes
from jitgrad.trace import stable
from jitgrad.trace.functions.special import times_logarithm

_DEGREE = math.pi / 180

for _name in ("cbrt", "exp2", "expm1", "log1p"):
    formula(_name, getattr(np, _name), single=True)
formula("round", np.rint, single=True)
formula("cosm1", lambda x: -2 * np.sin(0.5 * x) ** 2, single=True)
formula("radian", lambda degrees, minutes, seconds: ((degrees * 60 + minutes) * 60 + seconds) * (_DEGREE / 3600))
external("exp10", lambda y, x: y * math.log(10))
external("powm1", lambda z, x, y: y * x ** np.where((x == 0) & (y == 0), 0, y - 1), lambda z, x, y: _xlogy(x**y, x))
_sindg = external("sindg", lambda y, x: _DEGREE * _cosdg(x))
_cosdg: Form = external("cosdg", lambda y, x: -_DEGREE * _sindg(x))
external("tandg", lambda y, x: _DEGREE * (1 + y * y))
external("cotdg", lambda y, x: -_DEGREE * (1 + y * y))


def _logit(p: Any) -> Any:
    # Near a half the two logarithms would cancel. From a quarter up, 2 * p - 1 is exact.
    return np.where(p < 0.25, np.log(p) - np.log1p(-p), 2 * np.arctanh(2 * p - 1))


formula("expit", stable.logistic, single=True)
formula("log_expit", stable.log_sigmoid, single=True)


def _xlogy(x: Any, y: Any) -> Any:
    """The logarithm of an exponential, such as the rate in a Poisson regression, takes its stable form."""
    source = y.node
    while source.primitive.view:
        source = source.inputs[0]
    if source.op == "exp":
        product = absorbing_multiply(x, np.log(y))
        return stable.surrogate(np.where(y == y, product, y), product)
    return times_logarithm(*np.broadcast_arrays(x, y), plus_one=False)


formula("logit", _logit, single=True)
formula("xlogy", _xlogy, single=True)
formula("xlog1py", lambda x, y: times_logarithm(*np.broadcast_arrays(x, y), plus_one=True), single=True)


def _exprel_slope(x: Any) -> Any:
    """For an `x` that is at most one in size, where the closed form cancels."""
    return polynomial(NUMPY.fma, x, [(n + 1) / math.factorial(n + 2) for n in range(19)])


exprel = with_slopes(
    "exprel",
    lambda x: np.where(x == 0, 1, np.where(x == np.inf, x, np.expm1(x) / x)),
    lambda y, x: np.where(abs(x) < 1, _exprel_slope(x), np.where(x > 0, y + (1 - y) / x, (np.exp(x) - y) / x)),
    single=True,
)


def _boxcox_by_power(logarithm: Any, power: Any) -> Any:
    z = power * logarithm
    closed = (np.where(z == -np.inf, 0, z * np.exp(z)) - np.expm1(z)) / (power * power)
    return np.where(abs(z) < 1, logarithm * logarithm * _exprel_slope(z), closed)


_BOXCOX = [lambda y, x, power: x ** (power - 1), lambda y, x, power: _boxcox_by_power(np.log(x), power)]
_BOXCOX1P = [lambda y, x, power: (1 + x) ** (power - 1), lambda y, x, power: _boxcox_by_power(np.log1p(x), power)]
external("boxcox", *_BOXCOX)
external("boxcox1p", *_BOXCOX1P)
external("inv_boxcox", *inverted(_BOXCOX, "p1"))
external("inv_boxcox1p", *inverted(_BOXCOX1P, "p1"))


def _log_ratio(x: Any, y: Any) -> Any:
    ratio, limits = x / y, np.finfo(x.dtype)
    far = np.where((ratio > limits.tiny) & (ratio < limits.max), np.log(ratio), np.log(x) - np.log(y))
    return np.where((ratio > 0.5) & (ratio < 2), np.log1p((x - y) / y), far)


def _divergence(x: Any, y: Any, inside: Any, at_zero: Any) -> Any:
    value = np.where((x > 0) & (y > 0), inside, np.where((x == 0) & (y >= 0), at_zero, np.inf))
    return np.where(np.isnan(x) | np.isnan(y), np.nan, value)


def _share(x: Any, y: Any) -> Any:
    return np.where((x == 0) & (y == 0), 0, x / y)


with_slopes("entr", lambda x: np.where(x < 0, -np.inf, -_xlogy(x, x)), lambda y, x: -1 - np.log(x), single=True)
with_slopes(
    "rel_entr",
    lambda x, y: _divergence(x, y, x * _log_ratio(x, y), 0),
    lambda z, x, y: _log_ratio(x, y) + 1,
    lambda z, x, y: -_share(x, y),
    single=True,
)
with_slopes(
    "kl_div",
    lambda x, y: _divergence(x, y, x * _log_ratio(x, y) - x + y, y),
    lambda z, x, y: _log_ratio(x, y),
    lambda z, x, y: 1 - _share(x, y),
)


def _huber(delta: Any, r: Any) -> Any:
    return np.where(delta < 0, np.inf, np.where(abs(r) <= delta, 0.5 * r * r, delta * (abs(r) - 0.5 * delta)))


def _pseudo_huber(delta: Any, r: Any) -> Any:
    value = np.where(np.isinf(r), np.inf, delta * r * (r / (np.hypot(delta, r) + delta)))
    return np.where(delta < 0, np.inf, np.where((delta == 0) & ((r == 0) | np.isinf(r)), 0, value))


formula("huber", _huber, single=True)
formula("pseudo_huber", _pseudo_huber, single=True)
external("wrightomega", lambda y, x: y / (1 + y))
