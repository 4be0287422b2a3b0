import copy
import inspect
import pickle

import numpy as np
import pytest
from isolation import finish, python

import jitgrad as jg
from jitgrad import nn, optim

X = np.array([1.0, 2.0])


def energy(x):
    """Of a position."""
    return np.sum(x**3)


@jg.jit(backend="numpy")
@jg.grad
def force(x):
    return np.sum(x**3)


@jg.vmap
def cubes(x):
    return x**3


MADE = {
    "grad": jg.grad(energy),
    "value_and_grad": jg.jit(jg.value_and_grad(energy, argnums=(0,)), backend="numpy"),
    "vmap": jg.vmap(jg.grad(energy)),
    "jacobian": jg.jacobian(force),
    "hessian": jg.hessian(energy),
    "hvp": jg.hvp(energy),
    "checkpoint": jg.checkpoint(energy),
    "stacked decorators": force,
    "decorator": cubes,
}


@pytest.mark.parametrize("library", ["pickle", "cloudpickle"])
@pytest.mark.parametrize("name", MADE)
def test_every_transform_can_be_pickled(library, name):
    function, arguments = MADE[name], (X, X) if name == "hvp" else (X,)
    restored = pickle.loads(pytest.importorskip(library).dumps(function))
    np.testing.assert_equal(restored(*arguments), function(*arguments))
    assert (restored is function) == ("decorator" in name)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(np.ones(2))
        self.step = optim.SGD([self.weight], lr=0.25).minimize(self.forward, backend="numpy")

    def forward(self, x):
        return (self.weight * x).sum()


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_step_trains_a_copy_of_the_model_that_holds_it(copied):
    model = Model()
    assert model.step(X) == 3
    step = copied(model.step)
    assert [step(X), step(X), model.step(X)] == [1.75, 0.5, 1.75]


def test_a_transform_looks_like_its_function_and_binds_as_it_would():
    class Holder:
        gradient = jg.grad(lambda self, x: np.sum(x * x), argnums=1)
        of_module = jg.grad(Model())

    assert (jg.grad(energy).__name__, jg.grad(energy).__doc__) == ("energy", "Of a position.")
    assert inspect.signature(jg.grad(energy)) == inspect.signature(energy)
    assert Holder().gradient(X).tolist() == [2, 4] and Holder().of_module(X).tolist() == [1, 1]


SCRIPT = """
import multiprocessing
import joblib, numpy as np, jitgrad as jg

@jg.jit(backend="numpy")
@jg.grad
def slope(x, depth=1):
    return x**3 if depth == 0 else x * slope(x, 0)

if __name__ == "__main__":
    functions = slope, jg.grad(slope), jg.jit(jg.grad(lambda x: x**3), "numpy")
    print(*joblib.Parallel(2)(joblib.delayed(function)(2.0) for function in functions))
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(*(pool.apply(function, (2.0,)) for function in functions[:2]))
"""


def test_the_functions_of_a_script_can_be_sent_to_workers(tmp_path):
    pytest.importorskip("joblib")
    (tmp_path / "script.py").write_text(SCRIPT)
    assert finish(python(str(tmp_path / "script.py"))).split() == ["36.0", "36.0", "12.0", "36.0", "36.0"]
