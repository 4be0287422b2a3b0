"""`jg.callback` runs once for each call, in order, wherever it is."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import eagerly

import jitgrad as jg

X = np.array([0.3, 1.1, 2.0])


@pytest.fixture(params=["eager", "numpy"])
def interpreted(request):
    return eagerly if request.param == "eager" else lambda f: jg.jit(f, "numpy")


@jg.custom_gradient
def sine(x):
    return jg.callback(np.sin, x, x), lambda dy: dy * jg.callback(np.cos, x, x)


def test_it_takes_and_returns_nests(transform):
    def outside(nest, word, empty):
        assert type(nest["a"]) is np.ndarray and word == "word" and empty.shape == (0,)
        nest["a"] *= 2
        return {"twice": nest["a"], "rest": (int(nest["n"]) + 1, empty)}

    def function(x):
        return x, jg.callback(outside, {"twice": x, "rest": (0, x[:0])}, {"a": x, "n": 2}, "word", x[:0])

    for run in function, transform(function):
        x, found = run(X)
        assert_allclose([x, found["twice"]], [[0.3, 1.1, 2.0], 2 * X])
        assert found["rest"][0] == 3 and found["rest"][1].shape == (0,)


def test_it_takes_and_returns_complex_arrays(transform):
    def function(x):
        return jg.callback(lambda z, w: (np.sqrt(z) * w, 1j), (1j * x, 0j), x - 1 + 0j, 2j)

    found = transform(function)(X)
    assert_allclose([*found[0], found[1]], [*np.sqrt(X - 1 + 0j) * 2j, 1j])


def test_it_runs_once_for_each_call_in_order(transform):
    seen = []

    def function(x):
        jg.callback(seen.append, None, 7)
        jg.callback(seen.append, None, 7)
        for i in range(200):
            x = x + 1
            if i % 100 == 0:
                jg.callback(seen.append, None, x[0])
            jg.callback(lambda: seen.append(-1), None)
        jg.callback(seen.append, None, 8)
        return x

    function(X)
    expected, run = seen.copy(), transform(function)
    for _ in range(3):
        seen.clear()
        run(X)
        assert_allclose(seen, expected)


def scanned(x, draw):
    return jg.scan(lambda c, _: (np.sin(c * draw()), None), x, length=3)[0]


def repeated(x, draw):
    return jg.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, np.sin(c[1] * draw())), (0, x))[1]


def nested(x, draw):
    return jg.scan(lambda c, _: (jg.cond(c > -9, lambda: repeated(c, draw), lambda: c), None), x, length=1)[0]


def checkpointed(x, draw):
    return jg.checkpoint(lambda x: np.sin(np.sin(np.sin(x * draw()) * draw()) * draw()))(x)


@pytest.mark.parametrize("loop", [scanned, repeated, nested, checkpointed])
@pytest.mark.parametrize("order", [jg.grad, jg.hessian])
def test_a_gradient_that_takes_the_steps_again_reuses_the_results(interpreted, loop, order):
    numbers = itertools.count(1.0)
    run = interpreted(order(lambda x: loop(x, lambda: jg.callback(numbers.__next__, 0.0))))
    for a in 1, 4:
        assert_allclose(run(0.4), order(lambda x, a=a: np.sin(np.sin(np.sin(x * a) * (a + 1)) * (a + 2)))(0.4))
    assert next(numbers) == 7


def test_under_vmap_it_runs_for_the_examples_that_come_to_it(interpreted):
    seen = []

    def function(x):
        jg.callback(seen.append, None, -1.0)
        while x < 2:
            x = jg.callback(lambda x: seen.append(x) or x + 1, x, x)
        return x

    assert_allclose(interpreted(jg.vmap(function))(X), [2.3, 2.1, 2.0])
    assert_allclose(seen, [-1, -1, -1, 0.3, 1.1, 1.3])


def test_it_may_be_the_test_of_a_loop(interpreted):
    answers = iter([True, True, False])

    def function(x):
        while jg.callback(answers.__next__, False):
            x = x * 2
        return x

    assert_allclose(interpreted(function)(X), 4 * X)


def test_a_closure_holds_what_it_held_at_the_call(interpreted):
    def function(x):
        for i in range(3):
            y = x + 1
            x = jg.callback(lambda: y * i, x)  # noqa: B023
        return x

    assert_allclose(interpreted(function)(X), function(X))


def test_an_object_that_the_trace_has_made_is_as_it_was_at_the_call():
    class Scale:
        def apply(self, x):
            return x * self.factors["a"][0]

    def function(x):
        scale = Scale()
        scale.factors = {"a": [x[0]]}
        y = jg.callback(scale.apply, x, x)
        scale.factors["a"][0] = 5.0
        return y + jg.callback(Scale.apply, x, scale, x)

    def appends(x):
        jg.callback((seen := []).append, None, x)
        return len(seen)

    assert_allclose(jg.jit(function, "numpy")(X), function(X))
    with pytest.raises(jg.TraceError, match="changes an object that the traced code has made"):
        jg.jit(appends, "numpy")(X)


def test_it_reads_the_outside_when_it_runs_with_no_new_trace():
    scale, traces = [1.0], jg.jit(lambda x: jg.callback(outside, x, x), "numpy")

    def outside(x):
        return x * scale[0] + 0 * np.random.default_rng().random()

    program = traces.program(X)
    scale[0] = 3.0
    assert_allclose(traces(X), 3 * X)
    assert traces.program(X) is program


def test_a_call_that_needs_another_trace_runs_it_once():
    seen = []

    def function(x, n):
        jg.callback(seen.append, None, x[0])
        return str(n)

    run = jg.jit(function, "numpy")
    assert [run(X, np.int64(n)) for n in (1, 2, 1)] == ["1", "2", "1"]
    assert len(seen) == 3


def test_with_a_custom_gradient_it_works_in_both_modes_and_in_loops(interpreted):
    def function(x, sin=sine):
        return jg.scan(lambda c, _: (sin(c) * x, None), x, length=3)[0]

    for mode in jg.jacobian, lambda f: lambda x: jg.jvp(f, (x,), (x,))[1], lambda f: jg.vmap(jg.grad(f)):
        assert_allclose(interpreted(mode(function))(X), mode(lambda x: function(x, np.sin))(X))


def test_a_backward_function_may_pass_its_gradient_to_one(interpreted):
    @jg.custom_gradient
    def spread(x):
        return jg.callback(lambda x: x * X, X, x), lambda dy: jg.callback(X.dot, x, dy)

    assert_allclose(interpreted(jg.jacobian(spread))(2.0), X)


def test_without_one_a_gradient_is_an_error(interpreted):
    with pytest.raises(jg.TraceError, match=r"callback sin has no gradient.*custom_gradient.*\n.*test_callback"):
        interpreted(jg.grad(lambda x: jg.callback(np.sin, x, x).sum()))(X)
    with pytest.raises(jg.TraceError, match="callback cos has no gradient"):
        interpreted(jg.hessian(sine))(1.0)
    assert_allclose(interpreted(jg.grad(lambda x: x @ jg.callback(np.sin, x, jg.stop_gradient(x))))(X), np.sin(X))


@pytest.mark.parametrize(
    ("outside", "message"),
    [
        (np.sum, r"sum returned float64\[\], but like is float64\[3\]"),
        (np.float32, r"returned float32\[3\], but like is float64\[3\]"),
        (lambda x: None, "returned NoneType"),
    ],
)
def test_a_result_that_is_unlike_is_an_error(interpreted, outside, message):
    with pytest.raises((TypeError, ValueError), match=message):
        interpreted(lambda x: jg.callback(outside, x, x))(X)


def test_an_exception_reaches_the_caller_and_changes_no_state(backend):
    total, seen = jg.Variable(0.0), []

    def outside(x):
        seen.append(float(x))
        if x > 1:
            raise KeyError("too large")

    def function(x):
        total.assign(total + x)
        assert x > 0
        jg.callback(outside, None, x)

    run = jg.jit(function, backend)
    run(0.5)
    with pytest.raises(KeyError, match="too large"):
        run(2.0)
    with pytest.raises(AssertionError):
        run(-1.0)
    run(0.25)
    assert (total.numpy(), seen) == (0.75, [0.5, 2.0, 0.25])


def test_it_may_call_the_compiled_function_that_called_it(backend):
    def factorial(n):
        return n * jg.callback(lambda n: float(run(n - 1)) if n > 1 else 1.0, n, n)

    run = jg.jit(factorial, backend)
    assert [run(4.0), run(4.0), run(3.0)] == [24, 24, 6]


def test_it_follows_sizes_that_change_from_call_to_call(backend):
    def function(x):
        count, shape = len(x), x.shape
        mean = jg.callback(lambda x: x.sum() / count + np.ones(shape).sum(), 0.0, x)
        return jg.callback(np.cumsum, x, 2 * x) + mean + jg.callback(lambda x: 1.0 * len(x), 0.0, x[:, None][:, :0])

    def without_empty(x):
        count = len(x)
        return jg.callback(np.cumsum, x, x) + jg.callback(lambda x: x.sum() / count, 0.0, x)

    def in_a_slice(x):
        last = slice(len(x) - 2, None)
        return jg.callback(lambda x: x[last].sum(), 0.0, x)

    for each in (function, without_empty, in_a_slice):
        compiled = jg.jit(each, backend)
        for length in (5, 6, 7, 9, 6):
            assert_allclose(compiled(x := np.arange(1.0 * length)), each(x))


def test_a_result_that_fits_only_one_size_is_an_error_at_another(backend):
    compiled = jg.jit(lambda x: jg.callback(lambda x: x[:6], x, x), backend)
    compiled(np.ones(5)), compiled(np.ones(6))
    with pytest.raises(ValueError, match=r"returned float64\[6\], but like is float64\[7\]"):
        compiled(np.ones(7))
