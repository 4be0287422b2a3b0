"""`solve_ivp` and `odeint` give SciPy's values, and the derivatives of the exact solution."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import eagerly, finite_differences, raises_here
from scipy import integrate, optimize
from scipy.integrate import odeint, solve_ivp

import jitgrad as jg
from jitgrad.libraries.integrate import sensitivities

RATES, START, TIMES = np.array([1.1, 0.4, 0.1, 0.4]), np.array([10.0, 5.0]), np.array([0, 0.1, 0.15, 1.0, 2.0])
TIGHT = {"rtol": 1e-7, "atol": 1e-9}
METHODS = ["RK45", "RK23", "DOP853", "Radau", "BDF", "LSODA"]


def predation(t, y, a, b, c, d):
    prey, predators = y
    return [prey * (a - b * predators) + 0.1 * np.sin(t), predators * (c * prey - d)]


@pytest.fixture(params=["forward", "adjoint"])
def equations(request, monkeypatch):
    if request.param == "adjoint":
        monkeypatch.setattr(sensitivities, "MOST_DIRECTIONS", dict.fromkeys(sensitivities.MOST_DIRECTIONS, 0))


def decay(p, method="RK45", **options):
    """From `p[2]`, the state relaxes to `p[1]` at the rate `p[0]`."""
    options = {"rtol": 1e-6, "atol": 1e-8} | options
    return solve_ivp(lambda t, y: p[0] * (p[1] - y), (0, 2), [p[2]], method, TIMES, **options).y[0]


def exact_decay(p):
    return p[1] + (p[2] - p[1]) * np.exp(-p[0] * TIMES)


@pytest.mark.parametrize(
    "options",
    [
        *({"method": method} for method in METHODS),
        {"max_step": 0.3, "first_step": 1.9, "atol": [1e-3, 1e-8], "rtol": 1e-5},
        {"method": integrate.RK23, "vectorized": True},
        {"method": "BDF", "jac": lambda t, y, a, b, c, d: [[a - b * y[1], -b * y[0]], [c * y[1], c * y[0] - d]]},
    ],
)
def test_the_steps_and_the_values_are_scipys(interpreted, options):
    def solve(rates, y0, times):
        result = solve_ivp(predation, (0, 9), y0, t_eval=times, args=tuple(rates), **options)
        return result.y, result.t, result.success, result.status, result.nfev

    for found, expected in zip(interpreted(solve)(RATES, START, 4.5 * TIMES), solve(RATES, START, 4.5 * TIMES)):
        assert_allclose(found, expected, rtol=1e-9)


@pytest.mark.parametrize("tfirst", [False, True])
def test_odeint_has_scipys_values_and_a_gradient(interpreted, tfirst):
    def loss(rates, times):
        slope = predation if tfirst else lambda y, t, *rates: predation(t, y, *rates)
        return np.log(odeint(slope, [10, 5], times, tuple(rates), tfirst=tfirst, rtol=1e-11, atol=1e-11)).sum()

    value, gradients = interpreted(jg.value_and_grad(loss, (0, 1)))(RATES, TIMES)
    assert_allclose(value, loss(RATES, TIMES), rtol=1e-12)
    assert_allclose(np.concatenate(gradients), np.concatenate(finite_differences(loss, RATES, TIMES, step=1e-4)), 1e-5)


@pytest.mark.parametrize("method", METHODS)
def test_at_an_equilibrium_the_sensitivities_still_meet_the_tolerance(equations, method):
    p, weights = np.array([3.0, 2.0, 2.0]), np.arange(1.0, 6)
    found = jg.grad(lambda p: decay(p, method) @ weights)(p)
    assert_allclose(found, jg.grad(lambda p: exact_decay(p) @ weights)(p), rtol=5e-5, atol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["RK45", "LSODA"])
@pytest.mark.parametrize(
    "derivative",
    [
        lambda f: jg.jacobian(f, mode="forward"),
        lambda f: jg.jacobian(f, mode="reverse"),
        lambda f: jg.hessian(lambda p: (f(p) ** 2).sum()),
        lambda f: lambda p: jg.vmap(jg.grad(lambda p: f(p).sum()))(np.stack([p, 2 * p])),
        lambda f: jg.grad(lambda p: jg.vmap(f)(np.stack([p, 2 * p])).sum()),
        lambda f: jg.grad(lambda p: jg.scan(lambda p, _: (f(p)[2:], None), p, length=2)[0].sum()),
    ],
    ids=["forward", "reverse", "hessian", "vmap of grad", "grad of vmap", "in a loop"],
)
def test_derivatives_of_every_kind(equations, method, derivative):
    p = np.array([0.7, 2.0, 0.5])
    found = jg.jit(derivative(lambda p: decay(p, method)), "numpy")(p)
    assert_allclose(found, derivative(exact_decay)(p), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("method", ["RK45", "Radau"])
@pytest.mark.parametrize("span", [(0.5, 2.0), (2.0, 0.5)])
def test_the_last_step_can_be_read_and_the_span_differentiated(equations, method, span):
    def last(x):
        result = solve_ivp(lambda t, y: x[2] * t * y, x[:2], [1.0, 2.0], method, **TIGHT)
        return result.y[:, -1].sum() + result.y[0][-1] + result.y.T[-1, 1] + result.y[1, 0] * result.t[-1]

    def exact(x):
        return 6 * np.exp(x[2] * (x[1] ** 2 - x[0] ** 2) / 2) + 2 * x[1]

    x = np.array([*span, 0.3])
    assert_allclose(np.hstack(jg.value_and_grad(last)(x)), np.hstack(jg.value_and_grad(exact)(x)), rtol=1e-5)


@pytest.mark.parametrize(
    "use", [lambda y: y.sum(), lambda y: np.max(y[0]), lambda y: y[0, 1], lambda y: 2 * y, lambda y: len(y[0])]
)
def test_any_other_use_of_the_steps_asks_for_t_eval(interpreted, use):
    with raises_here(jg.TraceError, "pass t_eval"):
        interpreted(lambda y0: use(solve_ivp(lambda t, y: -y, (0, 1), y0).y))(START)


@pytest.mark.parametrize("method", ["RK45", "BDF"])
def test_dense_output(interpreted, method):
    def read(rates, times):
        path = solve_ivp(predation, (0, 2), START, method, dense_output=True, args=rates).sol
        return path(times), path(0.7)

    times = np.array([1.5, 0.0, 2.0, 1.5, 0.3])
    for found, expected in zip(interpreted(read)(RATES, times), read(RATES, times)):
        assert_allclose(found, expected, rtol=1e-9)
    with pytest.raises(ValueError, match="outside t_span"):
        interpreted(read)(RATES, times + 1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("method", ["RK45", "DOP853", "odeint"])
def test_past_a_failure_all_is_nan(equations, method):
    def blows_up(a):
        if method == "odeint":
            return odeint(lambda y, t: a * y * y, 1.0, [0, 0.5, 1.5, 2])[1:, 0]
        return solve_ivp(lambda t, y: a * y * y, (0, 2), [1.0], method, [0.5, 1.5, 2]).y[0]

    assert_allclose(eagerly(blows_up)(1.0), [2, np.nan, np.nan], rtol=1e-2)
    if method != "odeint":
        assert np.isnan(jg.grad(lambda a: blows_up(a)[1])(1.0))


def test_the_result_tells_of_a_failure(interpreted):
    def solve(a):
        return solve_ivp(lambda t, y: a * y * y, (0, 2), [1.0], t_eval=[2])

    def checked(a):
        if not (result := solve(a)).success:
            raise RuntimeError(f"failed: {result.message}")
        return result["y"]

    run = interpreted(checked)
    assert_allclose(run(0.1), checked(0.1))
    with pytest.raises(RuntimeError, match="failed: Required step size"):
        run(1.0)
    result = interpreted(solve)(1.0)
    assert (result.success, result.status, str(result.message)) == (False, -1, solve(1.0).message)


def test_a_stiff_system_with_rates_of_many_sizes():
    def loss(rates, **options):
        def robertson(t, y):
            slow, fast = rates[0] * y[0] - rates[1] * y[1] * y[2], rates[2] * y[1] ** 2
            return [-slow, slow - fast, fast]

        return solve_ivp(robertson, (0, 40), [1, 0, 0], t_eval=[40], **options).y[0, 0]

    rates = np.array([0.04, 1e4, 3e7])
    tight = {"method": "LSODA", "rtol": 1e-11, "atol": 1e-14}
    (expected,) = finite_differences(lambda x: loss(rates * x, **tight), np.ones(3), step=1e-3)
    assert_allclose(jg.grad(loss)(rates, method="Radau", rtol=1e-4, atol=1e-8) * rates, expected, rtol=1e-3)


@pytest.mark.parametrize("method", ["RK45", "BDF"])
def test_a_complex_state(interpreted, method):
    def solve(z):
        return solve_ivp(lambda t, y: z * y[::-1], (0, 1), [1 + 0j, 0], method, [0.5, 1], rtol=1e-6).y

    z = np.complex128(-0.2 + 2j)
    assert_allclose(interpreted(solve)(z), solve(z), rtol=1e-9)
    found = interpreted(jg.grad(lambda z: solve(z)[0, 1].real))(z)
    assert_allclose(found, np.sinh(z).conj(), rtol=1e-4)


@pytest.mark.parametrize("method", ["RK45", "LSODA"])
def test_a_jump_that_moves_is_an_error_and_a_kink_is_not(interpreted, method):
    def last(slope):
        return interpreted(
            jg.grad(lambda a: solve_ivp(lambda t, y: slope(t, a), (0, 2), [0.0], method, **TIGHT).y[0, -1])
        )

    assert_allclose(last(lambda t, a: a if t < 0.5 else 0.0)(0.7), 0.5, rtol=1e-4)
    assert_allclose(last(lambda t, a: t if t < a else a)(0.7), 1.3, rtol=1e-4)
    with pytest.raises(jg.TraceError, match="jumps at a time that moves"):
        last(lambda t, a: 1.0 if t < a else 0.0)(0.7)


def test_it_reads_variables_and_may_fill_a_plain_array(interpreted):
    rate = jg.Variable(0.5)

    def slope(t, y):
        change = np.zeros(2)
        change[0] = -rate * y[0]
        return change

    def gradient():
        with jg.GradientTape() as tape:
            y = solve_ivp(slope, (0, 1), START, **TIGHT).y[0, -1]
        return tape.gradient(y, rate)

    assert_allclose(gradient(), -10 * np.exp(-0.5), rtol=1e-6)
    assert_allclose(interpreted(jg.grad(lambda x: x * odeint(slope, START, [0, 1], tfirst=True)[1, 0]))(1.0), 6.0653066)


def test_it_may_use_scratch_space_outside_it(interpreted):
    class Model:
        def __init__(self, rate):
            self.rate, self.change = rate, np.array([0.0, 1.0])

        def __call__(self, y, t):
            self.loss = self.rate * y[0]
            self.change[0] = -self.loss
            return self.change

    def total(rate):
        return odeint(Model(rate), START, [0, 1])[1].sum()

    assert_allclose(interpreted(jg.value_and_grad(total))(0.5), [total(0.5), -10 * np.exp(-0.5)], rtol=1e-6)


def test_it_cannot_keep_anything_between_evaluations(interpreted):
    def counted(a):
        calls = 0

        def slope(t, y):
            nonlocal calls
            calls += 1
            return -a * y

        return solve_ivp(slope, (0, 1), START).y[0, -1] * calls

    def recorded(a):
        times = []
        return solve_ivp(lambda t, y: times.append(t) or -a * y, (0, 1), START).y[0, -1] * len(times)

    def remembered(a):
        last = np.ones(2)
        return odeint(lambda y, t: np.multiply(last, a, out=last), START, [0, 1])[1]

    for function in counted, recorded:
        with raises_here(jg.TraceError, "cannot count, record or keep"):
            interpreted(function)(0.5)
    with warnings.catch_warnings(action="ignore"):
        assert np.isnan(interpreted(remembered)(0.5)).all()


def test_on_plain_values_scipy_itself_runs(interpreted):
    def function(x):
        result = solve_ivp(lambda t, y: -np.unique(y), (0, 1), [1.0], events=lambda t, y: y[0] - 0.5)
        return x * result.t_events[0].sum() * len(result.t)

    assert_allclose(interpreted(function)(2.0), function(2.0))


def test_the_end_of_a_span_can_be_searched_for():
    def fall(g, end):
        return solve_ivp(lambda t, y: [y[1], -g], (0, end), [10.0, 0.0]).y[0, -1]

    assert_allclose(jg.grad(lambda g: optimize.brentq(lambda t: fall(g, t), 0.1, 3))(5.0), -0.2, rtol=1e-5)


@pytest.mark.parametrize("terminal", [False, True])
def test_events_move_with_the_parameters(interpreted, terminal):
    def lands(t, y):
        return y[0]

    def fall(g):
        run = solve_ivp(lambda t, y: [y[1], -g], (0, 3), [10.0, 0.0], events=[lambda t, y: y[1] + g / 2, lands])
        return np.array([*run.t_events[0], *run.t_events[1], run.y_events[1][0, 1], run.t[-1], run.y[1, -1]])

    lands.terminal, both = terminal, interpreted(lambda g: (fall(g), jg.jacobian(fall)(g)))
    for g in 5.0, 9.0, 4.0:
        time = np.sqrt(20 / g)
        slopes = [0, -time / 2 / g, -time / 2]
        assert_allclose(both(g), [fall(g), slopes + (slopes[1:] if terminal else [0, -3])], atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"t_eval": [0, 3]}, "within"),
        ({"t_eval": [1, 0]}, "sorted"),
        ({"atol": -1}, "positive"),
        ({"method": "x"}, "one of"),
    ],
)
def test_scipys_errors(interpreted, options, message):
    with pytest.raises(ValueError, match=message):
        interpreted(lambda y0: solve_ivp(lambda t, y: -y, (0, 1), y0, **options).success)(START)


def test_compiled(equations):
    p = np.array([0.7, 2.0, 0.5])
    assert_allclose(jg.jit(jg.jacobian(decay), "numpy")(p), jg.jacobian(exact_decay)(p), rtol=1e-4, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["RK45", "LSODA"])
def test_natively(backend, equations, method):
    p = np.array([0.7, 2.0, 0.5])
    found = jg.jit(jg.grad(lambda p: decay(p, method, rtol=1e-4).sum()), backend)(p)
    assert_allclose(found, jg.grad(lambda p: exact_decay(p).sum())(p), rtol=1e-3)
