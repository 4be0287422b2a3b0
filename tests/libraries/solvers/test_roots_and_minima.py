"""SciPy finds the solution, and the implicit function theorem its derivatives."""

import math

import numpy as np
import pytest
from derivatives import assert_two_orders_match
from numpy.testing import assert_allclose
from oracles import raises_here
from scipy import optimize as so

import jitgrad as jg

P, T = np.array([0.4, 1.3, 2.1]), np.linspace(0, 1, 5)


def kepler(x, p):
    return x - p[0] * math.sin(x) - p[1]


def system(x, p):
    return [x[0] ** 3 + p[0] * x[1] - p[1], x[1] - p[2] * np.cos(x[0])]


def jacobian(x, p):
    return [[3 * x[0] ** 2, p[0]], [p[2] * np.sin(x[0]), 1]]


def bowl(x, p):
    return np.cosh(x[0] - p[0] * x[1]) + (x[1] - p[1]) ** 2 * p[2]


def misfit(x, p):
    return x[0] * np.exp(-x[1] * T) - (p[1] - p[0] * T**2)


def line(t, a, b):
    return a + b * t


def slopes(x):
    return np.exp(-x[1] * T)[:, None] * np.stack([np.ones(5), -x[0] * T], 1)


EXACT = {"xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15}
SOLUTIONS = {
    **{f.__name__: lambda p, f=f: f(kepler, 0, 3, args=(p,)) for f in (so.brentq, so.brenth, so.ridder, so.toms748)},
    "bisect": lambda p: so.bisect(lambda x: kepler(x, p), 0, p[2], xtol=1e-14, full_output=True)[1].root,
    "secant": lambda p: so.newton(kepler, 1.0, args=(p,)),
    "newton": lambda p: so.newton(kepler, p[1], lambda x, p: 1 - p[0] * np.cos(x), (p,)),
    "newton on an array": lambda p: so.newton(lambda x: x**3 - p, np.ones(3)).prod(),
    "root_scalar": lambda p: so.root_scalar(kepler, (p,), bracket=[0, 3]).root,
    "with its slope": lambda p: so.root_scalar(lambda x: (x * x - p[2], 2 * x), fprime=True, x0=1).root,
    "fixed_point": lambda p: so.fixed_point(lambda x: p[0] * np.cos(x[::-1] + p[1:]), [0, 0], xtol=1e-13).prod(),
    "fsolve": lambda p: so.fsolve(system, [1, 1], p, xtol=1e-12).prod(),
    "fsolve of a scalar": lambda p: so.fsolve(lambda x: x**3 - p[2], 1.0, full_output=True, xtol=1e-12)[0][0],
    "root": lambda p: so.root(system, p[:2], (p,), jac=jacobian, tol=1e-12).x.prod(),
    "lm": lambda p: so.root(
        lambda x: x[0] * p - p[::-1] ** 2, [1.0], method="lm", jac=lambda x: p[:, None], tol=1e-14
    ).x[0],
    "minimize": lambda p: so.minimize(bowl, [0, 0], (p,), jac=jg.grad(bowl), tol=1e-12).x.prod(),
    "its value": lambda p: so.minimize(lambda x: bowl(x, p) + p[0] * x[0], [0, 0], tol=1e-9).fun,
    "bounds": lambda p: so.minimize(
        jg.value_and_grad(bowl), [0, 0], (p,), "L-BFGS-B", True, bounds=[(None, None), (0, p[0] ** 2)], tol=1e-14
    ).x.prod(),
    "minimize_scalar": lambda p: so.minimize_scalar(lambda x: np.exp(x) - p[2] * x, bounds=(-1, 2)).fun,
    "least_squares": lambda p: so.least_squares(misfit, [1, 1], jg.jacobian(misfit), args=(p,), **EXACT).cost,
    "leastsq": lambda p: so.leastsq(misfit, [1, 1], (p,), lambda x, p: slopes(x), **EXACT)[0].prod(),
    "curve_fit": lambda p: sum(map(np.sum, so.curve_fit(line, T, np.sin(p[0] * T), sigma=1 + p[1] * T, **EXACT))),
    "fmin_bfgs": lambda p: so.fmin_bfgs(bowl, [0, 0], jg.grad(bowl), (p,), gtol=1e-12, disp=False).prod(),
    "fminbound": lambda p: so.fminbound(lambda x: (x - p[0] * p[1]) ** 2, -1, 2, xtol=1e-12),
    "robust": lambda p: (
        so.least_squares(misfit, [1, 0], loss="cauchy", f_scale=0.1, bounds=(-1, p[1]), args=(p,), **EXACT).cost
    ),
}


@pytest.mark.filterwarnings("ignore:The iteration", "ignore:xtol")
@pytest.mark.parametrize("name", SOLUTIONS)
def test_values_and_two_orders(interpreted, name):
    assert_allclose(interpreted(SOLUTIONS[name])(P), SOLUTIONS[name](P), rtol=1e-8)
    assert_two_orders_match(SOLUTIONS[name], P, interpreted, step=1e-4)


def test_a_robust_fit_has_the_gradient_of_its_own_loss_and_none_for_its_covariance():
    def fit(p):
        return so.curve_fit(line, T, np.sin(p * T), method="trf", loss="soft_l1", f_scale=0.03, **EXACT)

    slope = (fit(3.001)[0][0] - fit(2.999)[0][0]) / 0.002
    assert_allclose(jg.grad(lambda p: fit(p)[0][0])(3.0), slope, rtol=1e-2)
    assert np.isnan(jg.grad(lambda p: fit(p)[1].sum())(3.0))


def cube_root(a):
    return so.brentq(lambda x: x**3 - a, 0, 2)


def test_forward_mode_under_vmap_and_in_a_loop(interpreted):
    def slope(a):
        return jg.jvp(lambda a: jg.scan(lambda a, _: (cube_root(a), None), a, length=2)[0], (a,), (1.0,))[1]

    assert_allclose(interpreted(jg.vmap(slope))(P), P ** (1 / 9 - 1) / 9)


def test_natively(backend):
    run = jg.jit(jg.value_and_grad(cube_root), backend)
    assert_allclose(run(1.0), [1, 1 / 3])
    with pytest.raises(ValueError, match="different signs"):
        float(run(9.0)[0])


def test_scipys_exception_can_be_caught(interpreted):
    def function(a):
        try:
            return cube_root(a)
        except ValueError:
            return -a

    run = interpreted(function)
    assert_allclose([run(1.0), run(9.0), run(1.0), run(10.0)], [1, -9, 1, -10])


def test_a_branch_that_is_not_taken_solves_nothing(interpreted):
    assert_allclose(
        interpreted(jg.vmap(jg.grad(lambda a: cube_root(a) if a < 8 else a)))(np.array([1.0, 9])), [1 / 3, 1]
    )


@pytest.mark.filterwarnings("ignore:The iteration")
@pytest.mark.parametrize(
    "function",
    [
        lambda a: so.brentq(lambda x: x - 1 + np.sign(x - a), 0, 3),
        lambda a: so.fsolve(lambda x: x * x + a, 1.0)[0],
        lambda a: so.minimize_scalar(lambda x: 9 * abs(x - a) + x * x).x,
        lambda a: so.minimize(lambda x: np.cosh(x[0] - 9 * a), [0], options={"maxiter": 1}).x[0],
    ],
    ids=["a jump", "no root", "a kink", "unfinished"],
)
def test_where_the_solver_has_no_smooth_solution_the_gradient_is_nan(function):
    assert np.isnan(jg.grad(function)(1.2))


def test_the_result_has_scipys_fields(interpreted):
    def fit(p):
        return so.least_squares(misfit, [1, 1], args=(p,))

    found, expected = interpreted(fit)(P), fit(P)
    for name in "x", "fun", "jac", "cost", "success", "status", "nfev":
        assert_allclose(found[name], expected[name], rtol=1e-5, atol=1e-7)
    assert found.message == expected.message
    with raises_here(AttributeError, "no `optimality`"):
        interpreted(lambda p: fit(p).optimality)(P)


def test_constraints_are_refused_by_name():
    with raises_here(jg.TraceError, "minimize with constraints"):
        jg.grad(lambda p: so.minimize(bowl, [0, 0], (p,), constraints={"type": "eq", "fun": np.sum}).fun)(P)


def test_a_plain_solve_is_not_stale():
    level = [8.0]
    run = jg.jit(lambda x: x * so.brentq(lambda y: y**3 - level[0], 0, 9), "numpy")
    assert_allclose(run(1.0), 2)
    level[0] = 27.0
    assert_allclose(run(1.0), 3)
