"""Reductions, shapes, products and indexing against NumPy. Each case is the source of an expression."""

import numpy as np
import pytest
from oracles import assert_matches_numpy, assert_same, eagerly, fetched, normal, raises_here

import jitgrad as jg
from jitgrad.trace.operand import FUNCTIONS

REDUCTIONS = [
    *(f"np.{name}(x)" for name in ("amax", "amin", "linalg.norm")),
    *(
        f"x.{name}(), np.{name}(x, 0), x.{name}(axis=-1, keepdims=True), x.{name}(keepdims=True)"
        for name in ("sum", "prod", "max", "min", "any", "all", "mean", "var", "std", "argmax", "argmin")
    ),
    "x.sum((0, 2)), x.max((-1, 1)), x.mean(()), x[0, 0, 0].sum(), x[0, 0, 0].argmax()",
    "x.sum(dtype=np.float64), x.sum(1, np.int32), x.mean(0, np.dtype('float32')), (x > 0).sum(0, bool)",
    "x.var(ddof=1), x.std((0, 1), ddof=1)",
    "np.linalg.norm(x, axis=1), np.linalg.norm(x[0], 'fro'), np.linalg.norm(x, 2, -1, True)",
    "np.linalg.norm(x, 1, 0), np.linalg.norm(x[0, 0], np.inf)",
    "x[:0].sum(0), x[:0].prod(), x[:0].any(0), x[:0].all(), x[:0].max(1), x[:0].argmax(-1), x[:0].mean(1)",
]
SHAPES = [
    "np.shape(x), np.ndim(x), np.size(x), np.size(x, -1), len(x), x.shape, x.ndim, x.size",
    "x.astype(np.result_type(x, np.float32, 1.0)), np.astype(x, np.result_type(x, 1))",
    "x.reshape(4, 6), x.reshape((-1, 2)), np.reshape(x, -1), x.reshape(np.array([6, 4])), x[:1, 0, 0].reshape(())",
    "x.ravel(), x.T.ravel(), x.flatten(), x.copy(), np.copy(x), x[:0].reshape(4, 0), x[:0].reshape(-1, 2)",
    "x.T, x.mT, x.transpose(), x.transpose(1, 2, 0), x.transpose((0, -1, 1)), np.transpose(x, [2, 0, 1])",
    "x.swapaxes(0, -1), np.moveaxis(x, 0, -1), np.moveaxis(x, (0, 1), (2, 0)), np.matrix_transpose(x)",
    "np.expand_dims(x, 1), np.expand_dims(x, (0, -1)), x[:1, :, :1].squeeze(), np.squeeze(x[:1, :1], 1)",
    "np.broadcast_to(x[:, :1], (5, 2, 3, 4)), np.broadcast_to(x[0, 0, 0], 3), np.broadcast_to(x[0, :1], (0, 4))",
    "np.concatenate([x, x[:1]]), np.concatenate((x, x[..., :0], x), axis=-1), np.concatenate([x, x[0]], None)",
    "np.concatenate(x), np.concatenate([x[0, 0], [1.5]]), np.concatenate([np.ones((1, 4), np.int8), x[0]])",
    "np.stack([x, x], -1), np.stack(x, 1), np.stack([x[0, 0, 0], 2]), np.stack(list(x))",
    "np.hstack([x, x]), np.hstack([x[0, 0], 1]), np.vstack([x[0], x[1, 0]])",
    "np.zeros_like(x), np.ones_like(x, bool), np.full_like(x, 2.5), np.zeros_like(x, shape=2)",
    "np.zeros(2, like=x), np.ones((2, 1), np.int8, like=x), np.full(2, 1.5, like=x), np.full((2, 4), x[0, 0], like=x)",
    "np.arange(3, like=x), np.arange(1, 7, 2, dtype=np.float32, like=x), np.arange(0, like=x)",
    "np.array([[x[0, 0, 0], 1], [2, x[1, 1, 1]]], like=x), np.asarray([1, 2], like=x), np.asarray(x, float, like=x)",
]
PRODUCTS = [
    "x @ x.mT, x[0].T @ x[1], x @ x[0].T, x[0] @ x.mT, x[:, None] @ x.mT",
    "x @ x[0, 0], x[0, :, 0] @ x, x[0, 0] @ x[1, 1], x[0, :1] @ x[0].T",
    "np.ones((5, 3)) @ x, x @ [1, 2, 3, 4], x[..., :0] @ x.mT[:, :0], x[:0] @ x[0].T",
    "x.dot(x[0].T), np.dot(x, x.mT), np.dot(x[0, 0], x.mT), np.dot(x, 2), np.dot(x[0, 0], x[0, 1])",
    "np.outer(x[0], x[1, 0]), np.outer([1, 2], x)",
]
INDEXING = [
    "x[1], x[-1, 2], x[0, 1, -4], x[np.int8(1)], x[()], x[...], x[..., 1], x[0, ..., None], x[None, :, None]",
    "x[1:], x[:, :-1], x[:, ::2, 1::2], x[::-1], x[..., 3:0:-2], x[:, 5:], x[:, -9:9], x[:, 1:1:-1], x[::-1][::-1, 1:]",
    "x[[1, 0, 1]], x[:, [-1, 0]], x[..., i], x[:, i[0]], x[:, :, i[0, 0]], x[[]], x[:, i[:0]], x[np.array(1)]",
    "x[[0, 1], [2, 0]], x[:, i, i], x[range(2), i[0]], x[[[0], [1]], :, [0, 3]], x[i % 2, i, i]",
    "x[0, :, i], x[:, 0, i], x[:, i, 0], x[:, i, None, i], x[:, i, ..., i], x[None, 1, i], x[::-1, i, 1:]",
    "x[np.array([True, False])], x[:, np.eye(3, 4, dtype=bool)], x[[True, True], :, [0, 1]]",
    "x[:, i.astype(np.uint8) % 3], x[:, [i[0, 0], 1]], np.asarray(np.eye(3), like=i)[i]",
    "np.take(x, i), x.take(i, 1), np.take(x, [3, 0], axis=-1), np.take(x, 1, 0)",
    "np.take_along_axis(x, i[:, None], 2), np.take_along_axis(x, i[:1, :, None], 1)",
    "np.take_along_axis(x, i[0], None), np.take_along_axis(np.arange(6).reshape(2, 3), i, 1)",
]
CASES = REDUCTIONS + SHAPES + PRODUCTS + INDEXING
INDEX = np.array([[2, 0], [-1, 2]])


