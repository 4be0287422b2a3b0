"""SciPy's solvers take compiled functions as they are."""

import pkgutil

import numpy as np
import pytest
from oracles import assert_same, normal, raises_here

import jitgrad as jg

optimize = pytest.importorskip("scipy.optimize")
integrate = pytest.importorskip("scipy.integrate")

START = np.array([-1.2, 1.0, 0.5, 0.8])


def rosenbrock(x, steepness):
    return np.sum(steepness * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


BOTH, PRODUCT, HESSIAN = map(jg.jit, (jg.value_and_grad(rosenbrock), jg.hvp(rosenbrock), jg.hessian(rosenbrock)))


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("BFGS", {}),
        ("L-BFGS-B", {}),
        ("SLSQP", {}),
        ("TNC", {}),
        ("Newton-CG", {"hessp": PRODUCT}),
        ("trust-ncg", {"hessp": PRODUCT}),
        ("trust-krylov", {"hessp": PRODUCT}),
        ("trust-constr", {"hessp": PRODUCT}),
        ("trust-exact", {"hess": HESSIAN}),
    ],
)
def test_minimize_finds_the_minimum(method, options):
    result = optimize.minimize(BOTH, START, args=(10.0,), jac=True, method=method, tol=1e-8, **options)
    np.testing.assert_allclose(result.x, 1, atol=1e-2)


def test_minimize_takes_eager_functions_too():
    both, product = jg.value_and_grad(rosenbrock), jg.hvp(rosenbrock)
    result = optimize.minimize(both, START, args=(10.0,), jac=True, hessp=product, method="trust-ncg")
    np.testing.assert_allclose(result.x, 1, atol=1e-3)


@pytest.mark.parametrize("method", ["trf", "lm"])
def test_least_squares_takes_a_jacobian(method):
    def residuals(p, t, y):
        return p[0] * np.exp(-p[1] * t) - y

    t = np.linspace(0, 2, 30)
    functions = {"fun": jg.jit(residuals), "jac": jg.jit(jg.jacobian(residuals))}
    result = optimize.least_squares(x0=[1, 1], args=(t, 3 * np.exp(-0.7 * t)), method=method, **functions)
    np.testing.assert_allclose(result.x, [3, 0.7], rtol=1e-6)


@pytest.mark.parametrize("method", ["Radau", "BDF", "LSODA"])
def test_solve_ivp_takes_a_jacobian_of_a_stiff_system(method):
    def robertson(t, y):
        slow, fast = 0.04 * y[0] - 1e4 * y[1] * y[2], 3e7 * y[1] ** 2
        return np.stack([-slow, slow - fast, fast])

    jacobian = jg.jit(jg.jacobian(robertson, 1))
    result = integrate.solve_ivp(jg.jit(robertson), (0, 40), [1, 0, 0], method, jac=jacobian, rtol=1e-6, atol=1e-10)
    assert result.njev > 0
    np.testing.assert_allclose(result.y[:, -1], [0.715827, 9.18553e-6, 0.284164], rtol=1e-4)


@pytest.mark.parametrize("lower", [False, True])
@pytest.mark.parametrize("shape", [(3,), (3, 2)])
def test_a_cholesky_solve_matches_scipys(transform, lower, shape):
    linalg = pytest.importorskip("scipy.linalg")
    a, b = normal(3, 3) + 5 * np.eye(3), normal(*shape)
    found = transform(lambda a, b: jg.linalg.cho_solve(jg.linalg.cho_factor(a, lower), b))(a, b)
    assert_same(found, linalg.cho_solve(linalg.cho_factor(a, lower), b))


@pytest.mark.parametrize("name", ["linalg:hessenberg", "stats:kendalltau", "optimize:nnls", "special:diric"])
def test_a_function_of_scipys_that_is_not_supported_is_named_with_the_way_to_call_it(transform, name):
    function = pkgutil.resolve_name(f"scipy.{name}")
    with raises_here(jg.TraceError, rf"{name.split(':')[1]}.* not supported.* jg\.callback"):
        transform(jg.grad(lambda x: function(x, x[0] if "nnls" in name else x)[0].sum()))(np.eye(2))


def test_a_supported_function_in_code_with_no_source_is_not_called_unsupported():
    function = eval("lambda a: quad(np.sin, 0, a)[0]", {"np": np, "quad": integrate.quad})
    with pytest.raises(jg.TraceError, match=r"quad.* is not followed"):
        jg.grad(function)(1.0)
