"""What was not selected contributes nothing, however far back the derivative that is not finite lies."""

import numpy as np
import pytest
from oracles import assert_same, fetched, finite_differences, normal

import jitgrad as jg
from jitgrad import nn

X = np.array([0.0, 1.0, 4.0, 9.0])  # the first is never selected, and its root has an infinite derivative
W = normal(3, 2)


def overwritten(y):
    y = y.copy()
    y[0] = 1
    return y


def repeatedly(step, times):
    def chain(y):
        for _ in range(times):
            y = step(y)
        return y

    return chain


SELECTIONS = {
    "slice": lambda y: y[1:],
    "elements": lambda y: y[1] * y[3] + y[2],
    "gather": lambda y: y[np.array([3, 1, 1])],
    "where": lambda y: np.where(np.arange(4) > 0, y, 0),
    "bools": lambda y: y * (np.arange(4) > 0),
    "assignment": overwritten,
    "branch": lambda y: jg.cond(y[1] > -1e9, lambda: y[1:], lambda: y[:3]),
}
WAYS = {
    "nothing": lambda y: y,
    "nine sums": repeatedly(lambda y: y + 0.5, 9),
    "two hundred ops": repeatedly(lambda y: np.sin(y) + 0.5 * y, 70),
    "forty views": repeatedly(lambda y: y.reshape(2, 2).T.T.ravel()[::-1][::-1], 8),
    "broadcast and sum": lambda y: (y[:, None] * np.ones(3)).sum(1),
    "concatenation": lambda y: np.concatenate([y[2:], y[:2]])[np.array([2, 3, 0, 1])],
    "rows of a product": lambda y: np.tanh((y[:, None] * np.arange(3.0)) @ W).sum(1),
    "rows of a softmax": lambda y: nn.softmax(y[:, None] * np.arange(3.0))[:, 0],
    "rows of a layer norm": lambda y: nn.layer_norm(np.cos(y[:, None] * np.arange(3.0)))[:, 0],
    "windows": lambda y: np.lib.stride_tricks.sliding_window_view(np.append(y, y[-1]), 2).sum(1),
    "checkpoint": jg.checkpoint(np.sin),
    "vmap": jg.vmap(np.sin),
    "carry": lambda y: jg.scan(lambda c, _: (np.sin(c) + 0.5, None), y, length=3)[0],
    "carry of a bounded loop": lambda y: jg.while_loop(lambda c: c[1] < 2, lambda c: (c[0] * 2, c[1] + 1), (y, 0), 3)[
        0
    ],
    "carries of two loops": lambda y: jg.scan(
        lambda c, _: (jg.scan(lambda d, _: (d + 0.5, None), c, length=2)[0], None), y, length=2
    )[0],
    "stacked carry": lambda y: jg.scan(lambda c, _: (c * 2, c), y, length=3)[1].sum(0),
    "slices of a loop": lambda y: jg.scan(lambda c, x: (c, np.sin(x)), 0.0, y)[1],
    "fixed input of a loop": lambda y: jg.scan(lambda c, x: (c + x * y, None), np.zeros(4), np.arange(3.0))[0],
    "branch": lambda y: jg.cond(y[1] > 0, np.sin, np.cos, y),
}


def assert_right(transform, loss, x=X):
    """The reference is at a nearby point where everything is finite, since the loss ignores the first element."""
    smooth = np.where(x == 0, 0.25, x)
    (expected,) = finite_differences(lambda x: jg.value_and_grad(loss)(x)[0], smooth)
    assert_same(transform(jg.grad(loss))(x), expected, 1e-6)


@pytest.mark.sampled(every=12)
@pytest.mark.parametrize("selection", SELECTIONS)
@pytest.mark.parametrize("way", WAYS)
def test_what_is_not_selected_contributes_nothing(transform, way, selection):
    assert_right(transform, lambda x: SELECTIONS[selection](WAYS[way](np.sqrt(x))).sum())


def test_the_mask_passes_from_step_to_step_of_a_loop(transform):
    def loss(x):
        def step(c, first):
            return np.sqrt(np.where(first | (np.arange(4) > 0), c, 1)), None

        return jg.scan(step, x, np.array([True, False]))[0].sum()

    assert_right(transform, loss)


@pytest.mark.parametrize("reverse", [False, True])
def test_steps_after_the_last_that_is_selected_contribute_nothing(transform, reverse):
    padded = np.array([1.0, 2.0, np.nan, np.nan])[:: -1 if reverse else 1]

    def loss(w, data, select):
        return select(jg.scan(lambda c, x: (np.tanh(c * w + x),) * 2, w, data, reverse=reverse)[1]).sum()

    expected = jg.grad(loss)(0.3, padded[padded == padded], lambda ys: ys)
    for select in (lambda ys: ys[2:] if reverse else ys[:2], lambda ys: np.where(padded == padded, ys, 0)):
        assert_same(transform(lambda w, data, select=select: jg.grad(loss)(w, data, select))(0.3, padded), expected)