def function_of(source):
    return eval(f"lambda x, i: ({source})")


def block(dtype):
    values = normal(2, 3, 4) * 2
    return (values > 0 if dtype == "bool" else abs(values) if dtype.startswith("u") else values).astype(dtype)


def assert_case_matches(transform, source, dtype):
    assert_matches_numpy(transform, function_of(source), block(dtype), INDEX)


@pytest.mark.parametrize("source", CASES)
def test_functions_match_numpy(transform, source):
    assert_case_matches(transform, source, "float32")


@pytest.mark.parametrize("dtype", ["float64", "int8", "int64", "uint8", "bool"])
def test_functions_match_numpy_in_other_dtypes(dtype):
    for source in CASES:
        assert_case_matches(eagerly, source, dtype)


@pytest.mark.parametrize("dtype", ["float64", "int8", "uint64", "bool"])
def test_kernels_of_each_kind_match_numpy_in_other_dtypes(transform, dtype):
    source = "x.sum(0), x.prod(-1), x.max(-1), x.min(0), x.argmax(), x @ x.mT, x[:, i], np.concatenate([x, x[:1]])"
    assert_case_matches(transform, source, dtype)


def test_the_cases_reach_every_registered_function(monkeypatch):
    """Ufuncs are not listed by hand, so they cannot be missed; nor can what is tested beside them."""
    unreached = {f for f in FUNCTIONS if not isinstance(f, np.ufunc) or f.signature}
    unreached -= {np.where, np.clip, np.round, np.around}

    def noting(original, function):
        return lambda *args, **kwargs: unreached.discard(original) or function(*args, **kwargs)

    for original, function in FUNCTIONS.items():
        monkeypatch.setitem(FUNCTIONS, original, noting(original, function))
    for source in CASES:
        assert_case_matches(eagerly, source, "float64")
    assert not unreached


