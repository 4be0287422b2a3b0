import json

import numpy as np
import pytest
from oracles import normal, raises_here

import jitgrad as jg
from jitgrad import optim


class Run:
    """Three Variables of one shape, of which the first is frozen for two steps."""

    def __init__(self, backend="numpy", given=list, name="AdamW", size=3, **options):
        self.variables = [jg.Variable(normal(size, seed=i)) for i in range(3)]
        options = {"lr": 0.1, "accumulate": 2, "clip_norm": 1.0, "schedule": optim.WarmupCosineLR(2, 9)} | options
        self.optimizer = getattr(optim, name)(given(self.variables), **options)
        self.step = self.optimizer.minimize(self.loss, backend=backend)

    def loss(self, x):
        return sum(np.sin(v * x).sum() for v in self.variables)

    def train(self, start, stop):
        for number in range(start, stop):
            self.variables[0].trainable = number >= 2
            self.step(1.0 + number)
        return self

    def saved(self):
        return [v.numpy() for v in self.variables], self.optimizer.state_dict()

    def load(self, values, state):
        for variable, value in zip(self.variables, values):
            variable.assign(value)
        self.optimizer.load_state_dict(state)
        return self


def grouped(variables):
    return [{"params": variables[:2]}, {"params": variables[2], "lr": 0.3, "weight_decay": 0}]


def assert_resumes(backend, given, warm, accumulate):
    first = Run(backend, given, accumulate=accumulate).train(0, 5)
    first.optimizer.param_groups[0].update(lr=0.05, betas=(0.8, 0.9))
    saved = first.saved()
    second = Run(backend, given, accumulate=accumulate).train(2, 5 if warm else 2).load(*saved)
    np.testing.assert_equal(second.train(5, 10).saved()[0], first.train(5, 10).saved()[0])


@pytest.mark.parametrize("given", [list, grouped, set, lambda _: None], ids=["list", "groups", "set", "none"])
@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_training_resumes_bit_for_bit(given, warm, accumulate):
    assert_resumes("numpy", given, warm, accumulate)


def test_training_resumes_on_every_backend(backend):
    assert_resumes(backend, list, warm=True, accumulate=2)


@pytest.mark.parametrize("given", [list, lambda _: None], ids=["list", "none"])
def test_a_state_is_independent_and_passes_through_a_fresh_optimizer(given):
    run = Run(given=given).train(0, 3)
    state, again = run.saved()[1], run.saved()[1]
    fresh = Run(given=given).optimizer
    fresh.load_state_dict(state)
    for array in (*state.values(), *fresh.state_dict().values()):
        array[...] = 0
    np.testing.assert_equal([fresh.state_dict(), run.saved()[1]], [again, again])


@pytest.mark.parametrize("given", [list, lambda _: None], ids=["list", "none"])
def test_going_back_needs_no_new_trace(backend, given):
    run = Run(backend, given, "Adagrad", initial_accumulator_value=2.0, lr_decay=0.1)
    start = run.saved()
    middle, end, program = run.train(2, 5).saved(), run.train(5, 8).saved(), run.step.program(1.0)
    np.testing.assert_equal(run.load(*start).train(2, 8).saved(), end)
    run.optimizer.load_state_dict(middle[1])  # ahead of the model
    for variable, value in zip(run.variables, middle[0]):
        variable.assign(value)
    np.testing.assert_equal(run.train(5, 8).saved(), end)
    assert run.step.program(1.0) is program


def test_the_first_format_is_read_and_written():
    form = {"dtype": "float32", "shape": [2]}
    options = {"dampening": 0.0, "maximize": False, "momentum": 0.5, "nesterov": False, "weight_decay": 0.0}
    layout = {
        "attributes": {},
        "groups": [{"options": {}, "size": 1}],
        "kind": "SGD",
        "options": options,
        "variables": [{"checksum": None, **form, "slots": {"momentum_buffer": form}}],
        "version": 1,
    }
    state = {
        "layout": np.frombuffer(json.dumps(layout, sort_keys=True).encode(), np.uint8),
        "state.0.momentum_buffer": np.float32([2, 4]),
        "param_groups.0.lr": np.array(2.0),
        "steps": np.array([0]),
        "schedule.position": np.array(0),
        "accumulation.batches": np.array(0),
        "accumulation.gradients": np.array([0]),
    }
    v = jg.Variable(np.zeros(2, np.float32))
    optimizer = optim.SGD([v])
    optimizer.load_state_dict(state)
    np.testing.assert_equal(optimizer.state_dict(), state)
    optimizer.apply_gradients([(np.ones(2), v)])
    assert v.tolist() == [-4, -6]


def test_every_missing_or_misshapen_entry_is_named_and_changes_nothing():
    state, run = Run().train(0, 5).saved()[1], Run().train(2, 4)
    before = run.saved()
    for key in state:
        with raises_here(ValueError, f"missing the key '{key}'"):
            run.optimizer.load_state_dict({other: x for other, x in state.items() if other != key})
        with raises_here(ValueError, f"'{key}'"):
            run.optimizer.load_state_dict(state | {key: np.zeros(7, state[key].dtype)})
    with raises_here(ValueError, "unexpected key 'extra'"):
        run.optimizer.load_state_dict(state | {"extra": np.zeros(1)})
    np.testing.assert_equal(run.saved(), before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "Adam"}, "AdamW, not Adam"),
        ({"size": 4}, r"'state\.0\..*\[3\].*\[4\]"),
        ({"given": grouped}, r"groups of \[3\].*\[2, 1\]"),
        ({"given": lambda _: None}, "give it its variables"),
        ({"accumulate": 1}, "accumulate=1"),
    ],
)
def test_the_state_of_another_setup_is_refused(options, message):
    state, run = Run().train(0, 5).saved()[1], Run(**options).train(2, 4)
    before = run.saved()
    with raises_here(ValueError, message):
        run.optimizer.load_state_dict(state)
    np.testing.assert_equal(run.saved(), before)


def test_unlisted_variables_never_take_the_state_of_others():
    state, run = Run(given=lambda _: None).train(0, 5).saved()[1], Run(given=lambda _: None)
    run.optimizer.load_state_dict(state)
    with raises_here(ValueError, "load the model's state first"):
        run.train(5, 6)


def test_the_variables_of_a_subclass_are_stored():
    class Counting(optim.Optimizer):
        def __init__(self):
            super().__init__()
            self.total = jg.Variable(0.0, trainable=False)

    first, second = Counting(), Counting()
    first.total.assign(3)
    second.load_state_dict(first.state_dict())
    assert second.total.item() == 3


@pytest.mark.parametrize(("slope", "message"), [(1, "has changed since the save"), (0, "same value as another")])
def test_a_doubtful_match_by_value_is_an_error(slope, message):
    a, b = jg.Variable(np.zeros(2)), jg.Variable(np.zeros(2))
    first, second = optim.Adam(lr=slope), optim.Adam()
    first.minimize(lambda: a.sum() - b.sum(), backend="numpy")()
    second.load_state_dict(first.state_dict())
    a.assign(0)
    with pytest.raises(ValueError, match=message):
        second.minimize(lambda: (a + b).sum() if slope else b.sum(), backend="numpy")()
