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


ULPS = {
    **dict.fromkeys(("fmod", "nextafter"), 0),
    **dict.fromkeys(("exp", "exp2", "log", "cbrt", "hypot", "arccos", "cosh"), 2),
    **dict.fromkeys(("expm1", "log1p", "tanh", "sin", "cos", "sinh", "arcsin", "arctan", "arctan2"), 3),
    **dict.fromkeys(("power", "arcsinh", "arccosh", "arctanh"), 3),
    "tan": 4,
}
LIBRARY_ULPS = 4.5  # NumPy and CUDA document at most 4 for these, counted from the rounded result


def hard_arguments(dtype):
    info, random = np.finfo(dtype), np.random.default_rng(0)
    edges = np.array([info.max, info.tiny, info.smallest_subnormal], dtype)
    joints = [1, 0.5, 2**0.5, 0.5**0.5, np.log(2) / 2, 20, 40, 1e5, 1e6, 2**28, info.eps, np.arccosh(info.max)]
    turning = np.concatenate([np.log(edges), np.log2(edges), np.array(joints, dtype)])
    parts = [
        [0, np.inf, np.nan, *edges],
        np.outer(turning, 1 + np.arange(-50, 50) * info.eps).ravel(),
        random.integers(0, 256, 20_000 * info.dtype.itemsize, np.uint8).view(dtype),
        random.uniform(0, 1, 2000) * info.tiny,
        *(random.uniform(0, top, 10_000) for top in (1e-3, 2, 20, 110, 750, 1e5, 1e6)),
        np.pi / 2 * np.r_[1:2000, 60_000:63_000, 600_000:602_000],
    ]
    values = np.concatenate([np.asarray(part, dtype) for part in parts])
    return np.concatenate([values, -values])


def hard_pairs(dtype):
    info, random = np.finfo(dtype), np.random.default_rng(1)
    edges = np.array([0, 0.5, 1, 2, 3, 2**23 + 1, 2**52 + 1, info.max, info.smallest_subnormal, np.inf, np.nan], dtype)
    grid = np.meshgrid(*[np.concatenate([edges, -edges])] * 2)
    x = random.choice(hard_arguments(dtype), 15_000)
    near_one = random.uniform(0.6, 1.5, len(x)).astype(dtype)
    logarithms = random.uniform(np.log(info.smallest_subnormal), np.log(info.max), len(x))
    parts = [
        (grid[0].ravel(), grid[1].ravel()),
        (x, random.permutation(x)),
        (x, x * near_one),
        (x, random.integers(-9, 10, len(x))),
        (x * random.integers(1, 1000, len(x)), x),  # quotients near whole numbers
        *((base, logarithms / np.log(base)) for base in (abs(x), near_one)),  # powers over the whole range
    ]
    return [np.concatenate(side).astype(dtype) for side in zip(*parts)]


def assert_within_ulps(found, exact, allowed, operands, label, floor=0):
    """Where the result is smaller than `floor`, the error is measured in ulps of that."""
    with np.errstate(all="ignore"):
        rounded = exact.astype(found.dtype)
        finite, zero = np.isfinite(rounded), (rounded == 0) & (found == 0)
        unit = np.spacing(np.clip(abs(rounded), floor, np.finfo(found.dtype).max / 1.5).astype(found.dtype))
        overflow, largest = np.isinf(found), np.finfo(found.dtype).max  # infinity is one step past the largest number
        errors = np.where(finite, abs(np.clip(found, -largest, largest) - exact) / unit + overflow, 0)
    np.testing.assert_array_equal(found[~finite], rounded[~finite], label)
    np.testing.assert_array_equal(np.signbit(found[zero]), np.signbit(rounded[zero]), label)
    assert errors.max() <= allowed, f"{label}{[x[errors.argmax()] for x in operands]} is {errors.max():.2f} ulps out"


def assert_accurate(backend, name, dtype):
    function = getattr(np, name)
    with np.errstate(all="ignore"):
        operands = hard_pairs(dtype) if function.nin == 2 else [hard_arguments(dtype)]
        exact = function(*(x.astype(np.longdouble) if ULPS[name] else x for x in operands))
        found = np.asarray(jg.jit(function, backend=backend)(*operands))
    assert found.dtype == dtype
    assert_within_ulps(found, exact, ULPS[name] and (ULPS[name] if backend == "cpu" else LIBRARY_ULPS), operands, name)
