"""Numbers that compilers and autodiff libraries are known to get wrong."""

import numpy as np
import pytest
from oracles import assert_matches_numpy, assert_same, fetched, normal, raises_here

import jitgrad as jg
from jitgrad import nn, optim


def test_python_floats_do_not_widen_float32(transform):
    def scaled(x, rate):
        return x**3 + 0.5, x * rate, x * (1 - rate / 2), np.where(x > 0, x, rate), x * np.sqrt(rate)

    assert_matches_numpy(transform, scaled, np.ones(3, np.float32), 0.25)


def test_subnormal_numbers_are_not_flushed(transform):
    assert_matches_numpy(transform, np.log, np.array([1e-40], np.float32))


@pytest.mark.parametrize(("shape", "axis"), [((10**6,), 0), ((10**6, 2), 0), ((2, 10**6), 1)])
def test_long_float32_sums_keep_their_digits(transform, shape, axis):
    total = transform(lambda x: x.sum(axis))(np.full(shape, 1 / 255, np.float32))
    np.testing.assert_allclose(np.asarray(total), 3921.57, atol=0.02)


def test_variance_survives_a_large_mean(transform):
    assert_same(transform(np.var)(np.float32(1e4 + np.arange(3))), np.float32(2 / 3))


def test_batch_norm_survives_a_large_mean(transform):
    found = transform(lambda x: nn.batch_norm(x, eps=0))(np.float32(1e4 + np.arange(3))[:, None])
    assert_same(found, np.float32([[-1], [0], [1]] / np.sqrt(2 / 3)))


def test_batch_norm_moves_its_statistics_in_training_and_uses_them_after(transform):
    mean, variance = (jg.Variable(np.float32([x]), trainable=False) for x in (0, 1))
    x = np.float32([[1], [3]])
    normalise = transform(lambda x, training: nn.batch_norm(x, None, None, mean, variance, training))
    normalise(x, True)
    assert_same(normalise(x, False), np.float32((x - 0.2) / np.sqrt(1.1 + 1e-5)))
    assert_same((mean.numpy(), variance.numpy()), (np.float32([0.2]), np.float32([1.1])))


def test_relu_passes_on_nan(transform):
    assert_same(transform(nn.relu)(np.float32([np.nan, -np.inf, np.inf])), np.float32([np.nan, 0, np.inf]))


def test_batch_norm_on_one_value_a_channel_leaves_its_statistics(transform):
    layer = nn.BatchNorm1d(3)
    with raises_here(ValueError, "more than one value"):
        transform(layer)(normal(1, 3))
    assert_same(layer.state_dict(), nn.BatchNorm1d(3).state_dict())


def test_nan_passes_through_max_pooling(transform):
    x = np.float32([[[1, np.nan, 3, 2]]])
    assert np.array_equal(transform(lambda x: nn.max_pool1d(x, 2))(x), [[[np.nan, 3]]], equal_nan=True)


@pytest.mark.parametrize(
    "make",
    [
        lambda: optim.SGD(lr=0.5, momentum=0.1, weight_decay=1),
        lambda: optim.AdamW(lr=0.5, betas=(0.5, 0.5), weight_decay=1, amsgrad=True),
        lambda: optim.RMSprop(alpha=0.5, momentum=0.5, centered=True),
        lambda: optim.Adagrad(),
    ],
)
def test_the_state_of_dead_units_never_turns_subnormal(backend, make):
    v, optimizer = jg.Variable(np.float32([1, 1])), make()
    step = optimizer.minimize(lambda x: (v * x).sum(), backend=backend)
    for number in range(250):
        step(np.float32([1, 1e-20]) * (number == 0))
        state = np.abs([v.numpy(), *(x for key, x in optimizer.state_dict().items() if key.startswith("state."))])
        assert not np.any((state > 0) & (state < np.finfo(np.float32).tiny))


def test_nan_comes_out_of_reductions_and_is_seen_by_isnan(transform):
    x = np.float32([1, np.nan, 3])
    assert_matches_numpy(transform, lambda x: (x.max(), x.min(), np.maximum(x, 2), x.clip(0, 2), np.isnan(x)), x)


def test_a_matrix_that_is_not_positive_definite_leaves_the_state_alone(backend):
    a = jg.Variable(np.array([[1.0, 2], [2, 1]]))
    optimizer = optim.Adam([a])
    with raises_here(np.linalg.LinAlgError, "positive definite"):
        fetched(optimizer.minimize(lambda: np.linalg.cholesky(a).sum(), backend=backend)())
    assert a.tolist() == [[1, 2], [2, 1]]
    with raises_here(np.linalg.LinAlgError, "positive definite"):
        jg.grad(lambda a: np.linalg.cholesky(a).sum())(a)
