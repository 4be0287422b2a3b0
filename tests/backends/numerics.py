"""Checks of products and of elementary functions, for any backend and for each CPU target."""

import numpy as np

import jitgrad as jg

FLOATS = [np.float32, np.float64]

# Each takes an array and the shape wanted from it, and lays its first elements out differently.
LAYOUTS = {
    "plain": lambda x, m, n: x[: m * n].reshape(m, n),
    "transposed": lambda x, m, n: x[: m * n].reshape(n, m).T,
    "reversed": lambda x, m, n: x[: m * n].reshape(m, n)[::-1, ::-1],
    "upside down": lambda x, m, n: x[: m * n].reshape(m, n)[::-1],
    "strided": lambda x, m, n: x[: 2 * m * n].reshape(m, 2 * n)[:, ::2],
    "repeated": lambda x, m, n: np.broadcast_to(x[:n], (m, n)),
}


def whole_numbers(shape, dtype, seed=0):
    """Sums of these are exact in any order."""
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(dtype)


def product(a, b, left, right, rows, depth, columns):
    return LAYOUTS[left](a, rows, depth) @ LAYOUTS[right](b, depth, columns)


def assert_multiplies(backend, dtype, left, right, shape, place=np.asarray):
    rows, depth, columns = shape
    a = whole_numbers(rows * depth * (1 + (left == "strided")), dtype, seed=1)
    b = whole_numbers(depth * columns * (1 + (right == "strided")), dtype, seed=2)
    found = jg.jit(product, backend=backend)(place(a), place(b), left, right, *shape)
    expected = product(a, b, left, right, *shape)
    np.testing.assert_array_equal(np.asarray(found), expected, f"{left} @ {right}, {shape}", strict=True)


ULPS = {"exp": 2, "expm1": 3, "log": 2, "log1p": 3, "tanh": 3, "sin": 3, "cos": 3}


def hard_arguments(dtype):
    info, random = np.finfo(dtype), np.random.default_rng(0)
    edges = np.array([info.max, info.tiny, info.smallest_subnormal], dtype)
    turning = np.concatenate([np.log(edges), np.array([1, 0.5, 2**0.5, 0.5**0.5, np.log(2) / 2, 20, 40, 1e6], dtype)])
    parts = [
        [0, np.inf, np.nan, *edges],
        np.outer(turning, 1 + np.arange(-50, 50) * info.eps).ravel(),
        random.integers(0, 256, 20_000 * info.dtype.itemsize, np.uint8).view(dtype),
        random.uniform(0, 1, 2000) * info.tiny,
        *(random.uniform(0, top, 10_000) for top in (1e-3, 2, 20, 110, 750, 1e6)),
        np.pi / 2 * np.r_[1:2000, 600_000:602_000],
    ]
    values = np.concatenate([np.asarray(part, dtype) for part in parts])
    return np.concatenate([values, -values])


def assert_accurate(backend, name, dtype):
    function, info = getattr(np, name), np.finfo(dtype)
    with np.errstate(all="ignore"):
        x = hard_arguments(dtype)
        exact = function(x.astype(np.longdouble))
        rounded, found = exact.astype(dtype), np.asarray(jg.jit(function, backend=backend)(x))
        finite = np.isfinite(rounded)
        unit = np.spacing(np.minimum(abs(rounded), info.max / 1.5))
        errors = np.where(finite, abs(found - exact) / unit, 0)
    assert found.dtype == dtype
    np.testing.assert_array_equal(found[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(found[x == 0]), np.signbit(rounded[x == 0]))
    allowed = 4 if backend == "numpy" else ULPS[name]  # NumPy's own bound
    assert errors.max() <= allowed, f"{name}({x[errors.argmax()]!r}) is {errors.max():.2f} ulps out"
