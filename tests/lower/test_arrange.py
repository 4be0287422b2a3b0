import numpy as np
import pytest
from lower.checker import checked

import jitgrad as jg
from jitgrad import nn
from jitgrad.lower.program import Fused, Matmul

rng = np.random.default_rng(0)
X, W, B = (rng.normal(size=shape).astype(np.float32) for shape in [(4, 6, 10), (10, 12), (12,)])


def instructions(function, *args):
    return checked(jg.jit(function, backend="numpy").program(*args)).instructions


def dense_on_flat_rows(x):
    y = np.tanh((x.reshape(24, 10) @ W).reshape(4, 6, 12) + B)
    return y.sum(0), y.max()


def gates(x):
    first, second = np.split(x, 2, -1)
    shared = np.tanh(first * second)
    return (shared * first + shared * second).sum()


CASES = {
    "a transposed map": (lambda x: np.exp(x).transpose(2, 0, 1) + 1, 1),
    "a reshaped map": (lambda x: (x * 2).reshape(4, 3, 20).sum(-1), 1),
    "a bias after a reshape": (dense_on_flat_rows, 3),
    "the gradient of a split": (jg.grad(gates), 1),
    "pieces with a common input": (lambda x: np.concatenate([(y := np.exp(x)) + 1, y * 2], 1), 1),
}


@pytest.mark.parametrize("name", CASES)
def test_views_cost_no_kernel(name, backend):
    function, kernels = CASES[name]
    assert len(instructions(function, X)) == kernels
    for found, right in zip(*(jg.ravel(f(X))[:1] for f in (jg.jit(function, backend=backend), function))):
        np.testing.assert_allclose(found, right, atol=1e-5)


def test_what_follows_a_convolution_stays_channels_last():
    def network(x, w):
        y = nn.relu(nn.batch_norm(nn.conv2d(x, w, padding=1)))
        return nn.max_pool2d(y + nn.conv2d(y, w, padding=1), 2).sum()

    steps = instructions(network, np.ones((2, 7, 6, 4), np.float32), np.ones((7, 7, 3, 3), np.float32))
    after = steps[[isinstance(step, Matmul) for step in steps].index(True) :]
    images = [step for step in after if isinstance(step, Fused) and step.size == 2 * 7 * 6 * 4]
    assert images
    for step in images:
        channels = (step.kept + step.reduced)[len(step.kept) - 1]
        assert channels % 7 == 0
        assert all(access.strides[len(step.kept) - 1] in (0, 1) for access in step.operands)


def test_an_activation_stores_only_its_value_and_its_derivative():
    gradient = jg.grad(lambda w, v: ((nn.gelu(X[0] @ w, "tanh") @ v) ** 2).sum(), (0, 1))
    forward = next(step for step in instructions(gradient, W, W.T.copy()) if isinstance(step, Matmul))
    assert len(forward.written) == 2


@pytest.mark.parametrize("windows", [(np.s_[::2], np.s_[1::2]), (np.s_[:2], np.s_[1:3]), (np.s_[::2], np.s_[2:])])
def test_updates_fill_an_array_together_only_if_they_do_not_overlap(windows, backend):
    def function(x):
        y = np.full(x.shape, 3, x.dtype, like=x)
        y[windows[0]] += x[:2]
        y[windows[1]] = x[2:]
        return y

    np.testing.assert_array_equal(jg.jit(function, backend=backend)(X), function(X))


def test_windows_that_a_user_makes_are_read_in_place(backend):
    def function(x):
        return np.lib.stride_tricks.sliding_window_view(x, (2, 5), (1, 2)).reshape(-1, 10) @ W

    (product,) = instructions(function, X)
    assert product.gathered
    np.testing.assert_allclose(np.asarray(jg.jit(function, backend=backend)(X)), function(X), atol=1e-5)
