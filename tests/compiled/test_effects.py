"""What a compiled function changes or prints, it does on every call, with that call's values."""

import collections
import contextlib
import copy
import dataclasses
import functools
import io
import logging
import sys
import types
import warnings

import numpy as np
import pytest
from oracles import assert_same, normal, raises_here, traces_of

import jitgrad as jg
from jitgrad import nn, optim

INPUTS = [normal(3, seed=seed) for seed in range(7)]
CALLS = 0


@dataclasses.dataclass
class Entry:
    loss: float
    note: str = "a"


class State:
    shared = 0

    def __init__(self):
        self.count, self.total, self.h, self.last, self.pair = 0, 0.0, np.zeros(3), None, (np.zeros(3), 1.0)
        self.log, self.table, self.recent = [], {"n": 0}, collections.deque(maxlen=2)
        self.counts, self.window, self.first = collections.Counter(), [0.0, 0.0], True
        self.best = np.float64(0)

    @functools.cached_property
    def weights(self):
        return np.arange(3.0)


def plain(value):
    """A form that tells types apart, and that `assert_equal` can compare."""
    if isinstance(value, dict):
        return {key: plain(x) for key, x in value.items()}
    if isinstance(value, list | tuple | collections.deque):
        return type(value), list(map(plain, value))
    if hasattr(value, "__dict__"):
        return type(value), plain(vars(value))
    return type(value), np.round(value, 9) if isinstance(value, float | np.ndarray) else value


def counts(s, x):
    s.count += 1
    s.table["n"] += 2
    s.total += x.sum()
    return x


def logs(s, x):
    s.log.append((x * x).sum())
    s.log.extend([float(x[0]), Entry(x[1]), {"x": x.copy()}, np.zeros(2), f"{x[2]:.2f}"])
    s.log += [1]
    s.recent.append(x[0])
    return x


def remembers(s, x):
    s.last = s.table["last"] = np.tanh(x)
    s.table.update(top=x.max(), name="a")
    return s.last * 2


def fills_an_entry_later(s, x):
    s.log.append(entry := {})
    entry["y"] = y = np.zeros(3)
    y[1] = x[0]
    return x


def recurs(s, x):
    s.h = np.tanh(s.h + x)
    return s.h


def recurs_in_a_pair(s, x):
    h, c = s.pair
    s.pair = h * c + x, c * 0.5
    return h


def uses_its_count(s, x):
    s.count += 1
    return x / s.count


def counts_the_long_way(s, x):
    s.count = s.count + 1
    s.counts["calls"] += 1
    return x * 0.5**s.count


def logs_now_and_then(s, x):
    s.count += 1
    if s.count % 3 == 0:
        s.log.append((s.count, x[0]))
    return x


def keeps_the_best(s, x):
    if x[0] > s.best:
        s.best, s.h = x[0], x.copy()
    return x


def slides_a_window(s, x):
    s.window.append(x[0])
    s.window.pop(0)
    return sum(s.window)


def starts_once(s, x):
    if s.first:
        s.first, x = False, x * 2
    return x


def fills_caches(s, x):
    if len(x) not in s.table:
        s.table[len(x)] = np.linspace(0, 1, len(x))
    if s.last is None:
        s.last = s.table.setdefault("eye", np.eye(3))
    return s.last @ x * s.table[len(x)] * s.weights


def counts_in_a_long_loop(s, x):
    for _ in range(200):
        x = np.sin(x) + 1
        s.count += 1
        s.last = x
        s.log.append(x[0])
    return x


def counts_in_a_side(s, x):
    if x[0] > 0:
        s.count += 1
    return x


def is_traced_twice_over(s, x):
    s.count += 1
    s.log.append(1)
    return (x if x[0] > -9 else x[:2]).sum()


@pytest.mark.parametrize(
    ("function", "most_traces"),
    [
        *((x, 1) for x in (counts, logs, remembers, fills_an_entry_later, recurs, recurs_in_a_pair, uses_its_count)),
        *((x, 1) for x in (counts_in_a_side, is_traced_twice_over)),
        *((x, 2) for x in (logs_now_and_then, keeps_the_best, starts_once, fills_caches, counts_the_long_way)),
        *((x, 3) for x in (slides_a_window, counts_in_a_long_loop)),
    ],
)
def test_effects_happen_on_every_call_as_in_python(backend, function, most_traces):
    state, expected = State(), State()
    traces = traces_of(compiled := jg.jit(lambda x: function(state, x), backend))
    compiled.compile(INPUTS[0])
    np.testing.assert_equal(plain(state), plain(expected))
    for x in INPUTS:
        assert_same(compiled(x), function(expected, x), 1e-12)
        np.testing.assert_equal(plain(state), plain(expected))
    assert len(traces) <= most_traces


