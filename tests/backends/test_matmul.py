import itertools

import numpy as np
import pytest
from backends.numerics import FLOATS, LAYOUTS, assert_multiplies, whole_numbers

import jitgrad as jg

pytestmark = pytest.mark.parametrize("dtype", FLOATS)

TRANSPOSES = list(itertools.product(["plain", "transposed"], repeat=2))


@pytest.mark.parametrize("left", LAYOUTS)
def test_operands_may_lie_in_memory_in_any_way(backend, dtype, left):
    for right, shape in itertools.product(LAYOUTS, [(29, 19, 83), (50, 33, 64)]):
        assert_multiplies(backend, dtype, left, right, shape)


@pytest.mark.parametrize(("left", "right"), TRANSPOSES)
def test_every_edge_of_a_tile_is_right(backend, dtype, left, right):
    heights, depths = itertools.cycle(range(2, 27)), itertools.cycle([2, 7, 8, 9, 16, 17, 33])
    for shape in zip(heights, depths, [*range(2, 67), 127, 128, 129]):
        assert_multiplies(backend, dtype, left, right, shape)


def test_an_axis_may_have_length_one_or_zero(backend, dtype):
    for shape in itertools.product([0, 1, 19], repeat=3):
        assert_multiplies(backend, dtype, "plain", "transposed", shape)


@pytest.mark.parametrize(("left", "right"), TRANSPOSES)
@pytest.mark.parametrize(
    "shape",
    [
        (30, 1024, 70),
        (30, 2051, 70),
        (131, 513, 259),
        (700, 515, 180),
        (2100, 1025, 33),
        (49, 300, 1030),
        (530, 1100, 600),
    ],
    ids=str,
)
def test_a_product_larger_than_a_block_is_right(backend, dtype, left, right, shape):
    assert_multiplies(backend, dtype, left, right, shape)


@pytest.mark.parametrize("shape", [(5, 8192, 7), (5, 8209, 7), (17, 20_011, 33), (2, 140_001, 2)], ids=str)
def test_a_small_product_over_a_long_axis_is_right(backend, dtype, shape):
    for left, right in TRANSPOSES:
        assert_multiplies(backend, dtype, left, right, shape)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((3, 5, 7), (3, 7, 18)),
        ((3, 5, 7), (7, 18)),
        ((5, 7), (3, 7, 18)),
        ((2, 1, 5, 7), (3, 7, 18)),
        ((2, 1, 4, 5, 7), (3, 1, 7, 18)),
        ((7,), (3, 7, 18)),
        ((3, 5, 7), (7,)),
        ((37, 40, 50), (37, 50, 60)),
        ((3, 1, 70, 600), (5, 600, 70)),
        ((9, 1, 70), (70, 30)),
        ((2, 3, 2, 20, 300), (2, 1, 1, 300, 250)),
        ((900, 40), (40, 700)),
        ((2, 3, 9001), (2, 9001, 5)),
    ],
    ids=str,
)
def test_batches_broadcast_and_reach_the_epilogue(backend, dtype, left, right):
    a, b = whole_numbers(left, dtype, seed=1), whole_numbers(right, dtype, seed=2)
    c = whole_numbers((a @ b).shape, dtype)

    def function(a, b, c):
        return np.maximum(a @ b + c[::-1], c[0])

    np.testing.assert_array_equal(np.asarray(jg.jit(function, backend=backend)(a, b, c)), function(a, b, c))


def test_single_rows_that_share_a_weight_are_one_product(dtype):
    rows, weight = np.ones((8, 1, 70), dtype), np.ones((30, 70), dtype)
    (product,) = jg.jit(lambda x, w: np.tanh(x @ w.T), backend="numpy").program(rows, weight).instructions
    assert (product.epilogue.kept, product.depth) == ((8, 30), 70)


def test_a_long_product_keeps_its_digits(backend, dtype):
    a, b = np.random.default_rng(0).uniform(size=(2, 70, 30_000)).astype(dtype)
    found = jg.jit(lambda a, b: a @ b.T, backend=backend)(a, b)
    np.testing.assert_allclose(np.asarray(found), a.astype(float) @ b.astype(float).T, rtol=100 * np.finfo(dtype).eps)


def test_an_infinity_stays_in_its_own_row_and_column(backend, dtype):
    a, b = np.ones((7, 5), dtype), np.ones((5, 19), dtype)
    a[6, 4] = b[4, 18] = np.inf
    expected = (a[:, :, None] * b).sum(1)
    np.testing.assert_array_equal(np.asarray(jg.jit(np.matmul, backend=backend)(a, b)), expected)
