"""A handler in the user's code cannot turn a refusal into a number."""

import contextlib
import struct

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jitgrad as jg

X = np.array([1.0, 2.0])


def guarded(use):
    def loss(x):
        try:
            use(x)
            return (x * x).sum()
        except Exception:
            return 1e10

    return loss


USES = {
    "a conversion": lambda x: struct.pack("d", x[0]),
    "a function": lambda x: np.is_busday(x),
    "a keyword": lambda x: np.exp(x, order="F"),
    "a dtype": lambda x: x * np.ones(2, np.float16),
    "an attribute": lambda x: x.tobytes(),
    "inside NumPy": lambda x: np.packbits(x > 0),
    "inside a loop": lambda x: jg.scan(lambda c, y: (c + np.is_busday(y), None), 0.0, x),
    "inside a gradient": lambda x: jg.grad(guarded(np.is_busday))(x),
}


@pytest.mark.parametrize("use", USES)
def test_a_refusal_that_was_caught_is_raised_with_its_own_line(transform, use):
    with pytest.raises((TypeError, AttributeError), match=r"at .*test_refusals\.py:\d+: ") as caught:
        transform(jg.grad(guarded(USES[use])))(X)
    assert "transform(" not in str(caught.value)
    assert_allclose(transform(jg.grad(guarded(np.exp)))(X), 2 * X)


def test_a_refusal_that_was_caught_is_raised_when_a_tape_ends():
    with pytest.raises(jg.TraceError), jg.GradientTape() as tape:
        guarded(np.is_busday)(tape.watch(X))


def test_a_refusal_is_raised_before_a_step_changes_the_weights():
    w = jg.Variable(X)

    def loss():
        with contextlib.suppress(TypeError):
            return np.is_busday(w).sum()
        return w.sum()

    with pytest.raises(jg.TraceError):
        jg.optim.SGD(lr=1.0).minimize(loss, backend="numpy")()
    assert_allclose(w.numpy(), X)


@pytest.mark.parametrize("use", [lambda x: x + np.ones(3), lambda x: x[5], lambda x: x.detach(), lambda x: len(x[0])])
def test_an_error_that_numpy_would_raise_can_be_caught(transform, use):
    assert transform(guarded(use))(X) == 1e10


def test_a_probe_is_no_refusal(transform):
    def function(x):
        assert not hasattr(x, "detach") and getattr(x, "ctypes", None) is None and not np.iterable(x[0])
        return X ** x[0] + np.float64(2) * x + (x[0] == X) + X ** (x[0] > 0).astype(int)

    assert_allclose(transform(function)(X), X + 2 * X + [1, 0] + X)


def test_a_failed_factorisation_is_caught_as_in_numpy(backend):
    def loss(a):
        try:
            np.linalg.cholesky(a)
        except np.linalg.LinAlgError:
            return 1e10 + a.sum()
        return a.sum()

    assert jg.value_and_grad(loss)(-np.eye(2))[0] == 1e10 - 2
    compiled = jg.jit(loss, backend)
    assert compiled(np.eye(2)) == 2
    assert compiled(-np.eye(2)) == 1e10 - 2
    assert compiled(2 * np.eye(2)) == 4
