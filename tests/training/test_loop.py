import io
import sys
import tracemalloc

import numpy as np
import pytest
from oracles import assert_same, normal, raises_here

import jitgrad as jg
from jitgrad import nn, optim
from jitgrad.compiled import Compiled

X, Y = normal(11, 4, dtype=np.float32), np.arange(11) % 3


def classifier(*middle, lr=0.1, rule=optim.SGD):
    jg.random.seed(0)
    model = nn.Sequential(nn.Linear(4, 5), *middle, nn.Linear(5, 3))

    def loss(x, y):
        logits = model(x)
        return nn.cross_entropy(logits, y), {"accuracy": logits.argmax(1) == y}

    return model, loss, rule(model, lr=lr)


def counter():
    """A weight that grows by one a step, with a loss that is its distance from the data."""
    weight = jg.Variable(0.0)
    return weight, lambda x: abs(weight - x).mean(), optim.SGD([weight], lr=1.0)


def orders(seed, backend="numpy", **options):
    """Each epoch's rows, as the step saw them."""
    weight, seen, found = jg.Variable(0.0), jg.Variable(np.zeros(11, int), trainable=False), []

    def loss(rows):
        seen.assign(np.concatenate([seen[len(rows) :], rows]))
        return weight * 1

    jg.random.seed(seed)
    options |= {"epochs": 2, "batch_size": 4, "callback": lambda _: found.append(seen.numpy().tolist())}
    jg.fit(weight, loss, optim.SGD(), np.arange(11), backend=backend, **options)
    return found


def test_each_epoch_takes_every_row_once_in_an_order_that_follows_the_seed(backend):
    first, second = orders(1, backend)
    assert sorted(first) == sorted(second) == list(range(11)) != first != second
    assert [first, second] == orders(1) != orders(2)
    assert orders(1, backend, shuffle=False) == [list(range(11))] * 2
    assert orders(1, drop_last=True)[0][3:] == first[:8]


def test_fit_takes_the_steps_of_a_plain_loop_and_weighs_a_short_batch_by_its_size(backend):
    model, loss, optimizer = classifier()
    step, sums = optimizer.minimize(loss, has_aux=True, backend="numpy"), np.zeros(2)
    for rows in np.split(np.array(orders(1)[0]), [4, 8]):
        value, metrics = step(X[rows], Y[rows])
        sums += value * len(rows), metrics["accuracy"].sum()
    value, metrics = loss(X[:6], Y[:6])
    expected = dict(zip(["loss", "accuracy"], sums / 11), val_loss=value, val_accuracy=metrics["accuracy"].mean())

    fitted, *rest = classifier()
    jg.random.seed(1)
    history = jg.fit(fitted, *rest, (X, Y), batch_size=4, validation=(X[:6], Y[:6]), backend=backend)
    assert {name: x for name, (x,) in history.items()} == pytest.approx(expected, 1e-5)
    assert_same(fitted.state_dict(), model.state_dict())


def mapped(folder, array):
    np.save(folder / "x.npy", array)
    return np.load(folder / "x.npy", mmap_mode="r")


FORMS = {
    "lists": lambda folder: (X.tolist(), Y.tolist()),
    "mapped": lambda folder: (mapped(folder, X), Y.astype(np.uint8)),
    "mapped by columns": lambda folder: (mapped(folder, np.asfortranarray(X)), Y),
    "swapped and strided": lambda folder: (X.astype(">f4"), Y.repeat(2)[::2]),
    "pandas": lambda folder: ((p := pytest.importorskip("pandas")).DataFrame(X), p.Series(Y, index=Y[::-1])),
}


@pytest.mark.parametrize("form", FORMS)
def test_any_form_of_the_data_trains_alike(backend, tmp_path, form):
    found = jg.fit(*classifier(), FORMS[form](tmp_path), batch_size=4, backend=backend)
    assert_same(dict(found), dict(jg.fit(*classifier(), (X, Y), batch_size=4, backend="numpy")), 1e-5)


@pytest.mark.parametrize("form", ["mapped", "mapped by columns", "windows"])
def test_mapped_arrays_and_views_are_never_copied_whole(backend, tmp_path, form):
    x = np.lib.stride_tricks.sliding_window_view(np.ones(5023), 1024)
    x = x if form == "windows" else mapped(tmp_path, x.copy("C" if form == "mapped" else "F"))
    jg.fit(*counter(), x[:200].copy(), batch_size=100, backend=backend)
    tracemalloc.start()
    try:
        jg.fit(*counter(), x, batch_size=100, backend=backend)
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 2
    finally:
        tracemalloc.stop()


def test_validation_runs_in_eval_mode_and_each_part_gets_its_mode_back():
    model, loss, optimizer = classifier(nn.BatchNorm1d(5), nn.Dropout(), nn.BatchNorm1d(5))
    model[3].eval()
    history = jg.fit(model, loss, optimizer, (X, Y), epochs=2, batch_size=4, validation=(X, Y), backend="numpy")
    assert [x.training for x in model] == [True, True, True, False, True]
    assert [int(model[i].num_batches_tracked) for i in (1, 3)] == [6, 0]
    model.eval()
    assert history["val_loss"][-1] == pytest.approx(loss(X, Y)[0], 1e-5)
    with pytest.raises(IndexError, match="label 4"):
        jg.fit(model, loss, optimizer, (X, Y), validation=(X, Y + 2), backend="numpy")
    assert not any(x.training for x in model.modules())
    assert int(model[1].num_batches_tracked) == 7


class Noisy(nn.Module):
    noise = 1.0

    def train(self, mode=True):
        self.noise = float(mode)
        return super().train(mode)


