import itertools

import numpy as np
import pytest
from backends.numerics import FLOATS, hard_arguments
from oracles import assert_matches_numpy, assert_same, eagerly, fetched, normal, raises_here

import jitgrad as jg
from jitgrad.trace.operand import FUNCTIONS

UFUNCS = sorted((f for f in FUNCTIONS if isinstance(f, np.ufunc) and not f.signature), key=lambda f: f.__name__)
DTYPES = ["float32", "float64", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "bool"]


def samples(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        return np.array([0, -0.0, 1, -1, 0.5, -0.25, 1.5, 2.5, -3, 7, 1e-3, 20, np.inf, -np.inf, np.nan], dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    limits = np.iinfo(dtype)
    return np.array([0, 1, 2, 7, limits.max, *([-1, -2, -7, limits.min] if limits.min else [])], dtype)


def frexp(x):
    """C leaves the exponent of an infinity or a NaN open, and Windows has its own."""
    fraction, exponent = np.frexp(x)
    return fraction, exponent * np.isfinite(x)


def reference(ufunc, *operands):
    """NumPy's result with float32 standing in for float16, or None where NumPy defines none."""
    try:
        with np.errstate(all="ignore"):
            result = ufunc(*operands)
            if np.asarray(result[0] if ufunc.nout > 1 else result).dtype == np.float16:
                return ufunc(np.float32(operands[0]), *operands[1:], dtype=np.float32 if ufunc.nout == 1 else None)
    except (TypeError, ValueError, OverflowError):
        return None
    if ufunc is np.frexp:
        return frexp(*operands)
    if ufunc is np.reciprocal and result.dtype.kind != "f":  # NumPy's value at zero depends on the processor
        return result * (operands[0] != 0)
    return result


def assert_ufuncs_match(transform, ufuncs, *operands):
    """One function applies them all, which keeps the number of kernels down. Python scalars stay literals."""
    expected = {ufunc: reference(ufunc, *operands) for ufunc in ufuncs if ufunc.nin == len(operands)}
    expected = {ufunc: value for ufunc, value in expected.items() if value is not None}

    def apply_all(*arrays):
        given = [array if isinstance(x, np.ndarray) else x for array, x in zip(arrays, operands)]
        return {ufunc.__name__: ufunc(*given) for ufunc in expected}

    label = " and ".join(str(getattr(x, "dtype", x)) for x in operands)
    found = transform(apply_all)(*operands)
    assert_same(found, {ufunc.__name__: value for ufunc, value in expected.items()}, label=label)


def pairs(first, second):
    return [np.ravel(x) for x in np.meshgrid(samples(first), samples(second))]


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "int32", "uint8", "bool"])
def test_unary_ufuncs_match_numpy(transform, dtype):
    assert_ufuncs_match(transform, UFUNCS, samples(dtype))


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "int64", "uint8", "uint64", "bool"])
def test_binary_ufuncs_match_numpy(transform, dtype):
    assert_ufuncs_match(transform, UFUNCS, *pairs(dtype, dtype))


@pytest.mark.parametrize("first", DTYPES)
def test_dtypes_promote_as_in_numpy(first):
    assert_ufuncs_match(eagerly, UFUNCS, samples(first))
    for second in DTYPES:
        assert_ufuncs_match(eagerly, UFUNCS, *pairs(first, second))


@pytest.mark.parametrize("dtype", DTYPES)
def test_python_scalars_are_weak_and_numpy_scalars_are_not(dtype):
    for scalar in (True, 0, 3, -2, 300, 1.5, -1.0, np.float32(1.5), np.float64(2), np.int16(3)):
        assert_ufuncs_match(eagerly, UFUNCS, samples(dtype), scalar)
        assert_ufuncs_match(eagerly, UFUNCS, scalar, samples(dtype))


@pytest.mark.parametrize("dtypes", [("int64", "uint64"), ("uint8", "int8"), ("int32", "float32"), ("bool", "float64")])
def test_mixed_dtypes_match_numpy(transform, dtypes):
    assert_ufuncs_match(transform, [np.add, np.less, np.equal, np.maximum], *pairs(*dtypes))


