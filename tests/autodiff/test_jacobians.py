import numpy as np
import pytest
from oracles import assert_same, finite_differences, normal, raises_here

import jitgrad as jg

A, X, V = normal(4, 3), normal(3), normal(3, seed=1)


def layer(x):
    return np.tanh(A @ x)


JACOBIAN = (1 - layer(X) ** 2)[:, None] * A


def energy(x, scale=1.0):
    return scale * np.log(np.exp(A @ x).sum())


def test_products_and_matrices_match_the_formula(transform):
    def run(x, v, w):
        y, pull = jg.vjp(layer, x)
        matrices = [jg.jacobian(layer, mode=mode)(x) for mode in (None, "forward", "reverse")]
        return y, pull(w), jg.jvp(layer, (x,), (v,)), matrices

    w = normal(4)
    assert_same(transform(run)(X, V, w), (layer(X), (w @ JACOBIAN,), (layer(X), JACOBIAN @ V), [JACOBIAN] * 3))


def test_second_derivatives_agree_in_every_order_of_nesting(transform):
    def run(x, v):
        modes = ("forward", "reverse")
        nested = [jg.jacobian(jg.jacobian(energy, mode=a), mode=b)(x) for a in modes for b in modes]
        return [jg.hessian(energy)(x), *nested], jg.hvp(energy)(x, v, 2.0)

    p = np.exp(A @ X - energy(X))
    expected = A.T @ (np.diag(p) - np.outer(p, p)) @ A
    assert_same(transform(run)(X, V), ([expected] * 5, 2 * expected @ V), 1e-12)


def test_third_derivatives_match_finite_differences():
    (expected,) = finite_differences(lambda x: V @ jg.hessian(energy)(x) @ V, X)
    assert_same(V @ (V @ jg.jacobian(jg.hessian(energy))(X)), expected, 1e-7)
    jg.check_grads(energy, (X,), order=3)


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_each_output_holds_the_structure_of_the_arguments(mode):
    def function(p, k, s):
        return {"y": p["a"] * s, "z": p["b"].sum() * k}, "aux"

    a, b = np.array([1.0, 2.0]), np.ones((1, 2), np.float32)
    found, aux = jg.jacobian(function, (0, 2), has_aux=True, mode=mode)({"a": a, "b": b}, 3, 5.0)
    y = {"a": 5 * np.eye(2), "b": np.zeros((2, 1, 2), np.float32)}, a
    assert_same(found, {"y": y, "z": ({"a": np.zeros(2), "b": 3 * b}, 0.0)})
    assert aux == "aux"


def test_variables_are_differentiated_like_arrays(transform):
    w = jg.Variable(X)

    def run(v):
        return jg.jacobian(lambda _: layer(w))([w]), jg.jvp(layer, (w,), (v,))[1], jg.hvp(energy)(w, v)

    assert_same(transform(run)(V), ([JACOBIAN], JACOBIAN @ V, jg.hessian(energy)(X) @ V), 1e-12)
    jg.check_grads(lambda w, x: layer(w * x), (w, V))
    assert_same(w.numpy(), X)


def test_a_pullback_outlives_its_eager_call(transform):
    w = jg.Variable(X)
    _, pull = jg.vjp(lambda w: jg.scan(lambda c, _: (layer(w), None), np.zeros(4), length=2)[0], w)
    w.assign(0)
    assert_same(transform(jg.vmap(pull))(np.eye(4)), (JACOBIAN,))
    assert_same(pull(np.ones(4)), (JACOBIAN.sum(0),))


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_what_is_not_selected_stays_out_of_a_jacobian(transform, mode):
    def run(x):
        return [jg.jacobian(f, mode=mode)(x) for f in (lambda x: np.where(x > 0.5, np.sqrt(x), 1), np.sqrt)]

    assert_same(transform(run)(np.array([0.0, 4.0])), [np.diag([0, 0.25]), np.diag([np.inf, 0.25])])


def test_eager_code_may_branch_on_values():
    def function(x):
        return x**2 if x.sum() > 0 else -x

    assert_same(jg.jacobian(function)(np.ones(2)), 2 * np.eye(2))
    assert_same(jg.jvp(function, (-1.0,), (3.0,)), (1.0, -3.0))
    assert_same(jg.hessian(function)(1.0), 2.0)


def test_integer_results_and_unused_inputs_have_zero_derivatives():
    _, tangents, aux = jg.jvp(lambda x, y: ((x.argmax(), x * 2), y), (X, 1.0), (V, 1.0), has_aux=True)
    assert_same((tangents, aux), ((0, 2 * V), 1.0))
    assert_same(jg.vjp(lambda x, y: (x.argmax(), x * 2), X, 1.0)[1]((0, V)), (2 * V, 0.0))


@jg.custom_gradient
def doubled(x):
    return x, lambda dy: 2 * dy


@jg.custom_gradient
def clipped(x):
    return x, lambda dy: np.clip(dy, -0.5, 0.5)


def test_forward_mode_follows_a_linear_custom_gradient():
    assert_same(jg.jvp(doubled, (X,), (V,))[1], 2 * V)


def test_a_pullback_keeps_what_a_custom_gradient_reads(transform):
    square = jg.custom_gradient(lambda x: (x * x, lambda dy: 2 * x * dy))
    _, pull = jg.vjp(square, X)
    assert_same([pull(V), transform(pull)(V)], [(2 * X * V,)] * 2)


def test_a_pullback_keeps_a_large_array_as_it_was():
    x = np.ones(600_000)
    _, pull = jg.vjp(lambda x: x @ x, x)
    x[:] = 5
    assert pull(1.0)[0].max() == 2


def test_a_jacobian_takes_reverse_mode_past_a_rule_that_is_not_linear():
    assert_same(jg.jacobian(lambda x: clipped(x * np.ones(2)))(1.0), np.full(2, 0.5))


@pytest.mark.parametrize(
    ("kind", "message", "call"),
    [
        (TypeError, "tuple of primals", lambda: jg.jvp(layer, X, V)),
        (TypeError, "must have the structure", lambda: jg.jvp(layer, (X,), (V, V))),
        (ValueError, r"tangent of shape \(4,\)", lambda: jg.jvp(layer, (X,), (A[:, 0],))),
        (ValueError, r"cotangent of shape \(3,\)", lambda: jg.vjp(layer, X)[1](V)),
        (TypeError, "only floating-point", lambda: jg.vjp(np.sin, 1)),
        (TypeError, "only floating-point", lambda: jg.jacobian(np.argmax)(X)),
        (TypeError, "argnums has 1", lambda: jg.jacobian(layer, 1)(X)),
        (TypeError, "a pair", lambda: jg.vjp(layer, X, has_aux=True)),
        (ValueError, "mode must be", lambda: jg.jacobian(layer, mode="central")),
        (jg.TraceError, "not linear", lambda: jg.jvp(clipped, (X,), (V,))),
        (jg.TraceError, "kept after", lambda: jg.jit(lambda x: jg.vjp(np.sin, x)[1], backend="numpy")(X)(V)),
    ],
)
def test_misuse_is_an_error_that_names_the_line(kind, message, call):
    with raises_here(kind, message):
        call()
