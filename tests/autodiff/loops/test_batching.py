"""Branches under `vmap`."""

import math

import numpy as np
import pytest
from oracles import assert_same, assert_slopes, normal

import jitgrad as jg
from jitgrad import nn
from jitgrad.lower.program import Jump


def test_short_sides_run_for_every_example_and_harm_none(backend):
    def root(w, x):
        return math.sqrt(x) * np.log(w * x) if x > 0 else w * x

    xs, both = (
        np.array([4.0, 0.0, -1.0]),
        jg.value_and_grad(lambda w, xs: jg.vmap(root, (None, 0))(w, xs).sum(), (0, 1)),
    )
    compiled = jg.jit(both, backend)
    assert_same(compiled(0.5, xs), (2 * np.log(2) - 0.5, (3.0, np.array([np.log(2) / 4 + 0.5, 0.5, 0.5]))))
    assert not any(isinstance(x, Jump) for x in compiled.program(0.5, xs).instructions)
    with pytest.raises(ValueError, match="math domain error"):
        np.asarray(jg.jit(jg.vmap(lambda x: math.sqrt(x) if x < 3 else x), backend)(xs))


ROW_LOSSES = {
    "logsumexp": lambda w, row: np.log(np.sum(np.exp(row @ w))),
    "softmax": lambda w, row: nn.softmax(row @ w)[0],
    "cross_entropy": lambda w, row: nn.cross_entropy((row @ w)[None], np.array([1])),
    "layer_norm": lambda w, row: np.sum(nn.layer_norm(row * w).clip(-0.5, 0.5) * w),
    "convolution": lambda w, row: np.sum(nn.conv2d((row * w)[None, None], w[None, None, :2, :2]) ** 2),
    "windows": lambda w, row: np.sum(np.lib.stride_tricks.sliding_window_view(row * w[0], 2) ** 2),
    "picks": lambda w, row: np.sum(np.tanh(row + w[0])[np.arange(30) % 3]),
}


def check_gaps(loss, one):
    w, rows = normal(3, 3), normal(4, 3, seed=1)
    rows[2, 1] = np.nan
    gradient = jg.jit(jg.grad(lambda w, rows: jg.vmap(one, (None, 0))(w, rows).sum()), "numpy")(w, rows)
    assert_slopes([gradient], lambda w: sum(float(loss(w, rows[i])) for i in (0, 1, 3)), w)


@pytest.mark.parametrize("loss", ROW_LOSSES.values(), ids=ROW_LOSSES)
def test_an_example_with_a_gap_that_a_branch_skips_stays_out_of_the_gradient(loss):
    check_gaps(loss, lambda w, row: loss(w, row) if np.isfinite(row).all() else 0.0)


@pytest.mark.parametrize("loss", [ROW_LOSSES["logsumexp"], ROW_LOSSES["softmax"], jg.checkpoint(np.dot)])
def test_a_selection_reaches_back_through_a_batched_rule(loss):
    check_gaps(
        lambda w, row: np.sum(loss(w, row)), lambda w, row: np.where(np.isfinite(row).all(), np.sum(loss(w, row)), 0)
    )
