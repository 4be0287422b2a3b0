"""NumPy's functions in ONNX Runtime, against NumPy."""

import numpy as np
import pytest
import scipy.signal
import scipy.sparse
import scipy.special
from exported import tables_of
from oracles import normal

import jitgrad as jg

FUNCTIONS, UFUNCS = (tables_of(f"trace/functions/test_{name}.py") for name in ("functions", "ufuncs"))
SOURCES = [x for x in FUNCTIONS["CASES"] + FUNCTIONS["COMPOSITES"] if "'nuc'" not in x]  # which takes an SVD
LACKING = {np.nextafter, np.spacing}


@pytest.mark.slow
@pytest.mark.parametrize("source", SOURCES)
def test_each_function_matches_numpy(export, source):
    args = FUNCTIONS["block"]("float64"), FUNCTIONS["INDEX"]
    export(FUNCTIONS["function_of"](source), *args, dynamic_axes={}).assert_matches(*args)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "int16", "int32", "int64", "uint8", "uint64", "bool"])
@pytest.mark.parametrize("count", [1, 2])
def test_each_ufunc_matches_numpy_at_the_edges_of_its_dtype(export, dtype, count):
    def transform(function):
        def run(*arrays):
            model = export(function, *arrays, dynamic_axes={})
            found = {}
            for name, value in zip(model.outputs, model(*arrays)):
                key, _, part = name.partition(".")
                found[key] = (*found.get(key, ()), value) if part else value
            return found

        return run

    operands = [UFUNCS["samples"](dtype)] if count == 1 else UFUNCS["pairs"](dtype, dtype)
    UFUNCS["assert_ufuncs_match"](transform, [f for f in UFUNCS["UFUNCS"] if f not in LACKING], *operands)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_tiny_and_huge_values_keep_their_digits(export, dtype):
    names = ["expm1", "log1p", "sinh", "arcsin", "arctan", "arcsinh", "arctanh", "cbrt", "tan"]
    functions = [*(getattr(np, name) for name in names), scipy.special.erf, scipy.special.erfc, scipy.special.expit]
    x = np.array([1e-30, -1e-9, 3e-5, 0.3, -0.99, 8, -60, 1e20], dtype)
    with np.errstate(all="ignore"):
        expected = [f(x) for f in functions]
    found = export(lambda x: [f(x) for f in functions], x)(x)
    for f, a, b in zip(functions, found, expected):
        np.testing.assert_allclose(a, b, rtol=50 * np.finfo(dtype).eps, err_msg=f.__name__)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_choice_keeps_the_sign_of_a_zero(export, dtype):
    def function(x):
        sides = [(x, 3), (3, x), (x, -x), (-0.0, x), (x[1], x), (x, x[1]), (x[1], -0.0)]
        chosen = [np.where(test, *pair) for pair in sides for test in (x < 1, x > 1, x[0] < 1, x[0] > 1)]
        return [scipy.special.digamma(x), *(1 / y for y in chosen)]

    x = np.array([0, -0.0, 2, -0.3, np.inf, np.nan], dtype)
    with np.errstate(all="ignore"):
        for found, expected in zip(export(function, x, dynamic_axes={})(x), function(x), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_extremes_and_sorts_treat_nan_as_numpy_does(export):
    x = np.float32([[1, np.nan, np.inf, -2, 1], [3, -np.inf, 0, 0, np.inf], [np.nan, 5, 4, 3, np.nan]])
    export(lambda x: (x.max(1), x.min(0), x.argmax(1), np.sort(x), x.argsort(stable=True)), x).assert_matches(x)


def test_integers_are_summed_exactly(export):
    x = np.array([[2**62, 1, -3], [2**53 + 1, 2**62, 2**62]])
    export(lambda x: (x.sum(1), x.prod(0), x.max(1), x.cumsum(1), x @ x.T), x).assert_matches(x)


MATRIX = scipy.sparse.random_array((4, 4), density=0.5, rng=0, format="csr")
ROUTINES = {
    "solve": lambda a: np.linalg.solve(a, a.mT),
    "inverse": np.linalg.inv,
    "determinant": lambda a: np.linalg.slogdet(a)[1] + np.linalg.det(a),
    "cholesky": lambda a: np.linalg.cholesky(a @ a.mT + np.eye(4)),
    "fourier": lambda a: abs(np.fft.fft(a, 7)).sum() + np.fft.irfft(np.fft.rfft(a, axis=1) ** 2, axis=1),
    "products": lambda a: np.cumprod(a, 1),
    "correlation": lambda a: np.convolve(a[0].ravel(), a[0, 0]),
    "filter": lambda a: scipy.signal.lfilter([1.0, 2.0], [1.0, 0.5, -0.25], a),
    "sparse": lambda a: MATRIX @ a.sum(0),
    "special": lambda a: scipy.special.gammaln(a) + scipy.special.digamma(a * a) + scipy.special.ndtr(a),
}


@pytest.mark.parametrize("name", ROUTINES)
def test_a_routine_matches_with_its_gradient(export, name):
    def both(a):
        return ROUTINES[name](a), jg.grad(lambda a: np.sin(ROUTINES[name](a)).sum())(a)

    export(both, normal(2, 4, 4)).assert_matches(normal(3, 4, 4), tolerance=1e-9)


def test_complex_arrays_have_their_parts_on_a_last_axis(export):
    table, weight = normal(2, dtype=complex), jg.Variable(normal(2, dtype=complex, seed=1))
    model = export(lambda z: np.exp(z + table) * z.conj() * weight, normal(3, 2, dtype=complex))
    model.assert_matches(normal(5, 2, dtype=complex))
    assert model.inputs["z"] == ["batch", 2, 2]


def test_a_selection_has_its_own_length(export):
    model = export(lambda x: (x[x[:, 0] > 0], x[x > 0].sum()), normal(6, 2))
    for batch in (1, 4, 9):
        model.assert_matches(normal(batch, 2))
