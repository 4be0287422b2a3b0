import traceback

import numpy as np
import pytest
from oracles import fetched, raises_here

import jitgrad as jg
from jitgrad import nn, optim
from jitgrad.errors import PACKAGE
from jitgrad.errors.tracebacks import FULL

X = np.ones((4, 3), np.float32)


def frames(caught):
    """The functions in the traceback, below the test."""
    return [(x.name, x.filename.startswith(PACKAGE)) for x in traceback.extract_tb(caught.tb)][1:]


def inner(x):
    return x.reshape(5)


def own(x):
    raise KeyError("mine")


@pytest.mark.parametrize(
    "wrap", [lambda f: jg.jit(f, "numpy"), jg.grad, jg.vmap, lambda f: optim.SGD(lr=1).minimize(f, backend="numpy")]
)
@pytest.mark.parametrize(("function", "kind"), [(inner, ValueError), (own, KeyError)])
def test_a_traceback_has_the_users_frames_alone(wrap, function, kind):
    with pytest.raises(kind) as caught:
        wrap(lambda x: function(x))(X)
    assert frames(caught) == [("<lambda>", False), (function.__name__, False)]
    assert not hasattr(caught.value, "__notes__")


def test_an_error_at_run_time_has_no_frames_of_the_backend(backend):
    with raises_here(IndexError, "index 7") as caught:
        fetched(jg.jit(lambda x, i: x[i], backend)(X, np.array(7)))
    assert backend == "cuda" or not any(ours for _, ours in frames(caught))


def test_a_fault_in_the_compiler_says_how_to_report_it(monkeypatch):
    monkeypatch.setattr("jitgrad.compiled.traces.lower", divmod)
    with pytest.raises(TypeError) as caught:
        jg.jit(np.sin, "numpy")(X)
    assert frames(caught) == []
    assert f"{FULL}=1" in caught.value.__notes__[0] and "traces.py" in caught.value.__notes__[0]
    monkeypatch.setenv(FULL, "1")
    with pytest.raises(TypeError) as caught:
        jg.jit(np.sin, "numpy")(X)
    assert ("lowered", True) in frames(caught)


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda x: x.sum().backward(), r"jg\.grad"),
        (lambda x: x.detach(), "stop_gradient"),
        (lambda x: x.view(-1), "reshape"),
        (lambda x: x.at[0].set(1), r"x\.copy\(\)"),
        (lambda x: x.size(0), r"x\.shape"),
        (lambda x: x.sum(dim=1), "axis="),
        (lambda x: nn.softmax(x, dim=1), "axis="),
        (lambda x: jg.grad(x.sum()), r"jg\.grad\(f\)\(x\)"),
        (lambda x: optim.SGD(lr=1).zero_grad(), "minimize"),
        (lambda x: nn.ReLU().cuda(), 'backend="cuda"'),
        (lambda x: nn.functional.relu(x), r"nn\.relu"),
        (lambda x: jg.random.PRNGKey(0), r"jg\.random\.seed"),
        (lambda x: jg.no_grad(), "stop_gradient"),
    ],
)
def test_a_habit_from_pytorch_or_jax_gets_advice(mistake, advice):
    with pytest.raises((TypeError, ValueError, AttributeError), match=advice):
        jg.jit(mistake, "numpy")(X)


@pytest.mark.parametrize("run", [lambda f: f, jg.grad, lambda f: jg.jit(f, "numpy")], ids=["plain", "eager", "jit"])
@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda x: x.size(0), r"x\.shape\[0\]"),
        (lambda x: x.mean(dim=1), "axis="),
        (lambda x: x.flatten(1), r"nn\.flatten\(x, 1\)"),
        (lambda x: x.flatten(0, 1), r"nn\.flatten"),
        (lambda x: x.flatten(start_dim=1), r"nn\.flatten"),
        (lambda x: x.sum().backward(), r"optimizer\.minimize"),
        (lambda x: x.topk(1), r"nn\.topk"),
        (lambda x: nn.relu(x, inplace=True), "use the result"),
    ],
)
def test_a_habit_in_a_module_gets_advice_on_plain_arrays_too(run, mistake, advice):
    model = nn.Module()
    model.forward = mistake
    with pytest.raises((TypeError, AttributeError), match=advice):
        run(lambda x: model(x))(X)


def test_the_names_that_get_advice_are_free_for_the_user():
    model, optimizer = nn.ReLU(), optim.SGD(lr=1)
    assert not hasattr(model, "cuda") and not hasattr(jg, "anything")
    model.cuda = optimizer.step = True
    assert model.cuda and optimizer.step
