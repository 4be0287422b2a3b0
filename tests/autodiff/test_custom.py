import math

import numpy as np
import pytest
from oracles import assert_same, normal, raises_here

import jitgrad as jg


@jg.custom_gradient
def softplus(x):
    grown = np.exp(x)
    return np.log(1 + grown), lambda dy: dy * (1 - 1 / (1 + grown))


@jg.custom_gradient
def scaled_back(x, *, by=10):
    square = x * x
    return square, lambda dy: (dy * by * square,)


def test_the_backward_function_is_the_gradient_to_any_order(transform):
    def derivatives(x):
        return jg.grad(softplus)(x + 1000), jg.grad(jg.grad(softplus))(x), jg.grad(scaled_back)(x + 2, by=3)

    assert_same(transform(derivatives)(0.0), (1.0, 0.25, 12.0))
    assert softplus(0.0) == np.log(2)


def test_arguments_and_outputs_may_be_nests(transform):
    @jg.custom_gradient
    def both(pair, c, label):
        def backward(dys):
            return {"a": dys[0] + dys[1], "b": 7 * dys[0]}, None, None

        return (pair["a"] * pair["b"], pair["a"] + c, c.astype(int)), backward

    def loss(pair, c):
        return both(pair, c, "text")[0]

    assert_same(transform(jg.grad(loss, (0, 1)))({"a": 2.0, "b": 3.0}, 4.0), ({"a": 1.0, "b": 7.0}, 0.0))


def test_a_variable_may_be_an_argument(transform):
    assert_same(transform(jg.grad(scaled_back))(jg.Variable(2.0)), 40.0)


def test_the_rule_survives_loops_batching_and_checkpoints(transform):
    def looped(xs, by):
        return jg.scan(lambda total, x: (total + scaled_back(x, by=by * x), None), 0.0, xs)[0]

    def gradients(xs):
        return (
            jg.grad(looped)(xs, 10.0) / xs,
            jg.grad(lambda xs: jg.vmap(scaled_back)(xs).sum())(xs),
            jg.vmap(jg.grad(scaled_back))(xs),
            jg.grad(lambda xs: jg.checkpoint(scaled_back)(xs).sum())(xs),
        )

    xs = normal(3)
    assert_same(transform(gradients)(xs), (10 * xs**2,) * 4)


def test_eagerly_both_passes_may_leave_the_graph():
    @jg.custom_gradient
    def spectrum(x):
        return np.fft.fft(x.numpy()).real, lambda dy: np.fft.fft(dy.numpy()).real if dy.any() else dy

    assert_same(jg.grad(lambda x: spectrum(x).sum())(normal(4)), np.array([4.0, 0, 0, 0]))


def test_a_gradient_for_something_from_outside_is_an_error(transform):
    v = jg.Variable(2.0)

    def times(factor, x):
        return jg.custom_gradient(lambda x: (x * factor, lambda dy: dy * factor))(x)

    assert_same(transform(jg.grad(times, 1))(v, 3.0), 2.0)
    assert_same(transform(jg.grad(lambda x: times(jg.stop_gradient(x), x)))(3.0), 3.0)
    for factor in (v, 2.0):
        with raises_here(jg.TraceError, "from outside"):
            transform(jg.grad(times))(factor, 3.0)


@pytest.mark.parametrize(
    ("function", "kind", "message"),
    [
        (lambda a, b: a, TypeError, "pair"),
        (lambda a, b: (a, lambda dy: dy), TypeError, "each of 2 arguments"),
        (lambda a, b: (a, lambda dy: (dy.sum(), None)), ValueError, r"shape \(\) for an input of \(2,\)"),
        (lambda a, b: (a, lambda dy: (dy, dy)), TypeError, "structure"),
    ],
)
def test_a_backward_function_that_does_not_fit_is_an_error(transform, function, kind, message):
    with raises_here(kind, message):
        transform(jg.grad(lambda x: jg.custom_gradient(function)(x, [x, x]).sum()))(np.ones(2))


@jg.custom_gradient
def outside_backward(x):
    return np.exp(x.numpy()), lambda dy: dy.numpy() * np.exp(x.numpy())


@jg.custom_gradient
def outside_forward(x):
    y = np.exp(x.numpy())
    return y, lambda dy: dy * y


@jg.custom_gradient
def outside_number(x):
    y = math.exp(x.numpy().sum())
    return y + 0 * x, lambda dy: dy * y


@jg.custom_gradient
def outside_value_only(x):
    return np.exp(x.numpy()), lambda dy: dy * outside_value_only(x)


@pytest.mark.parametrize("function", [outside_backward, outside_forward, outside_number])
@pytest.mark.parametrize("x", [np.zeros(1), np.full(1, 0.3)])
def test_a_gradient_from_plain_values_refuses_higher_derivatives(function, x):
    assert_same(jg.grad(lambda x: function(x).sum())(x), np.exp(x))
    with raises_here(jg.TraceError, r"takes values with \.numpy\(\)"):
        jg.hessian(lambda x: function(x).sum())(x)


def test_forward_mode_refuses_a_gradient_that_takes_its_seed_as_a_plain_value():
    x = normal(3)
    with raises_here(jg.TraceError, r"\.numpy\(\)"):
        jg.jvp(outside_backward, (x,), (x,))
    with raises_here(jg.TraceError, r"\.numpy\(\)"):
        jg.jacobian(lambda x: np.tile(outside_backward(x), 2))(x)
    assert_same(jg.jvp(outside_forward, (x,), (x,))[1], x * np.exp(x))
    assert_same(jg.jacobian(outside_forward)(x), np.diag(np.exp(x)))


def test_a_gradient_on_traced_arrays_has_higher_derivatives_whatever_the_function_calls():
    second = jg.grad(jg.grad(outside_value_only))
    assert_same(second(np.float64(0.3)), np.exp(0.3))


def test_forward_mode_refuses_a_gradient_that_is_piecewise_constant_in_its_seed():
    signed = jg.custom_gradient(lambda x: (x, np.sign))
    with raises_here(jg.TraceError, "not linear"):
        jg.jvp(signed, (1.0,), (1.0,))
