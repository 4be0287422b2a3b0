import numpy as np
import pytest
from library_cases import assert_derivatives_match, assert_values_match, first_or_slow
from oracles import assert_same, eagerly, finite_differences, normal, raises_here
from scipy import spatial
from scipy.spatial import distance
from scipy.spatial.distance import cdist, pdist, squareform

import jitgrad as jg

X, OTHERS, WEIGHTS = normal(6, 3), normal(4, 3), np.array([0.5, 0, 2])
WEIGHTED = ["euclidean", "sqeuclidean", "cityblock", "chebyshev", "cosine", "correlation", "canberra", "braycurtis"]


def by_metric(name, **options):
    return lambda x: (cdist(x, OTHERS, name), pdist(x, name, **options), getattr(distance, name)(x[0], x[1], **options))


CASES = {name: by_metric(name, w=WEIGHTS) for name in [*WEIGHTED, "hamming"]} | {
    "minkowski": by_metric("minkowski", p=3, w=WEIGHTS),
    "seuclidean": by_metric("seuclidean", V=WEIGHTS + 1),
    "mahalanobis": by_metric("mahalanobis", VI=np.eye(3) + 0.3),
    "traced weights": lambda x: cdist(OTHERS, OTHERS[:2] + 1, w=x[0] ** 2),
    "function": lambda x: (cdist(x, x, lambda u, v: max(u @ v, 0.5)), pdist(x, distance.cosine)),
    "squareform": lambda x: (squareform(pdist(x)), squareform(cdist(x, x, "cityblock")), squareform(x[0, :0])),
    "lists": lambda x: (spatial.distance_matrix([x[0], [1, 2, 3]], x[1:]), distance.euclidean([x[0, 0], 1], (2, 3))),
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


@pytest.mark.parametrize(
    "options", [{}, {"w": WEIGHTS + 1}, {"metric": "minkowski", "p": 3}, {"metric": "mahalanobis", "VI": np.eye(3)}]
)
def test_points_that_coincide_add_nothing_to_a_gradient(options):
    def energy(x):
        return np.exp(-cdist(x, x, **options)).sum() + pdist(x[[0, 0, 1]], **options).sum()

    assert_same(jg.grad(energy)(X), finite_differences(energy, X)[0], 1e-7)


def test_a_kernel_of_squared_distances_is_smooth_on_its_diagonal():
    assert_derivatives_match(eagerly, lambda x: np.exp(-(cdist(x, X) ** 2)), X)


@pytest.mark.parametrize(
    ("function", "kind", "message"),
    [
        (lambda x: cdist(x, x, "yule"), jg.TraceError, "metric='yule'"),
        (lambda x: cdist(x, x.T), ValueError, "one width"),
        (lambda x: squareform(x[:3]), ValueError, "symmetric"),
        (lambda x: squareform(x[:2, 0]), ValueError, "2 distances"),
    ],
)
def test_bad_arguments(function, kind, message):
    with raises_here(kind, message):
        jg.jit(function, "numpy")(X)


def test_distances_between_complex_vectors_are_real():
    def distances(z):
        return distance.euclidean(*z), distance.minkowski(*z, 3), spatial.distance_matrix(z, z[::-1])

    z = normal(2, 3) + 1j * normal(2, 3, seed=1)
    assert_values_match(eagerly, distances, z)
    with raises_here(TypeError, "take real vectors"):
        eagerly(lambda z: distance.cosine(*z))(z)
