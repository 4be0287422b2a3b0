"""Sums, extremes, orderings and products."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad import nn
from jitgrad.pytorch.operators.table import cast, row, rows
from jitgrad.trace import stable
from jitgrad.trace.array import as_array
from jitgrad.trace.functions.creation import positions


def _axes(x: Any, axes: Any) -> Any:
    """No axes stand for all of them, and a 0-d tensor takes an axis too."""
    return None if axes == () or not x.ndim else axes


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, axes=None, keepdims=False: function(x, _axes(x, axes), keepdims=keepdims)


def _total(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, axes=None, keepdims=False, *, dtype: function(cast(x, dtype), _axes(x, axes), keepdims=keepdims)


def _spread(
    function: Callable[..., Any], x: Any, axes: Any = None, *, correction: Any = None, keepdim: bool = False
) -> Any:
    return function(x, _axes(x, axes), ddof=1 if correction is None else correction, keepdims=keepdim)


def _extreme(find: Callable[..., Any], x: Any, axis: int, keepdims: bool = False) -> tuple[Any, Any]:
    """The gradient goes to the one element whose index is returned."""
    index = find(x, axis, keepdims=True)
    values = np.take_along_axis(x, index, axis)
    return (values, index) if keepdims else (values.squeeze(axis), index.squeeze(axis))


@row("sort.default")
def _sort(x: Any, axis: int = -1, descending: bool = False) -> tuple[Any, Any]:
    """Equal elements keep their order, whichever way it sorts."""
    index = x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis), axis) if descending else np.argsort(x, axis)
    return np.take_along_axis(x, index, axis), index


@row("addmm baddbmm")
def _added_product(x: Any, a: Any, b: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    product = a @ b if alpha == 1 else a @ b * alpha
    return product if beta == 0 else product + (x if beta == 1 else x * beta)


@row("_grouped_mm transformers.grouped_mm_fallback")
def _grouped_product(x: Any, weights: Any, ends: Any) -> Any:
    """Each run of rows has its own matrix. The runs depend on data, so every matrix meets every row."""
    group = (positions(len(x))[:, None] >= ends).sum(1, keepdims=True)
    return sum(np.where(group == i, x @ weights[i], 0) for i in range(len(weights)))


@row("histc")
def _histogram(x: Any, bins: int = 100, low: Any = 0, high: Any = 0) -> Any:
    return np.histogram(stable.constant(as_array(x)), bins, None if low == high else (low, high))[0]


@row("linalg_vector_norm")
def _norm(x: Any, order: Any = 2, axes: Any = None, keepdims: bool = False) -> Any:
    return np.linalg.vector_norm(x, axis=_axes(x, axes), keepdims=keepdims, ord=order)


rows({name: _total(getattr(np, name)) for name in ("sum", "mean", "prod")})
rows({name: _reduction(getattr(np, name)) for name in ("amax", "amin", "any", "all", "argmax", "argmin")})
rows(
    {
        "max.default": _reduction(np.max),
        "min.default": _reduction(np.min),
        "logsumexp": _reduction(nn.logsumexp),
        "max.dim": functools.partial(_extreme, np.argmax),
        "min.dim": functools.partial(_extreme, np.argmin),
        "var.correction": functools.partial(_spread, np.var),
        "std.correction": functools.partial(_spread, np.std),
        "var_mean.correction": lambda x, axes=None, *, correction=None, keepdim=False: (
            _spread(np.var, x, axes, correction=correction, keepdim=keepdim),
            np.mean(x, _axes(x, axes), keepdims=keepdim),
        ),
        "cumsum": lambda x, axis, *, dtype: np.cumsum(cast(x, dtype), axis),
        "cumprod": lambda x, axis, *, dtype: np.cumprod(cast(x, dtype), axis),
        "sort.stable": lambda x, *, stable, dim=-1, descending=False: _sort(x, dim, descending),
        "matmul mm bmm mv dot": lambda a, b: a @ b,
        "bilinear": lambda a, b, weight, bias=None: (
            np.einsum("...i,oij,...j->...o", a, weight, b) + (0 if bias is None else bias)
        ),
        "cdist": lambda a, b, order=2.0, mode=None: _norm(a[..., None, :] - b[..., None, :, :], order, -1),
        "logcumsumexp": lambda x, axis: np.logaddexp.accumulate(x, axis),
        "linalg_inv inverse": lambda a: np.linalg.inv(a),
        "linalg_det det": lambda a: np.linalg.det(a),
        "linalg_slogdet slogdet": lambda a: np.linalg.slogdet(a),
        "einsum": lambda equation, operands, *, path=None: np.einsum(equation, *operands),
    }
)


def _transform(function: Callable[..., Any], axes: Any) -> Callable[..., Any]:
    return lambda x, size=None, axis=axes, norm=None: function(x, size, axis, norm)


for _name in ("fft", "ifft", "rfft", "irfft"):
    _defaults = {_name: -1, f"{_name}2": (-2, -1), f"{_name}n": None}
    rows({f"fft_{name}": _transform(getattr(np.fft, name), axes) for name, axes in _defaults.items()})
