"""Dense layers and embeddings."""

from typing import Any, Self

import numpy as np

from jitgrad.autodiff.transforms import stop_gradient
from jitgrad.errors import error
from jitgrad.graph import build
from jitgrad.graph.node import describe
from jitgrad.nn import init
from jitgrad.nn.arguments import cast_like, require_size
from jitgrad.nn.module import Module
from jitgrad.nn.parameter import Parameter, draw_initial, filled
from jitgrad.trace.array import Array, as_array, check_range
from jitgrad.trace.eager import recorded
from jitgrad.trace.inputs import supported
from jitgrad.trace.stable import overridable


@overridable
def linear(x: Any, weight: Any, bias: Any = None) -> Any:
    """`x @ weight.T + bias`, for a weight of shape (outputs, inputs)."""
    x, weight = as_array(x), as_array(weight)
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:]:
        raise error(ValueError, f"an input of shape {x.shape} does not fit a weight of shape {weight.shape}")
    if bias is not None and np.shape(bias) != weight.shape[:1]:
        raise error(ValueError, f"a bias of shape {np.shape(bias)} does not fit a weight of shape {weight.shape}")
    return x @ weight.T if bias is None else x @ weight.T + bias


class Linear(Module):
    """`nn.linear` on the last axis. Weight and bias start uniform within `1 / sqrt(in_features)` of zero."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True, *, dtype: Any = None) -> None:
        self.in_features = require_size("in_features", in_features)
        self.out_features = require_size("out_features", out_features)
        self.weight = filled((self.out_features, self.in_features), dtype=dtype)
        self.bias = filled(self.out_features, dtype=dtype) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws the initial values again."""
        draw_initial([self.weight, self.bias], self.in_features)

    def forward(self, x: Any) -> Any:
        return linear(cast_like(x, self.weight), self.weight, self.bias)


def _within(indices: Any, count: int, noun: str, plural: str) -> Array:
    """The indices as int64. A negative one is an error: it would silently count from the end."""
    indices = as_array(indices)
    if indices.dtype.kind not in "iu":
        raise error(TypeError, f"{noun} numbers must be integers, not {indices.dtype}")
    indices = indices.astype(np.int64)
    check_range(indices, 0, count, IndexError, f"{noun} {{}} is out of range for {count} {plural}")
    return indices


def _padding_row(padding_idx: int | None, rows: int) -> int | None:
    if padding_idx is not None and not -rows <= padding_idx < rows:
        raise error(ValueError, f"padding_idx {padding_idx} is out of range for {rows} embeddings")
    return None if padding_idx is None else int(padding_idx) % rows


@overridable
def embedding(indices: Any, weight: Any, padding_idx: int | None = None) -> Any:
    """The rows of `weight` at `indices`. The row at `padding_idx` gets no gradient."""
    weight = as_array(weight)
    if weight.ndim != 2 or not len(weight):
        raise error(ValueError, f"an embedding's weight must be a matrix with some rows, not of shape {weight.shape}")
    indices, padding = _within(indices, len(weight), "index", "embeddings"), _padding_row(padding_idx, len(weight))
    rows: Any = Array(build.take(weight.node, indices.ravel().node, 0))
    if padding is not None:
        rows = np.where(indices.reshape(indices.size, 1) == padding, stop_gradient(rows), rows)
    return rows.reshape(*indices.shape, weight.shape[1])


def _bags_from(offsets: Any, count: int, include_last: bool) -> tuple[Any, Any]:
    """The bag of each of `count` indices, and where each bag ends. Indices after the last bag are in one more."""
    offsets = as_array(offsets)
    if offsets.ndim != 1 or offsets.dtype.kind not in "iu" or len(offsets) < include_last:
        raise error(ValueError, f"offsets must be a vector of integers, not {describe(offsets.shape, offsets.dtype)}")
    offsets = offsets.astype(np.int64)
    check_range(offsets[:1], 0, 1, ValueError, "the first offset must be 0, not {}")
    check_range(offsets, 0, count + 1, ValueError, f"offset {{}} is out of range for {count} indices")
    check_range(offsets[1:] - offsets[:-1], 0, count + 1, ValueError, "offsets must not decrease, but a step is {}")
    ends = offsets[1:] if include_last else np.append(offsets, count)[1:]
    return np.bincount(ends, minlength=count + 1)[:count].cumsum(), ends


def _sums(values: Any, bags: Any, count: int) -> Any:
    totals = np.zeros((count + 1, *values.shape[1:]), values.dtype, like=values)
    np.add.at(totals, bags, values)
    return totals[:count]


def _running_maxima(rows: Any, bags: Any, longest: int) -> Any:
    """Within each bag. Of equal elements the first is taken, and so gets the gradient."""
    reach = 1
    while reach < longest:
        before, own = rows[:-reach], rows[reach:]
        is_kept = (bags[:-reach] == bags[reach:])[:, None] & ((before >= own) | np.isnan(before))
        rows, reach = np.concatenate([rows[:reach], np.where(is_kept, before, own)]), 2 * reach
    return rows


def _checked_mode(mode: str) -> str:
    if mode not in ("sum", "mean", "max"):
        raise error(ValueError, f"mode must be 'sum', 'mean' or 'max', not {mode!r}")
    return mode


