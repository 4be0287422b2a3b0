import numpy as np
import pytest
from library_cases import assert_derivatives_match, assert_values_match
from oracles import eagerly, normal
from scipy.integrate import cumulative_trapezoid, simpson, trapezoid


def integrals(y):
    places = np.cumsum(1 + y**2, 0)
    options = [{"x": places}, {"x": places[:, 0]}, {"dx": y[0, 0]}]
    found = [f(y, axis=0, **each) for f in (trapezoid, cumulative_trapezoid, simpson) for each in options]
    return found, cumulative_trapezoid(y.T, initial=0), simpson([1, 2, 5], x=[0, places[0, 0], 30])


@pytest.mark.parametrize("count", [1, 2, 3, 4, 7])
def test_any_number_of_samples(count):
    assert_values_match(eagerly, integrals, normal(count, 2))


def test_float32():
    y = normal(5, dtype=np.float32)
    assert_values_match(eagerly, lambda y: (trapezoid(y), cumulative_trapezoid(y), simpson(y)), y, tolerance=1e-6)


@pytest.mark.slow
def test_derivatives():
    assert_derivatives_match(eagerly, integrals, normal(6, 2))


def test_an_array_of_steps_broadcasts():
    assert_values_match(eagerly, lambda y: cumulative_trapezoid(y, dx=np.arange(3.0), axis=0), normal(4, 3))
    with pytest.raises(TypeError, match="simpson with dx="):
        eagerly(lambda y: simpson(y, dx=np.arange(3.0), axis=0))(normal(4, 3))
