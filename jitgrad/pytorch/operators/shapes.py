"""Ops that move, join and split axes."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitgrad import nn
from jitgrad.pytorch.operators.table import cast, row, rows

# Ops that give back the very tensor, whenever they do not copy it.
RETURNING_SELF = {"to", "type_as", "contiguous", "alias", "lift_fresh", "resolve_conj", "requires_grad", "dropout"}
# Views that keep the order of the elements.
RESHAPING = {"view", "reshape", "_unsafe_view", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"}


def along(x: Any, axis: int, key: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * (axis % x.ndim), key)


@row("squeeze")
def _squeeze(x: Any, axes: Any = None) -> Any:
    axes = range(x.ndim) if axes is None else axes if isinstance(axes, tuple) else [axes]
    return np.squeeze(x, tuple(axis for axis in axes if x.ndim and x.shape[axis] == 1))


@row("expand broadcast_to")
def _expand(x: Any, shape: Sequence[int]) -> Any:
    return np.broadcast_to(x, [x.shape[i - len(shape)] if n == -1 else n for i, n in enumerate(shape)])


@row("split_with_sizes split.sizes unsafe_split_with_sizes")
def _split_with_sizes(x: Any, sizes: Sequence[int], axis: int = 0) -> list[Any]:
    return [x[along(x, axis, slice(*ends))] for ends in itertools.pairwise([0, *itertools.accumulate(sizes)])]


@row("split.Tensor unsafe_split")
def _split(x: Any, size: int, axis: int = 0) -> list[Any]:
    count = -(-x.shape[axis] // size) if x.shape[axis] else 1
    return [x[along(x, axis, slice(i * size, (i + 1) * size))] for i in range(count)]


@row("cat concat concatenate")
def _concatenate(parts: Sequence[Any], axis: int = 0, *, dtype: np.dtype) -> Any:
    """An empty vector may be joined to anything."""
    rank = max(x.ndim for x in parts)
    return np.concatenate([cast(x, dtype) for x in parts if x.ndim == rank], axis)


@row("unfold")
def _unfold(x: Any, axis: int, size: int, step: int) -> Any:
    return np.lib.stride_tricks.sliding_window_view(x, size, axis)[along(x, axis, slice(None, None, step))]


rows(
    {
        "clone alias contiguous lift_fresh_copy _to_copy to type_as": lambda x, *args, **options: x,
        "view.default reshape _unsafe_view": lambda x, shape: x.reshape(shape),
        "view_as reshape_as": lambda x, other: x.reshape(other.shape),
        "flatten": lambda x, start=0, end=-1: nn.flatten(x, start, end) if x.ndim else x.reshape(1),
        "unsqueeze": lambda x, axis: np.expand_dims(x, axis),
        "expand_as": lambda x, other: np.broadcast_to(x, other.shape),
        "permute": lambda x, axes: np.transpose(x, axes),
        "transpose swapaxes": lambda x, a, b: np.swapaxes(x, a, b) if x.ndim else x,
        "t numpy_T": lambda x: x.T,
        "diagonal": lambda x, offset=0, a=0, b=1: np.diagonal(x, offset, a, b),
        "flip": lambda x, axes: np.flip(x, axes),
        "roll": lambda x, shifts, axes=(): np.roll(x, shifts, axes or None),
        "repeat": lambda x, counts: np.tile(x, counts),
        "repeat_interleave.self_int": lambda x, count, axis=None, *, output_size=None: np.repeat(x, count, axis),
        "stack": lambda parts, axis=0, *, dtype: np.stack([cast(x, dtype) for x in parts], axis),
        "unbind": lambda x, axis=0: np.unstack(x, axis=axis),
        "tril": lambda x, offset=0: np.tril(x, offset),
        "triu": lambda x, offset=0: np.triu(x, offset),
        "pad": lambda x, widths, mode="constant", value=None: nn.pad(x, widths, mode, value),
        "constant_pad_nd": lambda x, widths, value=0: nn.pad(x, widths, value=value),
    }
)