def test_a_model_with_its_own_train_method_is_switched_by_it_and_traced_once_a_mode(monkeypatch):
    model, traces, trace = Noisy(), [], Compiled._trace
    monkeypatch.setattr(Compiled, "_trace", lambda *args: traces.append(None) or trace(*args))
    model.weight = nn.Parameter(0.0)

    def loss(x):
        return model.weight * 0 + model.noise

    counts = []
    options = {"validation": [0], "epochs": 4, "callback": lambda _: counts.append(len(traces)), "backend": "numpy"}
    assert jg.fit(model, loss, optim.SGD(model), [0], **options) == {"loss": [1] * 4, "val_loss": [0] * 4}
    assert counts[1] == counts[-1]


STOPPING = {"data": [100.0], "validation": [3.2], "epochs": 50, "patience": 2, "backend": "numpy"}


def test_early_stopping_restores_the_best_weights():
    weight, *rest = counter()
    history = jg.fit(weight, *rest, **STOPPING)
    assert history["val_loss"] == pytest.approx([2.2, 1.2, 0.2, 0.8, 1.8])
    assert (history.best_epoch, float(weight)) == (2, 3)


@pytest.mark.parametrize(
    ("options", "epochs", "best", "value"),
    [
        ({"epochs": 4}, 4, 2, 3),
        ({"mode": "max"}, 3, 0, 1),
        ({"monitor": "loss", "epochs": 9}, 9, 8, 9),
        ({"validation": [np.nan]}, 2, None, 2),
        ({"callback": lambda history: history.epochs == 2}, 2, 1, 2),
        ({"epochs": 0}, 0, None, 0),
    ],
)
def test_when_training_stops_and_what_it_keeps(options, epochs, best, value):
    weight, *rest = counter()
    history = jg.fit(weight, *rest, **STOPPING | options)
    assert (history.epochs, history.best_epoch, float(weight)) == (epochs, best, value)


@pytest.mark.parametrize("first", [2, 4, 50])
def test_early_stopping_goes_on_from_a_checkpoint(tmp_path, first):
    options = STOPPING | {"checkpoint": tmp_path / "new" / "run"}
    jg.fit(*counter(), **options | {"epochs": first})
    weight, *rest = counter()
    history = jg.fit(weight, *rest, **options)
    assert (history.epochs, history.best_epoch, float(weight)) == (5, 2, 3)


@pytest.mark.parametrize("rule", [optim.Adam, lambda model, lr: optim.Adam(lr=lr)])
def test_an_interrupted_run_resumes_bit_for_bit(backend, tmp_path, rule):
    def run(**options):
        model, *rest = classifier(nn.Dropout(), rule=rule)
        history = jg.fit(model, *rest, (X, Y), epochs=4, batch_size=4, drop_last=True, backend=backend, **options)
        return history, [x.tobytes() for x in model.state_dict().values()]

    def interrupt(history):
        if history.epochs == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(checkpoint=tmp_path / "run", callback=interrupt)
    assert len(jg.load(tmp_path / "run")["history"]["loss"]) == 2
    assert run(checkpoint=tmp_path / "run") == run()


def test_a_file_that_fit_did_not_write_is_not_overwritten(tmp_path):
    jg.save(tmp_path / "weights", {"w": np.ones(1)})
    with raises_here(jg.CheckpointError, "not written by fit"):
        jg.fit(*counter(), [1.0], checkpoint=tmp_path / "weights")
    assert list(jg.load(tmp_path / "weights")) == ["w"]


@pytest.mark.parametrize(
    ("terminal", "progress", "shown"),
    [(True, None, True), (False, None, False), (False, True, True), (True, False, False)],
)
def test_the_bar_shows_on_a_terminal_or_when_asked(monkeypatch, terminal, progress, shown):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    jg.fit(*counter(), [9.0] * 3, batch_size=2, validation=[3.0], progress=progress, backend="numpy")
    assert all(x in stream.getvalue() for x in ("epoch 1/1", "3/3", "val_loss=1")) if shown else not stream.getvalue()


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"data": (X, Y[:5])}, ValueError, r"data need the same number of rows.*\(11, 4\), \(5,\)"),
        ({"data": [X, Y]}, ValueError, "as a tuple"),
        ({"data": object()}, TypeError, "data must be an array"),
        ({"validation": (X[:0], Y[:0])}, ValueError, "validation need"),
        ({"validation": 0.1}, ValueError, "validation need"),
        ({"batch_size": 0}, ValueError, "batch_size"),
        ({"epochs": 1.5}, ValueError, "epochs"),
        ({"patience": 0}, ValueError, "patience"),
        ({"drop_last": True}, ValueError, "no batch of 32 from 11"),
        ({"monitor": "loss"}, ValueError, "give patience"),
        ({"patience": 1, "monitor": "accuracy"}, ValueError, '"min" or "max"'),
        ({"patience": 1, "monitor": "val_loss"}, ValueError, "the figures are loss, accuracy"),
        ({"model": print}, TypeError, "must be a Module"),
        ({"model": jg.Variable(0.0), "patience": 1}, ValueError, "trains a Variable of shape .* not in the model"),
        ({"optimizer": "adam"}, TypeError, "fit takes"),
        ({"loss": lambda x, y: (x.sum(), y)}, TypeError, "or a pair"),
        ({"loss": lambda x, y: (x.sum(), {"loss": y})}, ValueError, "metric's name"),
    ],
)
def test_a_bad_argument_is_named(options, kind, message):
    with raises_here(kind, message):
        jg.fit(**dict(zip(["model", "loss", "optimizer"], classifier()), data=(X, Y), backend="numpy") | options)
