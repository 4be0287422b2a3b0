"""A rewrite is never less accurate than the formula as written, in its value or its gradient."""

from types import SimpleNamespace

import numpy as np
import pytest
from oracles import fetched

import jitgrad as jg
from jitgrad import nn
from jitgrad.trace.scope import as_written

mpmath = pytest.importorskip("mpmath")

FORMULAS = [
    "1 / (1 + exp(-x))",
    "exp(x) / (1 + exp(x))",
    "x / (1 + exp(-x))",
    "1 / (1 + 2 * exp(-x))",
    "exp(x) * (1 / (1 + exp(x)))",
    "exp(x) / (exp(x) + exp(-x / 2))",
    "(exp(x) - exp(-x)) / (exp(x) + exp(-x))",
    "exp(x) / exp(x / 2)",
    "x / expm1(x)",
    "x / (exp(x) + 3)",
    "x / sinh(x)",
    "1 / cosh(x)",
    "sinh(x) / cosh(x)",
    "log(exp(x))",
    "log(1 + exp(x))",
    "log1p(exp(x))",
    "log(exp(x) + 0.125)",
    "log(exp(x) + exp(-x / 2))",
    "log(0.25 * exp(x) + 0.75 * exp(2 * x))",
    "log(total(exp(pair(x))))",
    "log(exp(pair(x)) @ weights)",
    "first(exp(pair(x))) / total(exp(pair(x)))",
    "log(first(exp(pair(x))) / total(exp(pair(x))))",
    "log(first(softmax(pair(x))))",
    "log(sigmoid(x))",
    "log(1 - sigmoid(x))",
    "log1p(-sigmoid(x))",
    "log(cosh(x))",
    "log(expm1(abs(x)))",
    "log(sinh(abs(x)))",
    "log(1 - tanh(x) ** 2)",
    "log(2.0**x + 1)",
    "(abs(x) / 3) ** 2",
    "sqrt(3 * x**2) ** 2",
]
SIZES = [1e-30, 1e-16, 1e-8, 1e-4, 0.01, 0.3, 0.99, 1.01, 2.5, 6, 11, 18, 30, 40, 80, 110]
NEIGHBOURS = [1, 1.001, 1.002, 1.003]  # at one point alone, what was written may be lucky
SHARED = ("exp", "expm1", "log", "log1p", "sinh", "cosh", "tanh", "sqrt")


def traced(source, dtype):
    names = SimpleNamespace(sigmoid=nn.sigmoid, softmax=nn.softmax, weights=np.array([0.25, 0.75], dtype))
    names.pair, names.first, names.total = lambda x: np.stack([x, -x / 2], -1), lambda x: x[:, 0], lambda x: x.sum(-1)
    return eval(f"lambda x: {source}", vars(names) | {name: getattr(np, name) for name in SHARED})


def exact(source):
    names = {name: np.frompyfunc(getattr(mpmath, name), 1, 1) for name in SHARED}
    exp = names["exp"]
    names |= {"sigmoid": lambda x: 1 / (1 + exp(-x)), "softmax": lambda x: exp(x) / sum(exp(x)), "total": sum}
    names |= {"pair": lambda x: np.array([x, -x / 2]), "first": lambda x: x[0], "weights": np.array([0.25, 0.75])}
    return eval(f"lambda x: {source}", names)


def derivatives(function, points):
    """Of orders 0, 1 and 2."""
    with mpmath.workdps(260):
        step = mpmath.mpf(10) ** -60
        rows = [[function(mpmath.mpf(float(x)) + k * step) for k in (-1, 0, 1)] for x in points]
        return np.array([[b, (c - a) / (2 * step), (a - 2 * b + c) / step**2] for a, b, c in rows], float).T


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("source", FORMULAS)
def test_a_rewrite_is_as_accurate_as_what_was_written(source, dtype):
    function, x = traced(source, dtype), np.outer([*SIZES, *np.negative(SIZES)], NEIGHBOURS).astype(dtype).ravel()

    def both(x):
        return function(x), jg.grad(lambda x: function(x).sum())(x)

    def plainly(x):
        with as_written():
            return both(x)

    found, written = (np.array(fetched(jg.jit(f, "numpy")(x)), float) for f in (both, plainly))
    truth, eps = derivatives(exact(source), x), np.finfo(dtype).eps
    # Each may also be off by what a rounding of the input would do.
    rounding = eps * (abs(truth[:2]) + abs(x * truth[1:])) + np.finfo(dtype).tiny
    rounding[0] += eps * source.startswith("log")  # as the rounding of a logarithm's argument does
    errors = np.where(np.isfinite(written), abs(written - truth[:2]), eps + rounding).reshape(2, -1, len(NEIGHBOURS))
    allowed = 4 * (rounding + errors.max(-1).repeat(len(NEIGHBOURS), -1))
    bad = ~(abs(found - truth[:2]) <= allowed) & (abs(truth[:2]) < np.finfo(dtype).max / 4)
    assert not bad.any(), [(k, x[i], found[k, i], written[k, i], truth[k, i]) for k, i in np.argwhere(bad)]


def test_gradients_that_rounding_once_swallowed(transform):
    def slopes(x):
        return jg.grad(lambda x: 1 / (1 + np.exp(-x)))(x[0]), jg.grad(lambda x: np.log(np.cosh(x)))(x[1])

    np.testing.assert_allclose(fetched(transform(slopes)(np.float32([18, 1e-8]))), [np.exp(-18), 1e-8], rtol=1e-6)