@pytest.mark.parametrize("shapes", [((), ()), ((0,), ()), ((2, 0), (1,)), ((4, 1), (1, 3)), ((2, 1, 3), (5, 1))])
def test_operands_broadcast(transform, shapes):
    assert_matches_numpy(transform, lambda a, b: (a * b + 1, a < b), *(normal(*shape) for shape in shapes))


def test_operators_are_their_ufuncs(transform):
    def operators(x, i):
        arithmetic = x + 2, 2 + x, x - 2, 2 - x, x * 2, 2 * x, x / 2, 2 / x, x // 2, 2 // x, x % 2, 2 % x, 2**x
        bits = i & 6, 6 & i, i | 6, 6 | i, i ^ 6, 6 ^ i, ~i
        return arithmetic, bits, (-x, +x, abs(x), divmod(x, 2)), (x < 0, x <= 0, x > 0, x >= 0, x == 0, x != 0)

    assert_matches_numpy(transform, operators, normal(5, dtype="float32"), np.arange(5, dtype=np.int16))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_literal_powers_match_numpy(transform, dtype):
    exponents = [0, 1, 2, 3, 7, 16, 17, -1, -2, 0.5, -0.5, 1.5, 2.0]
    assert_matches_numpy(transform, lambda x: [x**n for n in exponents], samples(dtype))


@pytest.mark.parametrize("source", ["float32", "float64", "int8", "uint64", "bool"])
def test_casts_match_numpy(transform, source):
    x = np.array([0, 1, 2.75, 100]).astype(source)
    assert_matches_numpy(transform, lambda x: [x.astype(dtype) for dtype in DTYPES], x)


def test_nan_is_true_as_a_bool(transform):
    assert_matches_numpy(transform, lambda x: (x.astype(bool), np.where(x, 1, 2)), samples("float32"))


def test_where_promotes_its_branches():
    for first, second in itertools.product(DTYPES, repeat=2):
        a, b = pairs(first, second)
        assert_matches_numpy(
            eagerly, lambda a, b: (np.where(a > b, a, b), np.where(a, b, 1), np.where(a, 0.5, b)), a, b
        )


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_clip_and_round_match_numpy(transform, dtype):
    def both(x):
        clipped = np.clip(x, -1, 2), x.clip(0), x.clip(max=1.5), np.clip(x, min=0), np.clip(1, x, x + 1)
        return clipped, np.round(x), np.around(x, 1), x.round(-1)

    assert_matches_numpy(transform, both, np.array([-26, -1.5, 0.26, 0.5, 2.5, 14]).astype(dtype))


def test_clip_ignores_a_bound_that_the_dtype_cannot_reach(transform):
    assert_matches_numpy(transform, lambda x: (np.clip(x, -1, 2), x.clip(1, 300)), np.array([0, 3, 255], np.uint8))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_logarithms_of_exact_powers_are_whole(transform, dtype):
    twos, tens = np.arange(-60, 60), np.arange(11)
    found = transform(lambda a, b: (np.log2(a), np.log10(b)))((2.0**twos).astype(dtype), (10.0**tens).astype(dtype))
    np.testing.assert_array_equal(np.asarray(found[0]), twos)
    np.testing.assert_array_equal(np.asarray(found[1]), tens)


def test_every_ufunc_of_real_numbers_is_supported():
    every = {f for f in vars(np).values() if isinstance(f, np.ufunc) and not f.signature}
    assert every - set(UFUNCS) == {np.isnat}


@pytest.mark.parametrize("dtype", ["int8", "int64", "uint64"])
def test_integer_powers_wrap_as_in_numpy(transform, dtype):
    assert_matches_numpy(transform, lambda a, b: a[:, None] ** b, samples(dtype), samples(dtype)[:5])


