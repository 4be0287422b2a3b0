"""Neighbours in memory are loaded and stored together, on every vector width and up to the very edge of an array."""

import math

import numpy as np
import pytest
from backends.cpu.fences import fence_everything
from backends.numerics import whole_numbers
from isolation import isolated

import jitgrad as jg
from jitgrad.backends.cpu import target
from jitgrad.backends.cpu.form import form_of


def shuffled(x, rows):
    """It reads records in place and by index, one of them with gaps, and stores records."""
    picked, width = x[rows], x.shape[1]
    columns = [x[:, i] * 2 + picked[:, i // 2 * 2] for i in reversed(range(width))]
    return np.stack(columns, 1), (x[:, :2] * picked[:, -2:]).sum(1)


def scattered(x, rows):
    total = np.zeros_like(x)
    np.add.at(total, rows, x)
    return (total,)


def exercise(vector_bytes, cases):
    fence_everything("end")
    found = target.current()._replace(vector_bytes=vector_bytes)  # LLVM cuts vectors that are too wide into pieces
    target.current = lambda: found
    for width, dtype in cases:
        for function in (shuffled, scattered)[: 1 + (width < 8)]:
            for length in (17, 32, 47):
                x, rows = whole_numbers((length, width), dtype), np.arange(length)[::-1] ** 2 % length
                for ours, right in zip(jg.jit(function, "cpu")(x, rows), function(x, rows)):
                    np.testing.assert_array_equal(ours, right)


def test_records_are_moved_inside_their_arrays():
    isolated(exercise, 64, [(3, "float32"), (11, "float64")])


@pytest.mark.slow
@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
def test_records_of_any_width_are_moved_on_any_target(vector_bytes):
    isolated(exercise, vector_bytes, [(n, dtype) for n in (2, 3, 4, 5, 7, 13) for dtype in ("float32", "float64")])


@pytest.mark.parametrize(("width", "fills"), [(2, True), (3, True), (4, True), (9, False)])
def test_the_columns_of_a_row_are_one_weave(width, fills):
    program = jg.jit(lambda x: math.prod([x[:, i] for i in range(width)]), "numpy").program(np.ones((100, width)))
    (weave,) = form_of(program.instructions[0], target.current()).weaves
    assert (weave.shifts, weave.fills) == (tuple(range(width)), fills)