def test_reductions_pass_on_nan_and_infinity(transform):
    x = np.array([[1, np.nan, 3, np.nan], [np.inf, 1, -np.inf, np.inf], [-np.inf] * 4, [2, 5, 5, 2]], np.float32)
    assert_matches_numpy(transform, lambda x: [f(x, 1) for f in (np.sum, np.max, np.min, np.argmax, np.argmin)], x)


@pytest.mark.parametrize(("shape", "axis"), [((10**6,), 0), ((10**6, 2), 0), ((2, 10**6), 1)])
def test_long_float32_sums_keep_their_digits(transform, shape, axis):
    total = transform(lambda x: x.sum(axis))(np.full(shape, 1 / 255, np.float32))
    np.testing.assert_allclose(np.asarray(total), 3921.57, atol=0.02)


def test_variance_survives_a_large_mean(transform):
    assert_same(transform(np.var)(np.float32(1e4 + np.arange(3))), np.float32(2 / 3))


def test_a_traced_mask_selects_in_eager_code_only(backend):
    assert_matches_numpy(eagerly, lambda x: x[x > 0], normal(3, 4))
    with raises_here(jg.TraceError, "np.where"):
        jg.jit(lambda x: x[x > 0], backend)(normal(3, 4))


@pytest.mark.parametrize("index", [3, -4, 2**40])
@pytest.mark.parametrize(
    "select", [lambda x, i: x[i], lambda x, i: np.take(x, i), lambda x, i: np.take_along_axis(x, i, 0)]
)
def test_an_index_out_of_range_is_reported_with_its_value(transform, select, index):
    function = transform(select)
    with raises_here(IndexError, f"index {index} is out of bounds for axis 0 with size 3"):
        fetched(function(normal(3), np.array([0, index])))
    assert_same(function(normal(3), np.array([0, -3])), normal(3)[[0, 0]])


@pytest.mark.parametrize(
    ("function", "kind", "message"),
    [
        (lambda x: x[2], IndexError, "index 2 is out of bounds"),
        (lambda x: x[0, 0, 0], IndexError, "too many indices"),
        (lambda x: x[x[0]], IndexError, "float64"),
        (lambda x: x[:1.5], TypeError, "slice"),
        (lambda x: x[::0], ValueError, "step"),
        (lambda x: x[[0, 1], [0, 1, 2]], ValueError, r"\(2,\) and \(3,\)"),
        (lambda x: x[np.ones(3, bool)], IndexError, "mask"),
        (lambda x: x[:0][[0]], IndexError, "empty"),
        (lambda x: x @ x, ValueError, r"\(2, 3\) and \(2, 3\)"),
        (lambda x: x @ 2, ValueError, "matmul"),
        (lambda x: x.reshape(4, -1), ValueError, r"\(2, 3\) to \(4, -1\)"),
        (lambda x: x.reshape(6 / 2, 2), TypeError, "integers"),
        (lambda x: x.reshape(3, 2, order="F"), jg.TraceError, "order"),
        (lambda x: x.transpose(0, 0), ValueError, "repeated"),
        (lambda x: x.squeeze(0), ValueError, "squeeze"),
        (lambda x: x.sum(2), np.exceptions.AxisError, "axis 2"),
        (lambda x: x[:0].max(), ValueError, "empty"),
        (lambda x: np.broadcast_to(x, 3), ValueError, "broadcast"),
        (lambda x: np.concatenate([x, x.T]), ValueError, r"\(2, 3\) and \(3, 2\)"),
        (lambda x: np.concatenate(iter(x)), TypeError, "list or tuple"),
        (lambda x: np.stack([x, x.T]), ValueError, r"\(2, 3\) and \(3, 2\)"),
        (lambda x: np.linalg.norm(x, "nuc"), jg.TraceError, "nuc"),
    ],
)
def test_bad_shapes_name_the_line(transform, function, kind, message):
    with raises_here(kind, message):
        transform(function)(normal(2, 3))


def test_float32_parameters_in_a_float64_product_warn_once(recwarn):
    weights = jg.Variable(normal(3, 2, dtype="float32"))
    function = jg.jit(lambda x: x @ weights, "numpy")
    for rows in (2, 4):
        function(normal(rows, 3))
    assert [(warning.category, warning.filename) for warning in recwarn] == [(RuntimeWarning, __file__)]
