import numpy as np
import pytest
from oracles import assert_same, raises_here

import jitgrad as jg
from jitgrad import optim


def test_the_callers_gradient_is_used_in_each_form(backend):
    a, b, frozen = jg.Variable(np.ones(2)), jg.Variable(1.0), jg.Variable(1.0, trainable=False)
    listed, named = optim.SGD([a, b, frozen], lr=1.0), optim.SGD({"b": b, "a": a}, lr=1.0)
    steps = [
        listed.minimize(lambda x: b * 2, lambda x: [x, 1.0, 1.0], backend=backend),
        named.minimize(lambda x: (b * 2, {"a": x, "b": 1.0}), jac=True, backend=backend),
        named.minimize(lambda x: ((b * 2, x), {"a": x, "b": 1.0}), jac=True, has_aux=True, backend=backend),
    ]
    x = np.array([1.0, 2.0])
    assert_same([step(x) for step in steps], [2.0, 0.0, (-2.0, x)])
    assert_same([v.numpy() for v in (a, b, frozen)], [1 - 3 * x, -2.0, 1.0])


A, B = jg.Variable(1.0), jg.Variable(2.0)


@pytest.mark.parametrize(
    ("variables", "jac", "kind", "message"),
    [
        (None, lambda: 1.0, ValueError, "give the optimizer its variables"),
        ([A, A], lambda: [1.0, 1.0], ValueError, "each once"),
        ([A, B], "2-point", TypeError, "function or True"),
        ([A, B], True, TypeError, "pair"),
        ([A, B], lambda: [1.0], ValueError, "1 gradients for 2 variables"),
        ([A, B], lambda: [1.0, np.ones(2)], ValueError, "shape"),
        ({"b": B, "a": A}, lambda: [1.0, 2.0], ValueError, "structure"),
    ],
)
def test_a_gradient_that_does_not_fit_is_an_error(variables, jac, kind, message):
    with raises_here(kind, message):
        optim.SGD(variables).minimize(lambda: A * B, jac, backend="numpy")()
