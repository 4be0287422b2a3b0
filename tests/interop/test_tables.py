"""pandas' Series and DataFrames give pandas' result, or an error."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import traces_of

import jitgrad as jg
from jitgrad import nn

pd = pytest.importorskip("pandas")

rng = np.random.default_rng(0)
W = rng.normal(size=3)
CLEAN = pd.DataFrame(rng.normal(size=(5, 3)), index=[4, 2, 0, 1, 3], columns=["x", "y", "z"])
HOLED = CLEAN.mask(np.arange(15).reshape(5, 3) % 7 == 1)

SAME = [
    "(X - X.mean()) / X.std(), X.var(axis=1), X.sum(), X.max(), X.min(axis='columns'), X.prod(), X.count()",
    "(X.y - w[0] * X.x).var(), (X['y'] * w[1]).std(ddof=0), ((X @ w - X.z) ** 2).mean(), X.x.sum(skipna=False)",
    "np.std(X.x), np.mean(X), np.sum(X, axis=0), np.exp(X).sum(), np.sum(X.y), np.where(X > 0, X, 0).std()",
    "X.x[0], X.x.iloc[0], X.loc[1, 'z'], X.iloc[1:, 0].mean(), X[['z', 'x']].sum(), X[1:3].sum(), X.mean()['y']",
    "X.T.mean(), X.values.std(), X.to_numpy().mean(), X.T @ X.z, (w @ X.T).std(), (X @ np.outer(w, w)).std()",
    "sum(X[name].sum() for name in X), len(X) * w, sum(X.z), w * ('x' in X), w * X.size, w * len(X.columns)",
    "X.sub(X.mean(axis=1), axis=0), X.abs().clip(0.2, 1).sum(), X.fillna(0).mean(), X.cumsum(), (w * X).isna().sum()",
    "np.stack([X.x, X.y]).std(), np.dot(X, w).std(), X.iloc[:1].var(), (X > 0).mean(), (X.x > 0).any()",
    "X[CLEAN.x > 0].sum(), X.y[CLEAN.x.values > 0].mean(), X.x[np.array([0, 1])], X.loc[2:1, 'y':], X.loc[[0, 4]]",
]
REFUSED = [
    "X - X.x",
    "X.x + X.y.iloc[::-1]",
    "X + X[['z', 'y', 'x']]",
    "X.x.iloc[1:] - X.x.iloc[:-1]",
    "X.T @ X.x.iloc[::-1]",
    "X.median()",
    "X.x.rolling(2)",
    "np.argmax(X.x)",
    "X[X > 0]",
    "X.x[(CLEAN.x > 0)[::-1]]",
    "X.sum(min_count=5)",
]


def assert_all_close(found, expected):
    for a, b in zip(found, expected, strict=True):
        assert np.shape(a) == np.shape(b)
        assert_allclose(a, np.asarray(b), rtol=1e-6)


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize("text", SAME)
def test_an_argument_means_what_it_does_in_pandas(transform, text):
    function = eval(f"lambda X, w: ({text})")
    traced = transform(function)
    for X in (CLEAN, HOLED):
        assert_all_close(traced(X, W), function(X, W))


@pytest.mark.parametrize("text", REFUSED)
def test_the_rest_is_refused_with_the_way_to_convert(text):
    function = eval(f"lambda X: ({text}).sum().sum()")
    for traced in (jg.jit(function, "numpy"), jg.grad(function)):
        with pytest.raises(jg.TraceError, match="to_numpy"):
            traced(CLEAN)


@pytest.mark.parametrize("X", [CLEAN, HOLED], ids=["clean", "holed"])
def test_a_captured_column_makes_a_series_of_what_it_meets(transform, X):
    def loss(w):
        return (X.y - w[0] * X.x).var() + np.mean((w[1] + X.z) * X.x) + (X * w).std().sum()

    value, gradient = transform(jg.value_and_grad(loss))(W)
    assert_allclose(value, loss(W))
    assert_allclose(gradient, [(loss(W + h) - loss(W - h)) / 2e-6 for h in 1e-6 * np.eye(3)], rtol=1e-6)


def test_a_change_in_place_gives_a_series(transform):
    def function(s, t):
        total = t * 2
        total += s
        total *= s
        return total.std()

    assert_allclose(transform(function)(HOLED.y, np.ones(5)), function(HOLED.y, np.ones(5)))


def test_rows_with_nan_leave_no_nan_in_a_gradient(transform):
    gradient = transform(jg.grad(lambda w, X, y: ((X @ w - y) ** 2).mean()))(W, HOLED, CLEAN.y)
    X = HOLED.dropna()
    assert_allclose(gradient, 2 * X.T @ (X @ W - CLEAN.y[X.index]) / len(X))


def test_a_later_call_with_other_labels_is_not_given_an_earlier_answer(backend):
    add, pick, column = (jg.jit(f, backend) for f in (lambda a, b: a + b, lambda s: s[0], lambda X: X.y.std()))
    s = CLEAN.x
    for _ in range(2):
        assert_allclose(add(s, s), s + s)
        assert_allclose(add(s.values, s.values[::-1]), s.values + s.values[::-1])
        with pytest.raises(jg.TraceError, match="labels differ"):
            add(s, s[::-1])
        for x in (s, s.sort_index(), s.values):
            assert pick(x) == x[0]
        for X in (CLEAN, CLEAN[["y", "z", "x"]]):
            assert_allclose(column(X), X.y.std())
    captured = jg.jit(lambda a: a + s, backend)
    assert_allclose(captured(s), s + s)
    with pytest.raises(jg.TraceError, match="labels differ"):
        captured(s[::-1])


def test_the_batches_of_a_frame_share_a_trace(backend):
    def loss(X, y):
        return ((X @ W - y) ** 2).mean() + X.x.sum()

    traces = traces_of(compiled := jg.jit(loss, backend))
    found = [compiled(CLEAN[i : i + 2], CLEAN.y[i : i + 2]) for i in range(4)]
    assert len(traces) == 1
    assert_allclose(found, [loss(CLEAN[i : i + 2], CLEAN.y[i : i + 2]) for i in range(4)])


def test_a_column_keeps_its_dtype(transform):
    X = pd.DataFrame({"k": [2, 0], "x": [0.5, 1.5]})
    assert_allclose(transform(lambda X, w: w[X.k] * X.x)(X, W), W[X.k] * X.x)
    with pytest.raises(OverflowError):
        transform(lambda X: X.k % 2)(X.assign(k=2**53 + 1))


def test_a_frame_may_mix_bools_with_numbers(transform):
    X = pd.DataFrame({"flag": [True, False], "k": [2, 3], "n": pd.array([1, None], "Int64")})

    def total(X):
        return (X * 2).sum().sum() + (~X.flag * X.k).sum() + (X - X.mean()).abs().sum().sum()

    assert_allclose(transform(total)(X), total(X))
    for logic in lambda X: X + X, lambda X: -X:
        with pytest.raises(jg.TraceError, match="both bools and numbers"):
            transform(logic)(X)
    with pytest.raises(jg.TraceError, match="nullable column of bools"):
        transform(lambda X: X.flag)(X.astype({"flag": "boolean"}))


def test_na_is_not_compared_as_nan(transform):
    with pytest.raises(jg.TraceError, match="nullable"):
        transform(lambda s: (s * 2 > 0).mean())(pd.Series([1.0, None], dtype="Float64"))


def test_transforms_keep_the_meaning():
    assert_allclose(jg.vmap(lambda row: row.std() + row["x"])(CLEAN), CLEAN.std(axis=1) + CLEAN.x)
    assert_allclose(jg.scan(lambda c, row: (c, row.var()), 0.0, HOLED)[1], HOLED.var(axis=1))
    assert_allclose(jg.scan(lambda s, _: (s * 2, s.std()), CLEAN.x, length=2)[1], CLEAN.x.std() * np.array([1, 2]))
    assert_allclose(jg.jit(lambda s: jg.cond(True, np.sum, np.sum, s), "numpy")(HOLED.y), HOLED.y.sum())
    assert_allclose(jg.jvp(lambda s: s.var(), (CLEAN.x,), (CLEAN.x,))[0], CLEAN.x.var())
    assert_allclose(jg.jit(jg.checkpoint(lambda s: s.var()), "numpy")(CLEAN.x), CLEAN.x.var())
    variance = jg.custom_gradient(lambda s: (s.var(), lambda dy: dy * (s - s.mean()) / 2))
    assert_allclose(jg.value_and_grad(variance)(CLEAN.x)[0], CLEAN.x.var())
    assert_allclose(jg.grad(variance)(CLEAN.x), jg.grad(lambda s: s.var())(CLEAN.x))
    with pytest.raises(jg.TraceError, match="carry"):
        jg.scan(lambda c, _: (c + CLEAN.x, c.std()), np.zeros(5), length=2)


def test_a_tape_keeps_the_meaning_in_its_block_and_after():
    with jg.GradientTape() as tape:
        s = tape.watch(CLEAN.x)
        doubled = s * 2
        loss = doubled.var()
    assert_allclose(tape.gradient(loss, s), 2 * (CLEAN.x - CLEAN.x.mean()))
    assert_allclose(doubled.std(), 2 * CLEAN.x.std())
    pd.testing.assert_series_equal(doubled + 1, CLEAN.x * 2 + 1, check_names=False)


def test_layers_and_losses_read_a_table_as_an_array(transform):
    layer, labels = nn.Linear(3, 2), pd.Series([0, 1, 1, 0, 1])

    def losses(X, y, labels):
        outputs = nn.cross_entropy(layer(X), labels), nn.mse_loss(layer(X)[:, 0], y)
        return *outputs, nn.softmax(X), nn.layer_norm(X), nn.relu(X).std(), nn.l1_loss(y, y[::-1])

    assert_all_close(transform(losses)(CLEAN, CLEAN.y, labels), losses(CLEAN.values, CLEAN.y.values, labels.values))
