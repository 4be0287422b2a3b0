import types
import warnings

import numpy as np
import pytest

import jitgrad as jg
from jitgrad import nn, optim

X = np.ones(3)
RATE = 0


def warned(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for i in range(30):
            call(i)
    assert all(x.filename == __file__ and x.category is RuntimeWarning for x in caught)
    return [str(x.message) for x in caught]


def scaled(x, step=0, options=None):
    return x * len([0] * step + [0] * len(x))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (
            lambda f, i: f(X, i),
            f"`step` changed from 7 to 8: Python needs the size as a plain number at {__file__}",
        ),
        (lambda f, i: f(X[: 2 + i % 2], step=i), "the argument `step` changed"),
        (lambda f, i: f(np.ones(i + 1)), "the argument `x` changed from float64[8] to float64[9]: Python needs"),
        (lambda f, i: f(X, 0, {"a": 1, "name": str(i)}), "the argument `options['name']` changed from '7' to '8'"),
        (lambda f, i: f(X, 0, lambda: i), "the argument `options` changed from <function"),
        (lambda f, i: f(X, 0, [X] * (i + 1)), "the argument `options` changed its structure"),
    ],
)
def test_an_argument_that_keeps_changing_is_named_once(call, cause):
    function = jg.jit(scaled, "numpy")
    (message,) = warned(lambda i: call(function, i))
    assert message.startswith("`scaled` has been traced again 8 times")
    assert cause in message


@pytest.mark.parametrize("name", ["RATE", "level", "config.rates[1]", "table"])
def test_an_outside_value_that_keeps_changing_is_named_once(name, monkeypatch):
    level, config, table = 0, types.SimpleNamespace(rates=[0, 0]), np.ones(3)
    function = jg.jit(lambda x: x * RATE * level * config.rates[1] * (table / table.sum()), "numpy")

    def call(i):
        nonlocal level
        level, config.rates[1], table[0] = (i * (name == x) for x in ("level", "config.rates[1]", "table"))
        monkeypatch.setitem(globals(), "RATE", i * (name == "RATE"))
        function(X)

    (message,) = warned(call)
    assert f"`{name}`, which it reads from outside, changed" in message


def test_a_step_names_the_arguments_of_its_loss():
    w = jg.Variable(1.0)

    def loss(x, epoch):
        return (w * x).sum() / len(str(epoch))

    step = optim.SGD([w], 0.1).minimize(loss, backend="numpy")
    (message,) = warned(lambda i: step(X, i))
    assert "`loss`" in message and "`epoch`" in message


def test_short_batches_and_modes_draw_no_warning():
    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout())
    function = jg.jit(lambda x, scale: model(x).mean() * scale, "numpy")

    def epoch(i):
        for training in (True, False):
            model.train(training)
            for size in (32, 32, 11, 64, 5, 7):
                function(np.ones((size, 2)), i / 2)

    assert not warned(epoch)
