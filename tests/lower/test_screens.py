import numpy as np
import pytest
from oracles import assert_same, normal

import jitgrad as jg
from jitgrad.lower import screens
from jitgrad.lower.program import Jump


def picked(w, x, rows):
    return np.sum((x @ w)[rows] ** 2)


def picked_columns(w, x, rows):
    return np.sum((w.T @ x.T)[:, rows] ** 2)


def chosen(w, x, rows):
    counts = np.zeros(len(x))
    np.add.at(counts, rows, 1)
    return np.sum(np.where(counts[:, None] > 0, x @ w, 0) ** 2 * counts[:, None])


@pytest.mark.parametrize("loss", [picked, picked_columns, chosen])
def test_rows_that_were_left_out_are_screened_only_if_they_are_not_finite(loss, monkeypatch):
    monkeypatch.setattr(screens, "_SMALLEST_COPY", 1000)
    w, x, rows = normal(9, 5), normal(400, 9), np.arange(7, 400, 3).repeat(2)
    gradient, expected = jg.jit(jg.grad(loss), "cpu"), 2 * x[rows].T @ x[rows] @ w
    assert any(isinstance(y, Jump) for y in gradient.program(w, x, rows).instructions)
    for filling in (1.0, np.nan, np.inf, 0.0):
        x[8, 2] = filling
        assert_same(gradient(w, x, rows), expected, 1e-10)
    x[7, 2] = np.nan
    assert np.isnan(gradient(w, x, rows)).all()


def test_higher_derivatives_leave_out_the_same_rows(monkeypatch):
    def third(w, x, rows):
        second = jg.grad(lambda w: np.sum(jg.grad(picked)(w, x, rows) ** 2))
        return jg.grad(lambda w: np.sum(second(w) ** 2))(w)

    monkeypatch.setattr(screens, "_SMALLEST_COPY", 1000)
    w, x, rows = normal(9, 5), normal(400, 9) / 20, np.arange(7, 400, 3)
    compiled, expected = jg.jit(third, "cpu"), 128 * np.linalg.matrix_power(x[rows].T @ x[rows], 4) @ w
    for filling in (100.0, np.nan):
        x[8, 2] = filling
        assert_same(compiled(w, x, rows), expected, 1e-10)


def test_the_number_of_rows_may_change(monkeypatch):
    monkeypatch.setattr(screens, "_SMALLEST_COPY", 1000)
    w, gradient = normal(9, 5), jg.jit(jg.grad(picked), "cpu")
    for count, filling in ((400, 1.0), (410, np.nan), (433, 1.0), (377, np.inf), (20, np.nan)):
        x, rows = normal(count, 9), np.arange(7, count, 3)
        x[8, 2] = filling
        assert_same(gradient(w, x, rows), 2 * x[rows].T @ x[rows] @ w, 1e-10)
