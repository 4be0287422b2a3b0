import numpy as np
import pytest
from oracles import assert_same, normal, raises_here

import jitgrad as jg
from jitgrad import nn, optim

X, Y = normal(30, 4), np.arange(30) % 3
TIGHT = {"gtol": 1e-10, "ftol": 0}


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-6), ("float32", 3e-3)])
def test_a_module_reaches_pytorchs_solution(torch, backend, dtype, tolerance):
    theirs, ours = torch.nn.Linear(4, 3).double(), nn.Linear(4, 3, dtype=dtype)
    reference = torch.optim.LBFGS(
        theirs.parameters(), max_iter=200, tolerance_grad=1e-12, tolerance_change=0, line_search_fn="strong_wolfe"
    )

    def loss(functions, model, x, y):
        return functions.cross_entropy(model(x), y) + 0.05 * sum((p**2).sum() for p in model.parameters())

    def closure():
        reference.zero_grad()
        (value := loss(torch.nn.functional, theirs, torch.tensor(X), torch.tensor(Y))).backward()
        return value

    reference.step(closure)
    result = optim.lbfgs(ours, lambda x, y: loss(nn, ours, x, y), X, Y, backend=backend, **TIGHT)
    assert_same(ours.state_dict(), {k: x.numpy().astype(dtype) for k, x in theirs.state_dict().items()}, tolerance)
    assert result.fun == pytest.approx(loss(nn, ours, X, Y), 1e-5)


def test_frozen_unused_tied_and_complex_variables():
    free, frozen, unused, z = jg.Variable(0.0), jg.Variable(2.0, False), jg.Variable(np.ones(2)), jg.Variable(0j)
    variables = {"a": [free, frozen, free], "b": unused, "c": z}
    result = optim.lbfgs(variables, lambda: (free - frozen) ** 2 + abs(z - (1 + 3j)) ** 2, backend="numpy", **TIGHT)
    assert result.x.shape == (5,)
    assert [free.item(), frozen.item(), *unused.numpy(), z.item()] == pytest.approx([2, 2, 1, 1, 1 + 3j])


def test_an_interrupt_leaves_the_best_values_and_no_trial():
    v, seen = jg.Variable(0.1), []

    def note(x):
        seen.append(float(x))
        if len(seen) == 3:
            raise KeyboardInterrupt
        return x

    def loss():
        jg.callback(note, np.zeros(()), jg.stop_gradient(v))
        return v**2

    with pytest.raises(KeyboardInterrupt):
        optim.lbfgs(v, loss, backend="numpy")
    assert seen[1] == pytest.approx(-0.9) and v.item() == 0.1


def test_a_misuse_is_named():
    v = jg.Variable(1.0)
    with raises_here(TypeError, r"takes \(variables, loss"):
        optim.lbfgs(np.sum, v)
    with raises_here(ValueError, "depends on none"):
        optim.lbfgs(v, np.sum, X, backend="numpy")
    with raises_here(ValueError, "at least one trainable"):
        optim.lbfgs(jg.Variable(1.0, False), np.sum, X)
    with raises_here(AttributeError, r"optim\.lbfgs"):
        optim.LBFGS([v])
