"""Dense layers and embeddings."""

from typing import Any, Self

import numpy as np

from jitgrad.autodiff.transforms import stop_gradient
from jitgrad.errors import error
from jitgrad.graph import build
from jitgrad.nn import init
from jitgrad.nn.arguments import cast_like, require_size
from jitgrad.nn.module import Module
from jitgrad.nn.parameter import Parameter, draw_initial, filled
from jitgrad.trace.array import Array, as_array, check_range
from jitgrad.trace.eager import recorded
from jitgrad.trace.functions.indexing import spread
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
    rows: Any = Array(build.gather(weight.node, spread(indices.ravel(), weight, 0), 0))
    if padding is not None:
        rows = np.where(indices.reshape(indices.size, 1) == padding, stop_gradient(rows), rows)
    return rows.reshape(*indices.shape, weight.shape[1])


class Embedding(Module):
    """A table of vectors, looked up by integers. They start standard normal, and the one at `padding_idx` zero."""

    def __init__(
        self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None, *, dtype: Any = None
    ) -> None:
        self.num_embeddings = require_size("num_embeddings", num_embeddings, 1)
        self.embedding_dim = require_size("embedding_dim", embedding_dim)
        self.padding_idx = _padding_row(padding_idx, self.num_embeddings)
        self.weight = filled((self.num_embeddings, self.embedding_dim), dtype=dtype)
        self.reset_parameters()

    @classmethod
    def from_pretrained(cls, embeddings: Any, freeze: bool = True, padding_idx: int | None = None) -> Self:
        """An Embedding that holds a copy of a matrix."""
        layer, weight = cls.__new__(cls), Parameter(embeddings, requires_grad=not freeze)
        if weight.ndim != 2:
            raise error(ValueError, f"embeddings must be a matrix, not of shape {weight.shape}")
        layer.num_embeddings, layer.embedding_dim = weight.shape
        layer.padding_idx, layer.weight = _padding_row(padding_idx, len(weight)), weight
        return layer

    def reset_parameters(self) -> None:
        """Draws the initial values again."""
        init.normal_(self.weight)
        if self.padding_idx is not None:
            self.weight[self.padding_idx] = 0

    def forward(self, indices: Any) -> Any:
        return embedding(indices, self.weight, self.padding_idx)


@recorded
def one_hot(labels: Any, num_classes: int, dtype: Any = np.int64) -> Any:
    """Adds a last axis that is one at each label, and zero elsewhere."""
    labels = _within(labels, require_size("num_classes", num_classes, 1), "label", "classes")
    return (labels[..., None] == np.arange(num_classes, like=labels)).astype(supported(dtype))
