import numpy as np
import pytest
from library_cases import assert_derivatives_match, assert_values_match, first_or_slow
from oracles import assert_same, eagerly, finite_differences, normal, raises_here
from scipy import ndimage

import jitgrad as jg

X = normal(6, 7)
MODES = ["reflect", "mirror", "nearest", "wrap", "constant", "grid-mirror", "grid-wrap", "grid-constant"]


def into_an_array(x):
    out = np.zeros(x.shape)
    ndimage.laplace(x, out)
    return out


CASES = {
    "gaussian": lambda x: ndimage.gaussian_filter(x, (0.8, 6), order=(0, 1), mode=["wrap", "nearest"]),
    "traced sigma": lambda x: ndimage.gaussian_filter(X, [x[0, 0] ** 2 + 0.5, 0 * x[0, 0]], order=2, radius=4),
    "correlate": lambda x: ndimage.correlate(x, x[:3, :4], mode="constant", cval=x[0, 0], origin=(1, -2)),
    "convolve": lambda x: (ndimage.convolve(x, x[:4, :3], origin=1), ndimage.convolve1d(x, [1, 2], 0, origin=-1)),
    "axes": lambda x: (ndimage.convolve(x, x[0, :4], axes=(1,)), ndimage.gaussian_filter(x, 1, axes=0)),
    "uniform": lambda x: (ndimage.uniform_filter(x, (4, 1)), ndimage.uniform_filter1d(x, 3, origin=1)),
    "derivatives": lambda x: (ndimage.laplace(x), ndimage.sobel(x, 0), ndimage.prewitt(x)),
    "output": into_an_array,
    "linear": lambda x: ndimage.map_coordinates(x, 3 + 2 * x[:2], order=1, cval=0.5),
    "cubic": lambda x: ndimage.map_coordinates(X, [3 + x, 3 - x], mode="mirror"),
    "shift": lambda x: ndimage.shift(x, x[0, :2], order=1, mode="nearest"),
}


@pytest.mark.parametrize("name", CASES)
def test_values(name):
    assert_values_match(eagerly, CASES[name], X)


@pytest.mark.sampled(every=7)
@pytest.mark.parametrize("name", first_or_slow(CASES))
def test_compiled_values(backend, name):
    assert_values_match(lambda f: jg.jit(f, backend), CASES[name], X)


@pytest.mark.parametrize("name", first_or_slow(CASES))
def test_derivatives(name):
    assert_derivatives_match(eagerly, CASES[name], X)


@pytest.mark.parametrize("mode", MODES)
def test_every_mode_of_a_filter(mode):
    def results(x):
        return ndimage.gaussian_filter(x, (0.7, 3), mode=mode, cval=2), ndimage.convolve(
            x, X[:3, :4], mode=mode, cval=2
        )

    assert_values_match(eagerly, results, X)
    assert_values_match(eagerly, results, X[:1].astype(np.float32), tolerance=1e-5)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("order", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in (2, 3, 5))])
def test_every_mode_of_sampling(mode, order):
    places = np.concatenate([3 + 6 * normal(2, 100), np.mgrid[-8:14:0.5, 2:3].reshape(2, -1)], 1)
    options = {"order": order, "mode": mode, "cval": 2}
    assert_values_match(eagerly, lambda *args: ndimage.map_coordinates(*args, **options), X, places)


def test_a_coordinate_of_nan_is_outside():
    assert eagerly(lambda t: ndimage.map_coordinates(X, t, order=1, cval=2))(np.array([[np.nan], [1]])) == 2


def test_the_slope_at_the_last_pixel_is_that_of_the_last_cell():
    assert jg.grad(lambda t: ndimage.map_coordinates(np.array([0.0, 1, 4]), [[t]], order=1)[0])(2.0) == 3


def test_the_radius_follows_a_traced_sigma():
    def loss(sigma):
        return (ndimage.gaussian_filter(X, sigma) ** 2).sum()

    compiled = jg.jit(jg.value_and_grad(loss), "numpy")
    for sigma in (0.5, 1.3, 0.52):
        assert_same(compiled(sigma), (loss(sigma), finite_differences(loss, sigma)[0]), 1e-6)


def test_a_result_that_would_be_rounded_is_refused():
    with raises_here(jg.TraceError, "round its result to int64"):
        jg.grad(lambda sigma: ndimage.gaussian_filter(np.arange(9), sigma).sum() * 1.0)(1.0)


def test_origins_follow_axes_that_are_out_of_order():
    assert_values_match(eagerly, lambda x: ndimage.correlate(x, X[:3, :3], origin=(1, 0), axes=(2, 0)), normal(3, 2, 4))
