"""The forms of data that `fit` takes."""

import collections
import io
import sys

import numpy as np
import pytest
from oracles import assert_same, normal, raises_here

import jitgrad as jg
from jitgrad import nn, optim
from jitgrad.compiled import Compiled

X, Y = normal(11, 4, dtype=np.float32), np.arange(11) % 3
PAIRS = [(X[i : i + 4], Y[i : i + 4]) for i in (0, 4, 8)]


def fitted(data, unpack=lambda x, y: (x, y), **options):
    jg.random.seed(0)
    model = nn.Linear(4, 3)

    def loss(*batch):
        x, y = unpack(*batch)
        return nn.cross_entropy(model(x), y)

    options = {"epochs": 2, "validation": data, "backend": "numpy"} | options
    return dict(jg.fit(model, loss, optim.Adam(model, 0.1), data, **options)), model.state_dict()


@pytest.fixture(scope="module")
def expected():
    return fitted((X, Y), batch_size=4, shuffle=False)


@pytest.fixture
def traces(monkeypatch):
    found, trace = [], Compiled._trace
    monkeypatch.setattr(Compiled, "_trace", lambda *args: found.append(None) or trace(*args))
    return found


def by_name(batch):
    return batch["x"], batch.pop("y")


BATCHES = {
    "tuples": (PAIRS,),
    "lists": (list(map(list, PAIRS)),),
    "view": (dict(enumerate(PAIRS)).values(),),
    "deque": (collections.deque(PAIRS),),
    "generator function": (lambda epoch: ((x.astype(">f4"), y.tolist()) for x, y in PAIRS),),
    "dicts": ([{"x": x, "y": y} for x, y in PAIRS], by_name),
    "nests": ([({"x": [x], "none": None}, y) for x, y in PAIRS], lambda a, y: (a["x"][0], y)),
}


@pytest.mark.parametrize("form", BATCHES)
def test_ready_batches_train_as_the_same_rows_do(expected, form):
    assert_same(fitted(*BATCHES[form]), expected)


def test_an_iterator_serves_one_epoch():
    assert_same(fitted(iter(PAIRS), epochs=1, validation=iter(PAIRS)), fitted(PAIRS, epochs=1))


def test_a_data_loader_trains_as_in_pytorch(torch, backend):
    dataset = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    theirs, ours = torch.nn.Linear(4, 3), nn.Linear(4, 3)
    ours.load_state_dict(theirs.state_dict())
    loader, reference = torch.utils.data.DataLoader(dataset, 4, shuffle=True), torch.optim.SGD(theirs.parameters(), 0.1)
    torch.manual_seed(1)
    for x, y in [*loader, *loader]:
        reference.zero_grad()
        torch.nn.functional.cross_entropy(theirs(x), y).backward()
        reference.step()
    torch.manual_seed(1)
    arguments = ours, lambda x, y: nn.cross_entropy(ours(x), y), optim.SGD(ours, 0.1)
    jg.fit(*arguments, loader, epochs=2, backend=backend)
    assert_same(ours.state_dict(), {name: x.numpy() for name, x in theirs.state_dict().items()}, 1e-5)
    with raises_here(TypeError, "pass a DataLoader of it"):
        jg.fit(*arguments, dataset)


def test_a_function_of_the_epoch_resumes_bit_for_bit(tmp_path):
    def batches(epoch):
        return ((X[rows], Y[rows]) for rows in np.split(np.random.default_rng(epoch).permutation(11), [6]))

    fitted(batches, checkpoint=tmp_path / "run")
    assert_same(fitted(batches, epochs=4, checkpoint=tmp_path / "run"), fitted(batches, epochs=4), 1e-30)


def test_batches_of_many_sizes_share_a_trace(traces):
    sizes = range(20, 30)
    weight = jg.Variable(1.0)
    history = jg.fit(
        weight, lambda x: (x * weight).mean(), optim.SGD(lr=0), [(np.full(n, n),) for n in sizes], backend="numpy"
    )
    assert history["loss"] == pytest.approx([np.average(sizes, weights=sizes)])
    assert len(traces) == 2


