import numpy as np
import pytest
from oracles import normal, raises_here

import jitgrad as jg


def square(backward):
    return jg.custom_gradient(lambda x: (x * x, lambda dy: dy * backward(x)))


def test_right_gradients_pass_for_nests_of_any_leaves():
    def function(p, power, name):
        return {name: np.sin(p["x"])[p["index"]] ** power * p["scale"], "count": p["index"].sum()}

    p = {"x": normal(3, dtype=np.float32), "index": np.array([0, 2]), "scale": 2.0}
    jg.check_grads(function, (p, 3, "y"))
    jg.check_grads(lambda w: np.tanh(w).sum(), (jg.Variable(normal(20, dtype=np.float32)),))
    jg.check_grads(jg.jit(lambda x: x * 0 + 1e6, backend="numpy"), (1.0,))


@pytest.mark.parametrize("mode", ["forward", "reverse"])
@pytest.mark.parametrize("factor", [2.002, np.nan])
def test_a_wrong_gradient_is_named(mode, factor):
    wrong = square(lambda x: factor * x)
    with raises_here(AssertionError, rf"{mode} derivative for args\[1\]\['w'\]"):
        jg.check_grads(lambda x, p: x * wrong(p["w"]), (1.0, {"w": normal(5)}), modes=[mode])


def test_a_gradient_can_be_right_and_its_derivative_wrong():
    frozen = square(lambda x: 2 * jg.stop_gradient(x))
    jg.check_grads(frozen, (normal(3),), order=1)
    with raises_here(AssertionError, "reverse-over-reverse"):
        jg.check_grads(frozen, (normal(3),), modes=["reverse"])


@pytest.mark.parametrize(
    ("kind", "message", "call"),
    [
        (TypeError, "tuple of arguments", lambda: jg.check_grads(np.sin, np.ones(2))),
        (TypeError, "no floating-point argument", lambda: jg.check_grads(np.sin, (1,))),
        (TypeError, "no floating-point result", lambda: jg.check_grads(np.argmax, (np.ones(2),))),
        (ValueError, "modes some of", lambda: jg.check_grads(np.sin, (1.0,), modes=["rev"])),
        (jg.TraceError, "needs values", lambda: jg.grad(lambda x: jg.check_grads(np.sin, (x,)))(1.0)),
    ],
)
def test_a_check_that_would_check_nothing_is_an_error(kind, message, call):
    with raises_here(kind, message):
        call()