@pytest.mark.parametrize("function", [counts, logs, remembers, fills_an_entry_later, recurs, recurs_in_a_pair])
def test_eager_code_leaves_values_behind(function):
    state, expected = State(), State()
    for x in INPUTS[:3]:
        assert_same(jg.value_and_grad(lambda x: function(state, x).sum())(x)[0], function(expected, x).sum(), 1e-12)
        np.testing.assert_equal(plain(state), plain(expected))


def test_containers_that_are_passed_change_as_in_python(backend):
    def function(layers, entry, x):
        layers.reverse()
        layers[0]["seen"] = entry.loss = x
        entry.note = layers[0].pop("w").sum()
        return x * 2

    compiled = jg.jit(function, backend)
    for x in INPUTS[:3]:
        found, expected = ([[{"w": x + 1}, {"w": x + 2}], Entry(x + 3), x] for _ in range(2))
        compiled(*found), function(*expected)
        np.testing.assert_equal(plain(found), plain(expected))
        assert found[1].loss is x


def test_globals_closures_and_classes_count_calls(backend, monkeypatch):
    calls, kind = 0, type("Own", (State,), {"shared": 0})
    monkeypatch.setitem(globals(), "CALLS", 2**70)

    def function(x):
        global CALLS
        nonlocal calls
        CALLS += 1
        calls += 2
        kind.shared += 3
        return x.sum()

    traces = traces_of(compiled := jg.jit(jg.grad(function), backend))
    for x in INPUTS[:3]:
        compiled(x)
    assert (CALLS, calls, kind.shared, len(traces)) == (2**70 + 3, 6, 9, 1)


def test_state_that_the_caller_resets_is_used(backend):
    state = State()
    traces = traces_of(compiled := jg.jit(lambda x: uses_its_count(state, recurs(state, x)), backend))
    for state.count, state.h in [(0, np.ones(3)), (9, np.zeros(3)), (9.5, np.zeros((2, 3))), (2**80, np.ones(3))]:
        expected = copy.deepcopy(state)
        assert_same(compiled(INPUTS[0]), uses_its_count(expected, recurs(expected, INPUTS[0])), 1e-12)
        np.testing.assert_equal(plain(state), plain(expected))
    assert len(traces) == 3


def test_state_whose_value_python_needs_goes_on_changing():
    state, names = State(), "abc"

    def function(x):
        state.count += 1
        state.total += 0.5
        return x * ord(names[state.count % 3]) * len(state.total.hex())

    compiled = jg.jit(function, "numpy")
    with warnings.catch_warnings(action="ignore"):
        assert [compiled(1.0) for _ in range(4)] == [20 * ord(x) for x in "bcab"]


def test_a_list_that_is_read_as_it_grows_is_right_and_warns():
    history = []
    compiled = jg.jit(lambda x: history.append(x) or sum(history), "numpy")
    with pytest.warns(RuntimeWarning, match="changes `history`"):
        assert [compiled(x) for x in (1.0, 2.0, 3.0)] == [1, 3, 6]


def test_a_failed_call_changes_nothing(backend):
    state = State()

    def function(x, i):
        counts(state, logs(state, recurs(state, x)))
        if x[0] > 5:
            raise ValueError(f"{x[0]:.1f} is too large")
        return x[i]

    compiled = jg.jit(function, backend)
    compiled(INPUTS[0], np.int64(0))
    before = copy.deepcopy(plain(state))
    with pytest.raises(IndexError):
        compiled(INPUTS[0], np.int64(3))
    with pytest.raises(ValueError, match=r"9\.0 is too large"):
        compiled(np.full(3, 9.0), np.int64(0))
    np.testing.assert_equal(plain(state), before)


def prints(s, x):
    loss = (x * x).sum()
    s.count += 1
    print(loss.round(6), x.round(3), [x[0] > 0], sep=" | ")
    print(f"step {s.count:3d}: {loss:.3f}", "%.2f and %d" % (loss, s.count), "{:.1e}".format(loss))  # noqa: UP031, UP032
    message = "loss " + str(loss.round(2))
    message += f" {s.count!r}"
    print(message, file=sys.stderr)
    sys.stdout.write(", ".join([f"{x[0]:.1f}", "end\n"]))
    y = np.zeros(2)
    print(y)
    y[0] = x[0].round(2)
    print(y)
    return loss


def prints_in_a_long_loop(s, x):
    for i in range(300):
        x = np.sin(x) + 1
        print(i, f"{x[0]:.4f}")
        if i % 100 == 0:
            print("checkpoint")
        if x[1] > 1.935:
            print(f"high at {i}")
        else:
            print("low", x[1].round(3))
    return x


@pytest.mark.parametrize("function", [prints, prints_in_a_long_loop])
def test_print_shows_each_calls_values(backend, capsys, function):
    state, expected = State(), State()
    traces = traces_of(compiled := jg.jit(lambda x: function(state, x), backend))
    assert len(str(compiled.program(INPUTS[0])).splitlines()) < 400
    assert capsys.readouterr() == ("", "")
    for x in INPUTS[:3]:
        compiled(x)
        found = capsys.readouterr()
        function(expected, x)
        assert found == capsys.readouterr()
    assert len(traces) == 1


