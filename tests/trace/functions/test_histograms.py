import numpy as np
import pytest
from library_cases import assert_derivatives_match, assert_values_match, first_or_slow
from oracles import eagerly, normal, raises_here

import jitgrad as jg

X, EDGES = normal(3, 12), np.array([-1, 0, 0.2, 1.5])


def extremes(x):
    tops, bottoms = np.zeros(4), x[:, :3].copy()
    np.maximum.at(tops, np.arange(12) % 3, x[0])
    np.minimum.at(bottoms, (np.array([0, 0, 2]), slice(1, None)), x[:, 5:7])
    np.minimum.at(bottoms, (x[1] > 0).astype(int), 0.1)
    return tops, bottoms


def partitioned(x):
    y = np.partition(x, 4)
    return np.partition(x, -2, None)[-2], y[:, 4], x[0, np.argpartition(x[0], 3)[:3]].sum(), np.argpartition(x, 1, 0)[1]


CASES = {
    "histogram": lambda x: (np.histogram(x), np.histogram(x[0], EDGES, weights=x[1])),
    "density": lambda x: np.histogram(x[0], 4, density=True, weights=x[1] ** 2),
    "traced edges": lambda x: (
        np.histogram(X, EDGES + x[0, 0] / 2, density=True),
        np.histogram(X, 3, (x[0, 0] - 0.1, 4), weights=x),
    ),
    "one value": lambda x: (np.histogram(np.ones(3) * x[0, 0], 3), np.histogram_bin_edges(x)),
    "several axes": lambda x: (
        np.histogram2d(x[0], x[1], [2, EDGES], weights=x[2]),
        np.histogramdd(x.T, 2, density=True),
    ),
    "at": extremes,
    "partition": partitioned,
}


@pytest.mark.parametrize("name", CASES)
def test_values(name):
    assert_values_match(eagerly, CASES[name], X)


@pytest.mark.slow
@pytest.mark.sampled(every=7)
@pytest.mark.parametrize("name", CASES)
def test_compiled_values(backend, name):
    assert_values_match(lambda f: jg.jit(f, backend), CASES[name], X)


@pytest.mark.parametrize("name", first_or_slow(CASES))
def test_derivatives(name):
    assert_derivatives_match(eagerly, CASES[name], X)


def test_the_last_bin_has_its_upper_edge_and_none_has_nan():
    assert_values_match(eagerly, lambda x: np.histogram(x, EDGES), np.append(EDGES, [np.nan, np.inf]))
    assert_values_match(eagerly, lambda x: np.histogram(x, 7), np.arange(50) / 70)
    assert_values_match(eagerly, lambda x: np.histogram(x, 7), np.arange(50, dtype=np.float32) / 70, tolerance=1e-6)


@pytest.mark.parametrize("extreme", [np.maximum, np.minimum])
@pytest.mark.parametrize("values", [np.array([1, np.nan, 3, 9]), np.array([0, 7, 3, 9], np.uint8)])
def test_extremes_of_nan_and_of_integers(extreme, values):
    def updated(values):
        x = values[::-1].copy()
        extreme.at(x, [0, 0, 1, 1], values)
        return x

    assert_values_match(eagerly, updated, values)


def test_bins_by_name_are_refused():
    with raises_here(jg.TraceError, "bins='auto'"):
        jg.jit(lambda x: np.histogram(x, "auto"), "numpy")(X)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_values_on_and_beside_the_edges_of_equal_bins(dtype):
    edges = np.linspace(0.1, 7.3, 98, dtype=dtype)
    x = np.concatenate([edges, np.nextafter(edges[1:], dtype(0)), np.nextafter(edges[:-1], dtype(9))])
    counts, found = jg.jit(lambda x: np.histogram(x, 97), "numpy")(x)
    np.testing.assert_array_equal(counts, np.histogram(x, found)[0])


def test_a_range_too_narrow_for_its_bins_is_refused():
    with pytest.raises(ValueError, match="too narrow for 10 bins"):
        jg.jit(np.histogram, "numpy")(np.array([1, 1 + 2.0**-51]))