@pytest.mark.parametrize("shuffle", [False, True])
def test_dicts_of_arrays_are_batched_alike(backend, shuffle):
    options = {"batch_size": 4, "shuffle": shuffle, "backend": backend}
    wanted = fitted((X, Y), **options)
    assert_same(fitted(collections.UserDict(y=Y.tolist(), x=X), by_name, **options), wanted)
    assert_same(fitted(({"a": {"x": X}}, Y), lambda x, y: (x["a"]["x"], y), **options), wanted)


def test_a_list_of_pairs_is_one_array_to_a_loss_of_one_argument():
    weight = jg.Variable(1.0)
    history = jg.fit(weight, lambda x: x.shape[1] * weight, optim.SGD(), list(zip(X, X)), backend="numpy")
    assert history["loss"] == [2]


def test_a_loss_that_writes_to_its_batch_leaves_the_data_alone():
    x = X.copy()
    fitted((x, Y), lambda x, y: (nn.ReLU(inplace=True)(x), y), shuffle=False)
    assert_same(x, X)


@pytest.mark.parametrize(("data", "shown"), [(PAIRS, "6/6"), (lambda epoch: (x for x in PAIRS), "6step")])
def test_the_bar_counts_batches(monkeypatch, data, shown):
    monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
    fitted(data, progress=True)
    assert shown in stream.getvalue()


@pytest.mark.parametrize(
    ("data", "options", "kind", "message"),
    [
        (iter(PAIRS), {}, ValueError, "data is an iterator, which one epoch uses up"),
        (lambda epoch: PAIRS[: 1 - epoch], {}, ValueError, "data has no batches in epoch 2"),
        (lambda epoch: None, {}, TypeError, r"data\(0\) must return batches"),
        (PAIRS, {"batch_size": 4}, ValueError, "comes in batches"),
        (PAIRS, {"shuffle": True}, ValueError, "comes in batches"),
        (lambda epoch: [(X[:0], Y[:0])], {}, ValueError, "one row or more"),
        ([{"x": X, "text": ["a"] * 11}], {}, TypeError, r"batch\['text'\]\[0\] of data must be an array of numbers"),
        ({"x": X, "text": ["a"] * 11}, {}, TypeError, r"data\['text'\] must be an array of numbers"),
        ({"ids": [[1, 2], [3]]}, {}, ValueError, r"the rows of data\['ids'\] differ in shape"),
        ({"x": X, "y": Y[1:]}, {}, ValueError, "the same number of rows"),
    ],
)
def test_bad_data_is_named(data, options, kind, message):
    with raises_here(kind, message):
        fitted(data, **options)


def frame(pd):
    flags = X[:, 1] > 0
    return pd.DataFrame({"a": X[:, 0], "flag": flags, "count": np.arange(11), "b": X[:, 3]}, index=Y)


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x,
        lambda x: x.convert_dtypes(),
        lambda x: x.astype(object),
        lambda x: x.astype({"count": "category", "flag": "Sparse[bool]"}),
    ],
)
def test_frames_with_bool_and_nullable_columns_train_and_predict_as_floats(convert):
    pd = pytest.importorskip("pandas")
    table, clean = convert(frame(pd)), frame(pd).to_numpy(np.float64)
    assert_same(fitted((table, pd.Series(Y, dtype="Int64"))), fitted((clean, Y)))
    model = nn.Linear(4, 2)
    assert_same([model(table), jg.jit(model, "numpy")(table)], [model(clean)] * 2)


def test_a_missing_value_is_nan():
    pd = pytest.importorskip("pandas")
    table = pd.DataFrame({"k": pd.array([1, None], "Int64"), "b": pd.array([None, True], "boolean"), "o": [True, None]})
    assert_same(jg.Variable(table).numpy(), np.array([[1, np.nan, 1], [np.nan, 1, np.nan]]))


@pytest.mark.parametrize("column", [["1.5"] * 11, [1.5] * 10 + ["?"], np.zeros(11, "M8[s]"), list(X)])
def test_a_column_that_is_not_numeric_is_named(column):
    pd = pytest.importorskip("pandas")
    with raises_here(TypeError, r"data\[0\] .* column 'city' is not numeric"):
        fitted((frame(pd).assign(city=column), Y))
