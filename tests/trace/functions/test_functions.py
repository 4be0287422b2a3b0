"""Reductions, shapes, products and indexing against NumPy. Each case is the source of an expression."""

import re
from pathlib import Path

import numpy as np
import optree
import pytest
from derivatives import assert_two_orders_match
from oracles import assert_matches_numpy, assert_same, eagerly, fetched, normal, raises_here

import jitgrad as jg
from jitgrad.graph.node import ancestors
from jitgrad.trace.advice import name_of
from jitgrad.trace.operand import FUNCTIONS

REDUCTIONS = [
    *(f"np.{name}(x)" for name in ("amax", "amin", "linalg.norm")),
    *(
        f"x.{name}(), np.{name}(x, 0), x.{name}(axis=-1, keepdims=True), x.{name}(keepdims=True)"
        for name in ("sum", "prod", "max", "min", "any", "all", "mean", "var", "std", "argmax", "argmin")
    ),
    "x.sum((0, 2)), x.max((-1, 1)), x.mean(()), x[0, 0, 0].sum(), x[0, 0, 0].argmax()",
    "x[0, 0, 0].sum(0), x[0, 0, 0].max(-1, keepdims=True), x[0, 0, 0].argmin(-1), x[0, 0, 0].any(0)",
    "x.sum(dtype=np.float64), x.sum(1, np.int32), x.mean(0, np.dtype('float32')), (x > 0).sum(0, bool)",
    "x.var(ddof=1), x.std((0, 1), ddof=1)",
    "np.linalg.norm(x, axis=1), np.linalg.norm(x[0], 'fro'), np.linalg.norm(x, 2, -1, True)",
    "np.linalg.norm(x, 1, 0), np.linalg.norm(x[0, 0], np.inf)",
    "x[:0].sum(0), x[:0].prod(), x[:0].any(0), x[:0].all(), x[:0].max(1), x[:0].argmax(-1), x[:0].mean(1)",
]
# These are written in the functions above, so only a sample of them needs kernels of its own.
COMPOSITES = [
    "x.sum(1, where=x > 0), x.prod(where=x > 1, initial=2), x.max(0, where=x < 1, initial=0), x[:0].min(initial=1)",
    "x.any(1, where=x < 0), x.all(where=x > 0), x.mean(2, where=M), x.var(2, where=M, ddof=1), x.std(where=M)",
    "np.add.reduce(x), np.multiply.reduce(x, 2, keepdims=True), np.maximum.reduce(x, None), np.add.reduce(x, 1, float)",
    "np.minimum.reduce(x, initial=1), np.logical_or.reduce(x), np.logical_and.reduce(x, 1), np.add.reduce(x[0, 0, 0])",
    "np.logaddexp.reduce(x / 2, 1), np.add.accumulate(x, 1), np.multiply.accumulate(x), np.add.outer(x[0], x[1, 0])",
    "np.multiply.outer([1, 2], x), np.add(x, 1, dtype=float), np.multiply(x, x, out=x.copy(), where=M)",
    "[np.linalg.norm(x, p, 1) for p in (0, 3, 0.5, -1, -np.inf)], np.linalg.vector_norm(x, axis=(0, 2), ord=1)",
    "[np.linalg.norm(x, p, (2, 1)) for p in (1, -1, np.inf, -np.inf)], np.linalg.matrix_norm(x, keepdims=True)",
    "[np.linalg.norm(x, p, (2, 0), k) for p in (2, -2, 'nuc') for k in (False, True)], np.linalg.norm(x[0], 2)",
    "[np.quantile(x * 1, [0, 0.3, 0.8], 2, method=m) for m in ('lower', 'higher', 'nearest', 'midpoint')]",
    "np.nanquantile(np.where(M, x, np.nan), 0.3, 2, keepdims=True)",
    "np.nanmedian(np.where(M, x, np.nan), 2), np.nanpercentile(np.where(M, x, np.nan), [10, 100], (0, 2))",
    "np.gradient(x * 1, [0, 1, 3], axis=1, edge_order=2), np.interp(x, [5, 0.5, -1], x[0, :, 0], period=2.25)",
    "[np.pad(x * 1, (1, 2), m) for m in ('mean', 'maximum', 'median')], np.pad(x / 2, 2, 'linear_ramp', end_values=3)",
    "[f.reduceat(x, [0, 3, 1, 1], 2) for f in (np.add, np.maximum, np.minimum)], np.lexsort((x[0], x[1] > 0))",
    "x.compress([True, False, True], 1), (x[0] > 0).astype(int).choose([x[0], x[1]]), x.argpartition(1).shape",
    "np.ptp(x * 1, 1), np.count_nonzero(x, 0), np.average(x), np.average(x, 1, [1, 2, 3], True, keepdims=True)",
    "np.average(x, (2, 0), np.arange(8).reshape(4, 2)), np.average(x, weights=x * x + 1), np.average(x, 0, None, True)",
    "np.cov(x[0]), np.cov(x[0], x[1], False, True), np.cov(x[0, 0], ddof=2), np.corrcoef(x[0] + np.eye(3, 4))",
    "np.median(x * 1), np.median(x * 1, 1), np.quantile(x.astype(float), [0, 0.3, 1], (0, 2), keepdims=True)",
    "np.percentile(x * 1, 40, -1), np.nansum(x), np.nanprod(x, 0), np.nanmean(x, 1), np.nanvar(x), np.nanstd(x, 2)",
    "np.nanmax(x, 0), np.nanmin(x), np.nan_to_num(x), np.isclose(x, x[0], 0.5), np.allclose(x, 1), np.isin(i, [2, 5])",
    "np.array_equal(x, x), np.array_equal(x, i), np.isposinf(x), np.isneginf(x), np.iscomplexobj(x), np.isrealobj(x)",
    "x.real, x.imag, x.conj(), x.itemsize, x.nbytes, round(x[0, 0, 0] / 3), divmod(7, i + 2), x.flatten('F')",
    "np.select([x > 1, x < 0], [x, 2 * x], 5), np.diff(x), np.diff(x, 2, 1), np.diff(x, 0), np.diff(x, 1, 0, 0, x)",
    "np.gradient(x * 1), np.gradient(x * 1, [0, 1, 3], axis=1), np.gradient(x[0] * 1, 0.5, 2)",
    "np.trapezoid(x), np.trapezoid(x, [0, 1, 3], axis=1), np.trapezoid(x, x * 2, axis=0), np.trapezoid(x, dx=0.5)",
    "np.polyval([1, 2, 3], x), np.polyval(x[0, 0], 0.5), np.vander(x[0, 0]), np.vander(x[0, 0], 2, True)",
    "np.interp(x, [-1, 0.5, 2], x[0, :, 0]), np.interp(x, np.linspace(-2, 2, 50), np.arange(50) ** 2, 7, -7)",
    "np.interp(x, [1], [2]), np.searchsorted([0, 1, 1], x), np.searchsorted(np.arange(-20, 20) // 2, x, 'right')",
    "[f(x[0, 0], x[1, 1, :n], m) for f in (np.convolve, np.correlate) for n in (3, 4) for m in MODES]",
    "[f(x[0, 0, :2], x[1].ravel(), m) for f in (np.convolve, np.correlate) for m in MODES], np.convolve(x.ravel(), F)",
    "[f(x.ravel(), x.ravel()[3:21] * 2, m) for f in (np.convolve, np.correlate) for m in MODES]",
    "np.bincount(i.ravel() + 1, minlength=5), np.bincount([0, 2, 2, 1], x[0, 0], 3)",
    "np.empty(0, like=x), np.empty_like(x[:0]), np.eye(3, like=x), np.eye(2, 4, 1, int, like=x), np.tri(3, like=x)",
    "np.identity(2, like=x), np.array(x, ndmin=4, like=x), np.asanyarray(x, like=x), np.ascontiguousarray(x, like=x)",
    "np.linspace(x[0], 3, 4), np.linspace(0, x[0, 0], 3, False, True, axis=1), np.logspace(0, x[0, 0], 3)",
    "np.meshgrid(x[0, 0], i), np.meshgrid(x[0, 0], [1, 2], i, indexing='ij', sparse=True), np.broadcast_arrays(x, M)",
    "np.atleast_1d(x[0, 0, 0]), np.atleast_2d(x[0, 0], x), np.atleast_3d(x[0], x[0, 0]), np.rollaxis(x, 0, 3)",
    "np.dstack([x[0], x[1]]), np.column_stack([x[0], x[1, :, 0]]), np.append(x, 1), np.append(x, x, 1)",
    "np.block([[x[0], x[1]], [np.ones(8)]]), np.block([1, x[0, 0]]), np.stack([x, x], dtype=float)",
    "x.reshape(4, 6, order='F'), np.linalg.matrix_transpose(x), x.take(i + 3, 1, mode='wrap'), x.take(i, mode='clip')",
    "np.split(x, 2, -1), np.split(x, [1, 5], 1), np.array_split(x, 3, 2), np.unstack(x, axis=1)",
    "np.vsplit(x, 2), np.hsplit(x, 3), np.hsplit(x[0, 0], 2), np.dsplit(x, [3])",
    "np.flip(x), np.flip(x, (0, 2)), np.flipud(x), np.fliplr(x), [np.rot90(x, k, (2, 1)) for k in range(-1, 3)]",
    "np.roll(x, 5), np.roll(x, -1, 1), np.roll(x, (1, 6), (0, 2)), np.roll(x, 0, 0), np.roll(x, i[0, 0], 2)",
    "np.tile(x, 2), np.tile(x[0], (2, 1, 3)), np.tile(x, 1), x.repeat(2), x.repeat(3, 1), np.repeat(x, [0, 2, 1], 1)",
    "np.delete(x, 1, 1), np.delete(x, slice(None, None, 2)), np.insert(x, 1, 0, 2), np.insert(x[0, 0], [0, 4], 1)",
    "np.insert(x[0], 1, x[1, :, 0], 1), np.insert(x[0], [1], x[1], 0), np.insert(x, 3, x[0, 0])",
    "[np.lib.stride_tricks.sliding_window_view(x, *w) for w in [((1, 2, 3),), (2, -1), ((2, 2), (2, 2)), (4, 2)]]",
    "np.pad(x, 1), np.pad(x, 0), np.pad(x[0], ((1, 0), (2, 3)), constant_values=((1, 2), (3, 4)))",
    "[np.pad(x[0], w, m) for w in ((1, 2), (9, 0)) for m in ('edge', 'reflect', 'symmetric', 'wrap')]",
    "x.diagonal(), [x.diagonal(k, 2, 1) for k in (-5, -1, 2, 3)], x.trace(), np.trace(x, 1, 1, 2), np.diag(x[0], 1)",
    "np.diag(x[0, 0]), np.diag(x[0, 0], -2), np.diagflat(i, 1), np.linalg.diagonal(x), np.linalg.trace(x, offset=1)",
    "np.tril(x), np.triu(x, 1), np.tril(x[0, 0], -1), i[np.diag_indices_from(i)], np.mean(x, out=None)",
    "x[0][np.tril_indices_from(x[0], -1)], x[0][np.triu_indices_from(x[0])]",
    "np.tensordot(x, x.T, 1), np.tensordot(x, x, ([0, 2], [0, 2])), np.tensordot(i, x, 0), np.tensordot(x, x, 3)",
    "np.inner(x, x[0]), np.inner(x, 2), np.vdot(x, x), np.vecdot(x, x[0]), np.linalg.vecdot(x, x, axis=1)",
    "np.kron(x[0], i), np.kron(x, x[0, 0]), np.cross(x.mT * 1, [1, 2, 3]), np.linalg.cross(x * 1, x[::-1] * 1, axis=1)",
    "np.linalg.matmul(x, x.mT), np.linalg.outer(x[0, 0], i[0]), np.linalg.tensordot(x, x[0], axes=2)",
    "np.linalg.multi_dot([i[0], x[:, 0], x[0].T, x[1]]), [np.linalg.matrix_power(x[..., :3], n) for n in (0, 1, 3)]",
    "np.einsum('bij,bkj->bik', x, x), np.einsum('bij,bij', x, x), np.einsum('bi,jA', x[0], x[1]), np.einsum('kji', x)",
    "np.einsum('...j,...j->...', x, x[0]), np.einsum('a...,a', x, x[:, 0, 0]), np.einsum('ij,ij->j', x[0, :1], x[1])",
    "np.einsum('aii->ai', x[..., :3]), np.einsum('ii', i), np.einsum('iii,', x[:, :2, :2], 2), np.einsum('abc->b', x)",
    "np.einsum(x, [0, ..., 1], x[0, 0], [1], [..., 0]), np.einsum(i, [1, 0]), np.einsum('i,i', x[0, 0], F[:4])",
    "np.einsum('ab,cb,cd,ed,e,f,f->a', x[0], x[1], x[1], x[0], x[0, :, 0], x[0, 0], x[0, 1], optimize=True)",
    *(["np.matvec(x, x[0, 0]), np.vecmat(x[..., 0], x)"] if hasattr(np, "matvec") else []),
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
CONSTANTS = {"M": np.array([True, False, True, True]), "F": normal(20), "MODES": ("valid", "same", "full")}
INDEX = np.array([[2, 0], [-1, 2]])


def function_of(source):
    return eval(f"lambda x, i: ({source})", {"np": np, **CONSTANTS})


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


@pytest.mark.parametrize("source", COMPOSITES)
def test_composites_match_numpy(source):
    for dtype in ("float32", "float64", "int64"):
        assert_case_matches(eagerly, source, dtype)


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("source", COMPOSITES)
def test_composites_match_numpy_on_each_backend(backend, source):
    assert_case_matches(lambda function: jg.jit(function, backend), source, "float64")


def floats_in(results):
    return [y for y in optree.tree_leaves(results) if getattr(y, "dtype", None) == np.float64]


@pytest.mark.sampled(every=15)
@pytest.mark.parametrize("source", COMPOSITES)
def test_composites_have_gradients_to_second_order(transform, source):
    def loss(x):
        results = floats_in(function_of(source)(x, np.asarray(INDEX, like=x)))
        return sum(((np.sin(y / 50) * normal(*y.shape)).sum() for y in results), x.sum())

    assert_two_orders_match(loss, block("float64"), transform)


@pytest.mark.parametrize("source", CASES + COMPOSITES)
def test_results_are_views_or_copies_as_in_numpy(source):
    def overwritten(x, i):
        x = x.copy()
        results = function_of(source)(x, i)
        x[...] = 7
        return results

    try:
        assert_matches_numpy(eagerly, overwritten, block("float64"), INDEX)
    except jg.TraceError as refusal:
        assert "may or may not share" in str(refusal)


@pytest.mark.parametrize("dtype", ["float64", "int8", "uint64", "bool"])
def test_kernels_of_each_kind_match_numpy_in_other_dtypes(transform, dtype):
    source = "x.sum(0), x.prod(-1), x.max(-1), x.min(0), x.argmax(), x @ x.mT, x[:, i], np.concatenate([x, x[:1]])"
    assert_case_matches(transform, source, dtype)


def test_the_cases_reach_every_registered_function(monkeypatch):
    """A function also counts if another test file spells out `np.NAME`. Ufuncs are tested from the registry."""
    others = set(Path(__file__).parents[2].rglob("test_*.py")) - {Path(__file__)}
    elsewhere = "".join(x.read_text("utf-8") for x in others)
    unreached = {f for f in FUNCTIONS if not isinstance(f, np.ufunc) or f.signature}
    unreached = {f for f in unreached if not (getattr(f, "__module__", "") or "").startswith(("jitgrad", "_operator"))}

    def noting(original, function):
        return lambda *args, **kwargs: unreached.discard(original) or function(*args, **kwargs)

    for original, function in FUNCTIONS.items():
        monkeypatch.setitem(FUNCTIONS, original, noting(original, function))
    for source in CASES + COMPOSITES:
        assert_case_matches(eagerly, source, "float64")
    assert not [name for name in map(name_of, unreached) if not re.search(rf"np\.{name}\b", elsewhere)]


def test_reductions_pass_on_nan_and_infinity(transform):
    x = np.array([[1, np.nan, 3, np.nan], [np.inf, 1, -np.inf, np.inf], [-np.inf] * 4, [2, 5, 5, 2]], np.float32)
    assert_matches_numpy(transform, lambda x: [f(x, 1) for f in (np.sum, np.max, np.min, np.argmax, np.argmin)], x)


def test_functions_that_skip_nan_give_it_no_gradient(transform):
    x = np.array([[1, np.nan, 3, 0.5], [2, 5, np.nan, np.nan]])
    skipping = (np.nansum, np.nanprod, np.nanmean, np.nanvar, np.nanstd, np.nanmax, np.nanmin)
    assert_matches_numpy(transform, lambda x: [f(x, 1) for f in (*skipping, np.median)] + [np.nan_to_num(x / 0)], x)
    gradient = fetched(transform(jg.grad(lambda x: sum(f(x) for f in skipping)))(x))
    assert np.isfinite(gradient).all() and not gradient[np.isnan(x)].any()


@pytest.mark.parametrize("order", [0.5, 1, 2, 3, np.inf])
def test_a_norm_has_no_gradient_at_zero(order):
    assert_same(jg.grad(np.linalg.norm)(np.zeros(2), order), np.zeros(2))


@pytest.mark.parametrize(
    "chain", [lambda a, v: np.einsum("ij,jk,kl,l", a, a, a, v), lambda a, v: np.linalg.multi_dot([a, a, a, v])]
)
def test_a_chain_of_products_starts_from_its_vector(chain):
    def largest(a, v):
        return max(node.size for node in ancestors([chain(a, v).node]) if node.op == "matmul")

    assert eagerly(largest)(normal(8, 8), normal(8)) == 8


def test_bincount_has_a_fixed_length_when_compiled(backend):
    with raises_here(jg.TraceError, "minlength"):
        jg.jit(lambda i: np.bincount(i), backend)(np.arange(3))
    with raises_here(ValueError, "length 2 has no bin 2"):
        fetched(jg.jit(lambda i: np.bincount(i, minlength=2), backend)(np.arange(3)))
    assert_matches_numpy(eagerly, np.bincount, np.array([3, 1, 1]))


def test_a_traced_mask_selects(transform):
    assert_matches_numpy(transform, lambda x: x[x > 0], normal(3, 4))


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
        (lambda x: x.reshape(3, 2, order="A"), jg.TraceError, "order"),
        (lambda x: x.transpose(0, 0), ValueError, "repeated"),
        (lambda x: x.squeeze(0), ValueError, "squeeze"),
        (lambda x: x.sum(2), np.exceptions.AxisError, "axis 2"),
        (lambda x: x[:0].max(), ValueError, "empty"),
        (lambda x: np.broadcast_to(x, 3), ValueError, "broadcast"),
        (lambda x: np.concatenate([x, x.T]), ValueError, r"\(2, 3\) and \(3, 2\)"),
        (lambda x: np.concatenate(iter(x)), TypeError, "list or tuple"),
        (lambda x: np.stack([x, x.T]), ValueError, r"\(2, 3\) and \(3, 2\)"),
        (lambda x: x.max(where=x > 0), ValueError, "initial="),
        (lambda x: np.less(x, 1, dtype=bool), jg.TraceError, "astype"),
        (lambda x: np.exp(x, order="F"), jg.TraceError, "exp does not support order="),
        (lambda x: np.cov(x, aweights=-abs(x[0])), ValueError, "aweights cannot be negative"),
        (lambda x: np.setdiff1d(x, x), jg.TraceError, "setdiff1d has a shape that depends on data"),
        (lambda x: np.subtract.accumulate(x), jg.TraceError, "subtract.accumulate is not supported.*loop"),
        (lambda x: np.pad(x, 1, "empty"), jg.TraceError, "empty.*np.concatenate"),
        (lambda x: np.pad(x, -1), ValueError, "cannot pad"),
        (lambda x: np.split(x, 2, 1), ValueError, "equal parts"),
        (lambda x: np.repeat(x, [1, 2], 1), ValueError, "cannot repeat"),
        (lambda x: np.tensordot(x, x, 1), ValueError, "cannot sum"),
        (lambda x: np.cross(x.ravel(), x.ravel()), ValueError, "length 3"),
        (lambda x: np.einsum("ij,jk", x, x), ValueError, r"\(2, 3\) and \(2, 3\)"),
        (lambda x: np.einsum("ii", x), ValueError, "unequal"),
        (lambda x: np.einsum("ijk", x), ValueError, "do not fit"),
        (lambda x: np.einsum("ij->k", x), ValueError, "output"),
        (lambda x: np.einsum("...j->j", x), ValueError, "output"),
        (lambda x: np.einsum("ij,j", x), ValueError, "2 operands"),
        (lambda x: np.average(x, weights=x[0]), ValueError, "weights"),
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
