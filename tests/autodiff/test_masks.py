import numpy as np
import pytest
from oracles import assert_same

import jitgrad as jg
from jitgrad import nn


def chosen_twice(x):
    root = np.sqrt(x)
    return np.where(x > 0.5, root, 1) + np.where(x > 2, root, 1)


def chosen_twice_through_a_view(x):
    root, column = np.sqrt(x)[:, None], x[:, None]
    return np.where(column > 0.5, root, 1) + np.where(column > 2, root, 1)


def chosen_after_joining(x):
    return np.where(np.concatenate([x, x]) > 0.5, np.concatenate([np.sqrt(x), x]), 1)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: np.where(x > 0.5, np.sqrt(x), 1), 0.25),
        (lambda x: np.where(x < 0.5, 1, np.sqrt(x)), 0.25),
        (lambda x: np.where(x > 0, x * np.log(x), 0), np.log(4) + 1),
        (lambda x: np.where(x != 0, np.sin(x) / x, 1), np.cos(4) / 4 - np.sin(4) / 16),
        (lambda x: np.where(x < 9, np.where(x > 0, 1 / x, 0), np.log(x - 9)), -1 / 16),
        (lambda x: np.where(x > 0, np.sqrt(x).astype(np.float32), 0), 0.25),
        (lambda x: np.where(np.stack([x, x]) > 0, np.sqrt(x), 0), 0.5),
        (lambda x: np.maximum(np.log(x), 0), 0.25),
        (lambda x: nn.relu(np.log(x)), 0.25),
        (chosen_twice, 0.5),
        (chosen_twice_through_a_view, 0.5),
        (chosen_after_joining, 1.25),
    ],
)
def test_a_branch_that_is_not_chosen_contributes_nothing(transform, function, expected):
    gradient = transform(jg.grad(lambda x: function(x).sum()))
    assert_same(gradient(np.array([0.0, 4.0])), np.array([0.0, expected]))


def test_a_parameter_is_safe_from_missing_data(transform):
    def loss(w, y):
        return np.where(np.isnan(y), 0, (w - y) ** 2).sum()

    assert_same(transform(jg.grad(loss))(1.0, np.array([np.nan, 3.0])), -4.0)


def test_the_mask_holds_at_second_order(transform):
    assert_same(transform(jg.grad(jg.grad(lambda x: np.where(x > 0.5, np.sqrt(x), x * x))))(0.0), 2.0)


@pytest.mark.parametrize("function", [lambda x: np.sqrt(x) ** 2, lambda x: np.where(x < 1, np.sqrt(x) ** 2, 0)])
def test_other_zeros_do_not_hide_an_infinite_derivative(transform, function):
    assert np.isnan(np.asarray(transform(jg.grad(function))(0.0)))