def test_a_last_carry_that_nothing_reads_contributes_nothing(transform):
    def loss(x):
        return jg.scan(lambda c, _: (np.sqrt(c - 1), c), x, length=2)[1].sum()

    assert fetched(transform(jg.grad(loss))(2.0)) == 1.5


@pytest.mark.parametrize("select", [lambda y: y[:3], lambda y: y[np.arange(3)], lambda y: np.delete(y, 3, 0)])
def test_a_row_of_missing_data_that_is_dropped_does_not_reach_the_weights(transform, select):
    data = np.array([[1, 2, 3], [4, 5, 6], [7, 8, 9], [np.nan, 1, np.inf]])
    gradient = jg.grad(lambda w, data: (select(np.tanh(data @ w / 9)) ** 2).sum())
    assert_same(transform(gradient)(W, data), gradient(W, np.nan_to_num(data, posinf=1)))


@pytest.mark.parametrize("count", [3, 40])
def test_missing_data_that_an_index_leaves_out_contributes_nothing(transform, count):
    data = np.append(normal(count), np.nan)
    gradient = jg.grad(lambda shift, data: np.tanh(data + shift)[np.arange(count)].sum())
    assert_same(transform(gradient)(0.5, data), np.sum(1 - np.tanh(data[:-1] + 0.5) ** 2))


@pytest.mark.parametrize("reduce", [np.mean, np.max, lambda windows, axis: windows @ np.arange(3.0)])
@pytest.mark.parametrize("select", [lambda y, whole: np.where(whole, y, 0), lambda y, whole: y[:, :2]])
def test_missing_data_in_windows_that_are_dropped_contributes_nothing(transform, reduce, select):
    def loss(scale, data, whole):
        windows = np.lib.stride_tricks.sliding_window_view(np.tanh(scale * data), 3, axis=1)
        return select(reduce(windows, axis=-1), whole).sum()

    data = normal(2, 9)
    data[0, 4] = data[1, 8] = np.nan
    whole = np.isfinite(np.lib.stride_tricks.sliding_window_view(data, 3, axis=1)).all(-1)
    (expected,) = finite_differences(lambda scale: loss(scale, data, whole), np.array(0.7))
    assert_same(transform(jg.grad(loss))(0.7, data, whole), expected, 1e-6)


KEPT, OUTPUT = np.array([True, False, True, False]), np.array([[1.0, -1], [2, 1]])


def cleared(y):
    y[~KEPT] = 0
    return y


@pytest.mark.parametrize(
    "loss",
    [
        lambda y: np.maximum(y, 0)[::2],
        lambda y: np.maximum(y[KEPT], 0),
        lambda y: np.maximum(cleared(y), 0),
        lambda y: np.maximum(y[::2].T, 0).max(1),
        lambda y: np.maximum(y.reshape(2, 2, 2)[:, 0], 0),
        lambda y: np.maximum(y[0], 0) + np.maximum(y[2, :1], 0),
        lambda y: np.where(KEPT[:, None], np.maximum(y, 0) @ OUTPUT, 0),
        lambda y: np.maximum((np.maximum(y, 0) @ OUTPUT)[[2, 0]], 0),
    ],
)
def test_a_dropped_row_stays_dropped_whatever_selects_within_the_others(transform, loss):
    data, weights = np.where(KEPT[:, None], normal(4, 3, seed=3), np.nan), normal(3, 2)
    (expected,) = finite_differences(lambda w: np.sum(loss(np.nan_to_num(data) @ w) ** 2), weights)
    assert expected.any()
    assert_same(transform(jg.grad(lambda w, data: np.sum(loss(data @ w) ** 2)))(weights, data), expected, 1e-7)


def test_a_zero_that_is_not_from_a_selection_leaves_the_derivative_unknown(transform):
    assert np.isnan(fetched(transform(jg.grad(lambda x: np.sqrt(x) ** 2))(0.0)))


def test_second_derivatives_have_masks_too(transform):
    hessian = fetched(transform(jg.hessian(lambda x: WAYS["carry"](np.sqrt(x))[1:].sum()))(X))
    assert not hessian[0].any() and not hessian[:, 0].any()
    assert_same(hessian, jg.hessian(lambda x: WAYS["carry"](np.sqrt(x))[1:].sum())(X + (X == 0)))


def test_slices_that_cover_an_array_cost_no_mask():
    def loss(x):
        a, b = np.split(np.sqrt(x), 2)
        return (a * b).sum()

    assert "where" not in jg.jit(jg.grad(loss), "numpy").program(X).details()