def test_text_that_python_uses_is_that_of_the_call(backend):
    def function(x):
        with contextlib.redirect_stdout(io.StringIO()) as collected:
            print(x)
        return x * len(f"{x:.0f}") + {"1.0": 5}.get(str(x), 0), f"{x:.1f}", collected.getvalue()

    compiled = jg.jit(function, backend)
    assert [compiled(x) for x in (1.0, 20.0, 1.0)] == [function(x) for x in (1.0, 20.0, 1.0)]


def test_what_is_printed_before_an_exception_is_shown(capsys):
    def function(x):
        print(x.shape, x * 2)
        return x @ np.ones(5)

    with pytest.raises(ValueError, match="5"):
        jg.jit(function, "numpy")(np.ones(2))
    assert capsys.readouterr().out == "(2,) [2. 2.]\n"


def checked(x):
    if x > 0:
        warnings.warn("positive", RuntimeWarning, stacklevel=1)
    return x * x


@pytest.mark.parametrize("over", [jg.vmap(checked), lambda x: jg.scan(lambda c, y: (c, checked(y)), 0.0, x)[1]])
def test_a_body_warns_for_each_example_or_step_that_comes_to_the_warning(transform, over):
    gradient = transform(jg.grad(lambda x: over(x).sum()))
    for x in np.array([[-1.0, -2, -3], [1, -2, 3], [-1, 2, -3]]):
        with warnings.catch_warnings(record=True, action="always") as shown:
            assert_same(gradient(x), 2 * x)
        assert [(str(y.message), y.filename) for y in shown] == [("positive", __file__)] * sum(x > 0)


def test_warnings_and_logs_come_on_every_call_from_their_own_lines(backend, caplog):
    logger = logging.getLogger("model")

    def function(x):
        logger.info("x is %.1f", x)
        logging.getLogger("model").debug(f"{x}")
        with warnings.catch_warnings(action="ignore"):
            warnings.warn("hidden", stacklevel=1)
        if x > 1:
            warnings.warn(f"{x} is large", UserWarning, stacklevel=1)
        return x

    def shown(call):
        caplog.clear()
        with warnings.catch_warnings(record=True, action="always") as found, caplog.at_level(logging.INFO):
            [call(x) for x in (0.0, 2.0, 3.0, 1.0)]
        logs = [(x.getMessage(), x.pathname, x.lineno, x.funcName) for x in caplog.records]
        return logs, [(str(x.message), x.category, x.filename, x.lineno) for x in found]

    traces = traces_of(compiled := jg.jit(function, backend))
    assert shown(compiled) == shown(function)
    assert len(traces) == 1


def test_a_body_that_has_no_values_cannot_show_or_keep_them():
    kept = []
    with raises_here(jg.TraceError, "no values to show"):
        jg.jit(jg.vmap(lambda x: print(x) or x), "numpy")(INPUTS[0])
    with raises_here(jg.TraceError, "kept after"):
        jg.jit(jg.vmap(lambda x: kept.append(x) or x), "numpy")(INPUTS[0])
    assert not kept


def test_a_model_keeps_its_activations_and_its_losses_as_it_trains(backend):
    class Model(nn.Linear):
        def __init__(self):
            super().__init__(3, 1, dtype=np.float64)
            self.calls, self.losses = 0, []

        def forward(self, x):
            self.calls += 1
            self.last = super().forward(x)
            self.losses.append(loss := (self.last**2).sum())
            return loss

    model = Model()
    traces = traces_of(step := optim.Adam(model).minimize(model, backend=backend))
    losses = [step(x) for x in INPUTS]
    assert_same((model.losses, (model.last**2).sum()), (losses, losses[-1]), 1e-12)
    assert model.calls == len(INPUTS) and len(traces) == 2


def test_a_layer_may_make_and_set_its_variables_on_its_first_call(backend):
    state = types.SimpleNamespace(shift=None)

    def function(x):
        if state.shift is None:
            state.shift = jg.Variable(np.zeros(3))
            state.shift.assign(x)
        return x - state.shift

    compiled = jg.jit(function, backend)
    assert_same([compiled(x) for x in INPUTS[:3]], [x - INPUTS[0] for x in INPUTS[:3]])


def test_a_file_may_be_read_into_a_cache(tmp_path):
    (file := tmp_path / "scale").write_text("2")
    state = State()

    def function(x):
        if state.last is None:
            with open(file) as stream:
                state.last = float(stream.read())
        return x * state.last

    traces = traces_of(compiled := jg.jit(function, "numpy"))
    assert [compiled(1.0) for _ in range(4)] == [2] * 4 and len(traces) == 2


def test_numba_cannot_call_a_function_with_effects():
    state = State()
    with raises_here(jg.TraceError, "Variables"):
        jg.jit(lambda x: counts(state, x)).to_numba(INPUTS[0])
