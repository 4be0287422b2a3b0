import numpy as np
import pytest
from oracles import assert_same, finite_differences, normal

import jitgrad as jg
from jitgrad import nn
from jitgrad.autodiff import backward
from jitgrad.graph.elementwise import AT_KINKS
from jitgrad.graph.primitive import PRIMITIVES
from jitgrad.graph.primitives.markers import Call
from jitgrad.graph.special import ON_ARRAYS
from jitgrad.trace.history import Position, history
from jitgrad.trace.operand import FUNCTIONS

# Both lie between 0 and 1, inside every function's domain, and away from ties and jumps.
A, B = np.random.default_rng(0).uniform(0.1, 0.9, (2, 2, 3))
INDEX = np.array([[2, 0, 2], [1, 1, -1]])

UFUNCS = sorted(
    f"np.{f.__name__}({'a, b' if f.nin == 2 else '1 + a' if f is np.arccosh else 'a'})"
    for f in FUNCTIONS
    if isinstance(f, np.ufunc) and not f.signature and f"{'d' * f.nin}->d" in f.types
)
# Each case is the source of an expression.
OTHERS = [
    "abs(a - b) + np.copysign(a - 0.5, b - 0.5) + np.clip(a, 0.3, b + 0.2) + -a % b",
    "a**3 + b**-2 + a**0.5 + b**1.7 + 2**a + (-a) ** np.arange(3)",
    "erf(a) * erfc(b) + mills_ratio(a) + gammaln(a + b) + digamma(a - 2) + np.ldexp(a, INDEX)",
    "np.where(a > b, a * a, np.sin(b))",
    "a[:, :1] * b[0] + b[1, 1]",
    "a.sum(0) * b.mean() + a.var(0) + b.std(1, keepdims=True) + np.linalg.norm(a)",
    "a.max(0) * b.min(1, keepdims=True) + a.max()",
    "a.prod(1, keepdims=True) + b.prod(0) + (a[:, None] + b).prod((0, 2), keepdims=True) + a[:0].prod()",
    "(a[:, None] * b).transpose(2, 0, 1).reshape(4, 3) * a[0]",
    "a[::-1, 1:] * b[:, ::2] * a[0, 0]",
    "np.concatenate([a, b[:, :1], a * b], 1) * np.stack([a[0, 0], b[1, 1]])[:, None]",
    "a[:, INDEX] * b[[0, 0], [1, 1]][:, None] + np.take_along_axis(b, INDEX, 1)",
    "written(a, np.argmax(b[0]), np.sin(b[:, 0])) * b",
    "a @ b.T + a[0] @ b[1] + b @ a[0]",
    "(a[:, None] * b) @ a.T + b @ (a[:, None] * b).mT",
    "np.dot(a, (a[:, None] * b).mT) + np.outer(a[:, 0], b[:, 1])",
    "np.convolve(np.tile(a.ravel(), 14), np.tile(b.ravel(), 12), 'valid') / 20",
    "nn.relu(a - b) * nn.sigmoid(a) + nn.log_sigmoid(b)",
    "nn.softmax(a) * nn.log_softmax(b, 0) + nn.logsumexp(a * b, 1, keepdims=True)",
    "nn.cross_entropy(a, INDEX[:, 0]) * nn.cross_entropy(a, b)",
    "nn.batch_norm(a.T, b[:, 0], b[:, 1])",
    "(np.conj(a + 1j * b) ** 3).imag",
]


def written(x, column, values):
    y = x.copy()
    y[:, column] = values
    return y


def projected(function):
    """A scalar function that depends on each element of the result, by a different weight."""

    def scalar(a, b):
        result = function(a, b)
        return (result * normal(*result.shape)).sum()

    return scalar


def loss_of(source):
    return projected(
        eval(f"lambda a, b: {source}", {"np": np, "nn": nn, "INDEX": INDEX, "written": written, **ON_ARRAYS})
    )


def derivatives(loss):
    """The gradient, and that of one of its projections."""
    gradient = jg.grad(loss, (0, 1))
    slope = projected(lambda a, b: np.stack(gradient(a, b)))
    return slope, lambda a, b: (gradient(a, b), jg.grad(slope, (0, 1))(a, b))


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("source", UFUNCS + OTHERS)
def test_gradients_match_finite_differences_to_second_order(transform, source):
    loss = loss_of(source)
    slope, both = derivatives(loss)
    assert_same(transform(both)(A, B), (finite_differences(loss, A, B), finite_differences(slope, A, B)), 1e-6)


@pytest.mark.parametrize("source", UFUNCS + OTHERS)
def test_float32_gradients_are_float32(source):
    gradient = jg.grad(loss_of(source), (0, 1))
    expected = tuple(x.astype(np.float32) for x in gradient(A, B))
    assert_same(gradient(A.astype(np.float32), B.astype(np.float32)), expected, 1e-4)


def test_the_cases_reach_every_rule(monkeypatch):
    unreached = {
        name
        for name, x in PRIMITIVES.items()
        if (x.derivative or x.transpose) and not (x.several or isinstance(x, Call))
    }
    step = backward._step
    monkeypatch.setattr(backward, "_step", lambda node, *rest: unreached.discard(node.op) or step(node, *rest))
    monkeypatch.setattr(history, "root", Position())
    for source in UFUNCS + OTHERS:
        jg.value_and_grad(loss_of(source))(A, B)
        derivatives(loss_of(source))[1](A, B)
    jg.value_and_grad(lambda a: (a * B).sum() + (a.astype(int) // 2).sum())(A.astype(np.float32))
    unreached -= set(AT_KINKS)
    tested_elsewhere = {"barrier", "slide", "surrogate", "rewritten", "transient", "masked", "screened", "stored"}
    assert unreached <= tested_elsewhere | {"interleave", "deinterleave"}  # which complex factorisations use