@overridable
def embedding_bag(
    indices: Any,
    weight: Any,
    offsets: Any = None,
    *,
    mode: str = "mean",
    per_sample_weights: Any = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Any:
    """The sum, the mean or the maximum of the rows of `weight` in each bag. An empty bag gives zeros.

    A bag is a row of a matrix of `indices`, or the run of a vector of them from one of the `offsets` to the next. With
    `include_last_offset`, the last offset ends the last bag. Indices equal to `padding_idx` are left out.
    """
    indices, weight, mode = as_array(indices), as_array(weight), _checked_mode(mode)
    if indices.ndim != (2 if offsets is None else 1):
        found = f"shape {indices.shape} {'and no' if offsets is None else 'with'} offsets"
        raise error(ValueError, f"bags are a matrix of indices, or a vector of them with offsets, not {found}")
    rows, padding = embedding(indices, weight), _padding_row(padding_idx, len(weight))
    if per_sample_weights is not None:
        if mode != "sum" or np.shape(per_sample_weights) != indices.shape:
            raise error(ValueError, f"per_sample_weights need mode='sum', and the indices' shape {indices.shape}")
        rows = rows * cast_like(per_sample_weights, weight)[..., None]
    is_used = np.ones_like(indices, bool) if padding is None else indices.astype(np.int64) != padding
    rows = rows if padding is None else np.where(is_used[..., None], rows, -np.inf if mode == "max" else 0)
    if offsets is None:
        sizes = is_used.sum(1, keepdims=True)
        if mode == "max" and indices.size:
            result = np.take_along_axis(rows, rows.argmax(1, keepdims=True), 1)[:, 0]
        else:
            result = rows.sum(1)
    else:
        bags, ends = _bags_from(offsets, len(indices), include_last_offset)
        sizes = _sums(is_used.astype(np.int64), bags, len(ends))[:, None]
        if mode == "max" and indices.size:
            result = _running_maxima(rows, bags, len(indices))[np.maximum(ends - 1, 0)]
        else:
            result = _sums(rows, bags, len(ends))
    if mode == "mean":
        return result / np.maximum(sizes, 1).astype(result.dtype)
    return np.where(sizes > 0, result, 0) if mode == "max" else result


class _Table(Module):
    """Vectors that start standard normal, and the one at `padding_idx` zero."""

    @property
    def sparse(self) -> bool:
        """Whether eager gradients name the rows that were looked up."""
        return self.weight.sparse

    def _hold(self, weight: Parameter, padding_idx: int | None, sparse: bool) -> None:
        if weight.ndim != 2:
            raise error(ValueError, f"embeddings must be a matrix, not of shape {weight.shape}")
        self.num_embeddings, self.embedding_dim = weight.shape
        self.padding_idx, self.weight = _padding_row(padding_idx, len(weight)), weight
        weight.sparse = bool(sparse)

    def _draw(self, rows: int, columns: int, padding_idx: int | None, sparse: bool, dtype: Any) -> None:
        shape = require_size("num_embeddings", rows, 1), require_size("embedding_dim", columns)
        self._hold(filled(shape, dtype=dtype), padding_idx, sparse)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws the initial values again."""
        init.normal_(self.weight)
        if self.padding_idx is not None:
            self.weight[self.padding_idx] = 0


class Embedding(_Table):
    """A table of vectors, looked up by integers. They start standard normal, and the one at `padding_idx` zero.

    Compiled steps visit only the rows that were looked up wherever the optimizer allows. With `sparse`, eager gradients
    name those rows too.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        sparse: bool = False,
        dtype: Any = None,
    ) -> None:
        self._draw(num_embeddings, embedding_dim, padding_idx, sparse, dtype)

    @classmethod
    def from_pretrained(
        cls, embeddings: Any, freeze: bool = True, padding_idx: int | None = None, *, sparse: bool = False
    ) -> Self:
        """An Embedding that holds a copy of a matrix."""
        (layer := cls.__new__(cls))._hold(Parameter(embeddings, requires_grad=not freeze), padding_idx, sparse)
        return layer

    def forward(self, indices: Any) -> Any:
        return embedding(indices, self.weight, self.padding_idx)


class EmbeddingBag(_Table):
    """`nn.embedding_bag`, on a table like that of an `Embedding`."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        mode: str = "mean",
        sparse: bool = False,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        dtype: Any = None,
    ) -> None:
        self.mode, self.include_last_offset = _checked_mode(mode), bool(include_last_offset)
        self._draw(num_embeddings, embedding_dim, padding_idx, sparse, dtype)

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Any,
        freeze: bool = True,
        *,
        mode: str = "mean",
        sparse: bool = False,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
    ) -> Self:
        """An EmbeddingBag that holds a copy of a matrix."""
        (layer := cls.__new__(cls))._hold(Parameter(embeddings, requires_grad=not freeze), padding_idx, sparse)
        layer.mode, layer.include_last_offset = _checked_mode(mode), bool(include_last_offset)
        return layer

    def forward(self, indices: Any, offsets: Any = None, per_sample_weights: Any = None) -> Any:
        return embedding_bag(
            indices,
            self.weight,
            offsets,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=self.padding_idx,
        )


@recorded
def one_hot(labels: Any, num_classes: int, dtype: Any = np.int64) -> Any:
    """Adds a last axis that is one at each label, and zero elsewhere."""
    labels = _within(labels, require_size("num_classes", num_classes, 1), "label", "classes")
    return (labels[..., None] == np.arange(num_classes, like=labels)).astype(supported(dtype))
