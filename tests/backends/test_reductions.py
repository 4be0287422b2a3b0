import numpy as np
import pytest
from backends.numerics import whole_numbers

import jitgrad as jg
from jitgrad import nn

LARGE = [
    ((300_007,), 0),
    ((3, 100_003), 1),
    ((100_003, 3), 0),
    ((1031, 517), 0),
    ((1031, 517), 1),
    ((1031, 517), None),
    ((5, 20_011, 7), 1),
    ((301, 6, 299), (0, 2)),
    ((301, 299, 6), (0, 1)),
]


@pytest.mark.parametrize(("shape", "axis"), LARGE, ids=str)
def test_a_large_reduction_counts_every_element_once(backend, shape, axis):
    def function(x):
        return x.sum(axis), (x[::-1] * x).sum(axis), x.max(axis), x.argmin(axis if type(axis) is int else None), x + 1

    x = whole_numbers(shape, np.float32)
    x.flat[-1], x.flat[x.size // 2] = 9, -9
    for found, expected in zip(jg.jit(function, backend=backend)(x), function(x)):
        np.testing.assert_array_equal(np.asarray(found), np.asarray(expected), strict=True)


@pytest.mark.parametrize(("shape", "axis"), LARGE[:5], ids=str)
def test_a_large_softmax_is_right(backend, shape, axis):
    x = np.random.default_rng(0).normal(size=shape)
    found = jg.jit(lambda x: nn.softmax(x, axis), backend=backend)(x)
    np.testing.assert_allclose(np.asarray(found), np.exp(x) / np.exp(x).sum(axis, keepdims=True), rtol=1e-11)


@pytest.mark.parametrize(("shape", "axis"), [((10**6,), 0), ((10**6, 2), 0), ((2, 10**6), 1)], ids=str)
def test_a_long_float32_sum_keeps_its_digits(backend, shape, axis):
    found = jg.jit(lambda x: x.sum(axis), backend=backend)(np.full(shape, 1 / 255, np.float32))
    np.testing.assert_allclose(np.asarray(found), 10**6 / 255, rtol=1e-6)


@pytest.mark.parametrize("length", [3, 16, 37, 200_001])
def test_a_nan_anywhere_comes_out_of_max_and_min(backend, length):
    extremes = jg.jit(lambda x: (x.max(), x.min()), backend=backend)
    for place in (0, length // 2, length - 1):
        x = np.ones(length, np.float32)
        x[place] = np.nan
        assert all(np.isnan(float(found)) for found in extremes(x))


@pytest.mark.parametrize("shape", [(7,), (7, 300)], ids=str)
def test_the_gradient_of_a_large_gather_adds_up_repeated_indices(backend, shape):
    index = np.random.default_rng(0).integers(0, 7, 5000)
    weights, expected = whole_numbers((5000, *shape[1:]), np.float32), np.zeros(shape, np.float32)
    np.add.at(expected, index, weights)
    gradient = jg.jit(jg.grad(lambda x, i, w: (x[i] * w).sum()), backend=backend)
    np.testing.assert_array_equal(np.asarray(gradient(expected, index, weights)), expected)


@pytest.mark.parametrize("length", [2049, 147_456, 147_457])
def test_passes_over_a_long_row_hand_on_their_exponentials(backend, length):
    def shares(x):
        return [y / y.sum(1, keepdims=True) for y in (np.exp(x - x.max(1, keepdims=True)), np.tanh(x) + 2)]

    x = np.random.default_rng(0).normal(size=(33, length)).astype(np.float32)
    for found, expected in zip(jg.jit(shares, backend=backend)(x), shares(x)):
        np.testing.assert_allclose(np.asarray(found), expected, rtol=1e-5)


@pytest.mark.parametrize("places", [(5, 900), (33_000, 2047), (39_999,), (39_936, 39_999)], ids=str)
@pytest.mark.parametrize("value", [9, np.nan])
def test_the_first_extreme_of_a_long_vector(backend, places, value):
    x = np.sin(np.arange(40_000.0)).reshape(200, 200)
    x.flat[list(places)] = value
    found = jg.jit(lambda x: (x.argmax(), np.argmin(-x, keepdims=True)), backend=backend)(x)
    assert found[0] == min(places) and found[1].tolist() == [[min(places)]]