@pytest.mark.parametrize("dtype", FLOATS)
def test_splitting_and_scaling_a_float_are_exact(transform, dtype):
    def parts(x, n, split=np.frexp):
        return *split(x), *np.modf(x), np.ldexp(x, n), x % 2, x % -2, np.spacing(x), np.signbit(x)

    with np.errstate(all="ignore"):
        x = hard_arguments(dtype) * 1
        n = np.random.default_rng(0).integers(-3, 3, len(x)) * np.finfo(dtype).maxexp + np.arange(len(x)) % 1000
        for found, expected in zip(fetched(transform(parts)(x, n)), parts(x, n, frexp)):
            np.testing.assert_array_equal(found, expected, strict=True)
            np.testing.assert_array_equal(np.signbit(found[expected == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
def test_sinc_and_fix_match_numpy(transform, dtype):
    x = np.array([-26.5, -1.5, 0, 1e-9, 0.31, 0.33, 1, 2.5]).astype(dtype)
    assert_matches_numpy(transform, lambda x: (np.sinc(x), np.fix(x)), x)


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (np.arcsinh, [0, 1e30, -1e30], [1, 1e-30, 1e-30]),
        (np.arccosh, [1, 1.25, 1e30], [np.inf, 4 / 3, 1e-30]),
        (np.arctanh, [0, 1, -1], [1, np.inf, np.inf]),
        (np.cbrt, [0, -8], [np.inf, 1 / 12]),
        (lambda x: np.hypot(x, x), [0, 1e-30, -1e30], [0, 2**0.5, -(2**0.5)]),
        (lambda x: np.arctan2(x[0], x[1]), [1e-30, 1e-30], [5e29, -5e29]),
        (lambda x: np.fmax(x, np.float32([np.nan, 1, 2, 0])), [1, 1, 1, np.nan], [1, 0.5, 0, 0]),
        (lambda x: np.heaviside(x, x), [-1, 0, 1], [0, 1, 0]),
        (lambda x: np.logaddexp2(x, 0), [0, -np.inf, 1000], [0.5, 0, 1]),
        (lambda x: np.modf(x)[0], [-2, -0.5, 0, 2.5], [1, 1, 1, 1]),
        (lambda x: np.ldexp(x, 5) + np.frexp(x)[0], [8, -0.25], [32 + 1 / 16, 34]),
        (np.sinc, [0, 1e-20, 1], [0, -1e-20 * np.pi**2 / 3, -1]),
        (jg.grad(lambda x: np.sinc(x).sum()), [0, 1e-20], [-(np.pi**2) / 3] * 2),
    ],
)
def test_gradients_at_poles_ties_and_extremes(transform, function, x, expected):
    found = transform(jg.grad(lambda x: function(x).sum()))(np.float32(x))
    np.testing.assert_allclose(np.asarray(found), np.float32(expected), rtol=2e-6, strict=True)


@pytest.mark.parametrize(
    ("function", "kind", "message"),
    [
        (lambda x, i: x + x[:2], ValueError, r"\(3,\) and \(2,\)"),
        (lambda x, i: x & x, TypeError, "float64"),
        (lambda x, i: (x > 0) - (x < 0), TypeError, "bool"),
        (lambda x, i: i + 300, OverflowError, "300"),
        (lambda x, i: i**-1, ValueError, "negative"),
        (lambda x, i: i ** (i - 2), ValueError, "negative integer powers are not allowed: -2"),
        (lambda x, i: x << 1, TypeError, "float64"),
        (lambda x, i: np.ldexp(x, x), TypeError, "ldexp"),
        (lambda x, i: np.isnat(x), TypeError, "isnat"),
        (lambda x, i: np.floor(x * 1j), TypeError, "complex128"),
        (lambda x, i: x + None, TypeError, "NoneType"),
        (lambda x, i: x.astype(np.float16), TypeError, "float16"),
        (lambda x, i: np.where(x > 0, x), ValueError, "both of its choices"),
    ],
)
def test_bad_operands_name_the_line(transform, function, kind, message):
    with raises_here(kind, message):
        fetched(transform(function)(normal(3), np.arange(3, dtype=np.int8)))


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("dtype", ["float32", "int16"])
def test_either_operand_may_be_a_single_number(transform, dtype):
    for number in (np.dtype(dtype).type(3), np.dtype(dtype).type(-2)):
        assert_ufuncs_match(transform, UFUNCS, samples(dtype), np.array(number))
        assert_ufuncs_match(transform, UFUNCS, np.array(number), samples(dtype))
