import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from isolation import isolated
from oracles import assert_same, normal, raises_here

import jitgrad as jg
from jitgrad import nn, optim

X, Y = np.sin(np.arange(18, dtype=np.float32)).reshape(6, 3), np.arange(6) % 2
FIRST_FORMAT = Path(__file__).with_name("version1.safetensors")


def build(seed, backend="numpy"):
    """A run with every kind of state: statistics, moments, a schedule, accumulated gradients and random numbers."""
    jg.random.seed(seed)
    model = nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, 2))
    optimizer = optim.AdamW(model, lr=0.05, schedule=optim.CosineAnnealingLR(8), accumulate=2)
    step = optimizer.minimize(lambda: nn.cross_entropy(model(X), Y), backend=backend)
    return {"model": model, "optimizer": optimizer, "random": jg.random}, lambda n: [float(step()) for _ in range(n)]


def bits(state):
    return {(name, key): x.tobytes() for name, part in state.items() for key, x in part.state_dict().items()}


def resume(path, backend):
    state, train = build(99, backend)
    jg.load(path, into=state)
    jg.save(path, {**state, "losses": train(5)})


def test_a_run_resumes_bit_for_bit_in_the_same_step_and_in_a_new_process(backend, tmp_path):
    path, (state, train) = tmp_path / "run", build(0, backend)
    train(3)
    jg.save(path, {**state, "steps": 3})
    expected = train(5), bits(state)
    assert jg.load(path, into=state)["steps"] == 3
    assert (train(5), bits(state)) == expected
    train(1)
    isolated(resume, str(path), backend)
    assert (jg.load(path, into=state)["losses"], bits(state)) == expected


def test_a_checkpoint_of_the_first_format_opens_and_resumes(backend):
    """The file holds the run of `build(0)` after three steps, and the losses of its next five. Never rewrite it."""
    state, train = build(99, backend)
    saved = jg.load(FIRST_FORMAT, into=state)
    assert saved["notes"] == {"steps": 3, "name": "first", "shape": (3, 4), "rate": np.float32(0.05)}
    assert train(5) == pytest.approx(saved["losses"], 1e-4)


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize(
    ("spoil", "kind", "message"),
    [
        (lambda x: x.pop("random"), ValueError, re.escape("has no state['random']")),
        (lambda x: x["model"].pop("3.bias"), ValueError, r"missing keys '3\.bias'"),
        (lambda x: x["model"].update({"3.bias": np.ones(5)}), ValueError, r"3\.bias.*5"),
        (lambda x: x.update(optimizer=np.ones(2)), TypeError, re.escape("state['optimizer']")),
        (lambda x: x["random"].pop("key"), ValueError, re.escape("while loading state['random']")),
    ],
)
def test_a_part_that_does_not_fit_is_named_and_no_part_changes(tmp_path, spoil, kind, message, steps):
    other, train = build(0)
    train(3)
    saved = {name: part.state_dict() for name, part in other.items()}
    spoil(saved)
    jg.save(tmp_path / "run", saved)
    state, train = build(1)
    expected = train(steps + 2)[steps:], bits(state)
    state, train = build(1)
    train(steps)
    before = bits(state)
    with raises_here(kind, message):
        jg.load(tmp_path / "run", into=state)
    assert bits(state) == before
    assert (train(2), bits(state)) == expected


def test_variables_load_in_place_and_keys_may_be_left_out(tmp_path):
    jg.save(tmp_path / "run", {"layers": [jg.Variable(normal(2)), np.float16([3])], "epoch": 7, "other": np.ones(1)})
    first, second = jg.Variable(np.zeros(2)), jg.Variable(np.zeros(1))
    with raises_here(ValueError, r"(?s)shape is \(1,\).*state\['layers'\]\[1\]"):
        jg.load(tmp_path / "run", into={"layers": [first, jg.Variable(np.zeros(4))]})
    assert not first.numpy().any()
    assert jg.load(tmp_path / "run", into={"layers": (first, second), "epoch": 0})["epoch"] == 7
    assert_same([first.numpy(), second.numpy()], [normal(2), np.array([3.0])])


class Tally:
    def __init__(self, counts):
        self.counts = np.array(counts)

    def state_dict(self):
        return {"counts": self.counts}

    def load_state_dict(self, state):
        self.counts[:] = state["counts"]


def test_an_object_whose_state_shares_its_memory_is_put_back_too(tmp_path):
    jg.save(tmp_path / "run", [Tally([1, 2]), Tally([1, 2, 3])])
    tallies = [Tally([0, 0]), Tally([0, 0])]
    with pytest.raises(ValueError, match=r"state\[1\]"):
        jg.load(tmp_path / "run", into=tallies)
    assert tallies[0].counts.tolist() == [0, 0]


@pytest.mark.parametrize(
    ("into", "kind", "message"),
    [
        ({"x": [np.zeros(1)]}, TypeError, "cannot load into .* ndarray"),
        ({"x": [jg.Variable([0.0])] * 2}, ValueError, "not a sequence of 2"),
        ({}, TypeError, "nothing to load into"),
    ],
)
def test_a_target_that_cannot_take_values_is_refused(tmp_path, into, kind, message):
    jg.save(tmp_path / "run", {"x": [np.ones(1)]})
    with raises_here(kind, message):
        jg.load(tmp_path / "run", into=into)


def test_saving_inside_a_compiled_function_is_refused(tmp_path):
    with raises_here(jg.TraceError, "outside"):
        jg.jit(lambda: jg.save(tmp_path / "run", 1), "numpy")()


def test_loading_weights_holds_no_copy_of_the_old_ones(tmp_path):
    model, table = nn.Sequential(*(nn.Linear(300, 300) for _ in range(8))), jg.Variable(np.ones((300, 300)))
    jg.save(tmp_path / "weights", [model, table])
    tracemalloc.start()
    try:
        jg.load(tmp_path / "weights", into=[model, table])
        assert tracemalloc.get_traced_memory()[1] < 1.3 * (tmp_path / "weights").stat().st_size
    finally:
        tracemalloc.stop()


def test_a_late_refusal_or_an_interrupt_leaves_no_mixture_of_weights(tmp_path, monkeypatch):
    jg.save(tmp_path / "weights", [np.ones(2), np.ones(2), np.ones(2)])
    variables = [jg.Variable(np.zeros(2)) for _ in range(3)]
    with pytest.raises(ValueError, match="cannot assign"):
        jg.load(tmp_path / "weights", into=[*variables[:2], jg.Variable(np.zeros(2, int))])
    np.testing.assert_array_equal([x.numpy() for x in variables], 0)

    def interrupt(value):
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(variables[1], "assign", interrupt)
    with pytest.raises(KeyboardInterrupt):
        jg.load(tmp_path / "weights", into=variables)
    np.testing.assert_array_equal([x.numpy() for x in variables], 1)
