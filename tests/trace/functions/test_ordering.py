"""Sorts and scans, against NumPy."""

import numpy as np
import pytest
from oracles import assert_matches_numpy, assert_same, normal, raises_here

import jitgrad as jg

# On either side of the lengths at which kernels merge runs, or cut a row into parts.
SHAPES = [(2,), (9,), (3, 33), (5000, 5), (2, 3, 130), (3, 2500), (4100, 129)]


def awkward(shape, dtype):
    """Many ties, both zeros, infinities and NaN."""
    x = np.round(normal(*shape) * 3)
    if np.dtype(dtype).kind == "f":
        return np.choose(x.astype(int) % 7, [x, np.nan, np.inf, -np.inf, -0.0, -np.nan, x]).astype(dtype)
    return (x.astype(np.int64) * (1 + (1 << 60))).astype(dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
def test_sorts_are_stable_with_nan_last(transform, dtype):
    def sorts(arrays):
        return [(np.argsort(x, kind="stable"), np.sort(x)) for x in arrays]

    assert_matches_numpy(transform, sorts, [awkward(shape, dtype) for shape in SHAPES])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_sort_keeps_the_bits_of_zeros_and_nans_in_their_order(transform, dtype):
    x = awkward((3, 300), dtype)
    assert np.asarray(transform(np.sort)(x)).tobytes() == np.sort(x, stable=True).tobytes()


@pytest.mark.parametrize("dtype", ["float64", "int64"])
def test_keys_that_differ_only_in_their_last_bits_are_told_apart(transform, dtype):
    random = np.random.default_rng(0)
    rows = [random.integers(-3, 3, (2, n)) * (1 << 61) + random.integers(n, size=(2, n)) for n in (2, 17, 64, 65, 3000)]
    arrays = [x.view(dtype) for x in rows]
    assert_matches_numpy(transform, lambda arrays: [np.argsort(x, stable=True) for x in arrays], arrays)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
def test_scans_of_short_and_long_rows_match_numpy(transform, dtype):
    def scans(arrays):
        return [(np.cumsum(x, -1), np.cumprod(x, -1), np.cumsum(x, 0)) for x in arrays]

    arrays = [np.where(normal(*shape) < 0, -1, 1).astype(dtype) for shape in [*SHAPES, (1_100_000,)]]
    for x in arrays:
        x[..., 1] = 3
    assert_matches_numpy(transform, scans, arrays)


def test_other_dtypes_follow_numpy(transform):
    def routines(arrays):
        return [(np.cumsum(x), np.cumprod(x, dtype=x.dtype), np.argsort(x, stable=True), np.sort(x)) for x in arrays]

    assert_matches_numpy(transform, routines, [awkward((40,), dtype) for dtype in ("bool", "int8", "uint64")])


def test_axes_and_edge_shapes_follow_numpy(transform):
    def routines(x, empty, scalar):
        return [
            *(function(x, axis=axis) for function in (np.cumsum, np.sort) for axis in (None, 0, -2)),
            *(function(y, axis=1) for function in (np.cumprod, np.sort, np.argsort) for y in (empty, x[:, :1])),
            np.cumsum(scalar),
            np.argsort(scalar),
            np.cumulative_sum(x[0, 1], include_initial=True),
            np.cumulative_prod(x, axis=1, include_initial=True),
        ]

    assert_matches_numpy(transform, routines, normal(2, 3, 4), np.zeros((3, 0)), np.array(2.0))


def test_a_long_float32_scan_keeps_its_digits(transform):
    x = np.full(10**6, 1 / 255, np.float32)
    assert_same(transform(np.cumsum)(x), np.cumsum(x, dtype=np.float64).astype(np.float32))


@pytest.mark.parametrize(
    ("function", "kind", "message"),
    [
        (lambda x: np.sort(x, 2), np.exceptions.AxisError, "axis 2"),
        (lambda x: np.sort(x, kind="bubble"), ValueError, "bubble"),
        (lambda x: np.argsort(x, order="name"), jg.TraceError, "order"),
        (lambda x: np.cumulative_sum(x), ValueError, "needs an `axis`"),
    ],
)
def test_bad_arguments_are_named(function, kind, message):
    with raises_here(kind, message):
        jg.jit(function, "numpy")(normal(2, 3))
