"""Layers that only change a shape."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitgrad.errors import error
from jitgrad.nn.module import Module
from jitgrad.trace.functions.shapes import axis_of


def flatten(x: Any, start_dim: int = 0, end_dim: int = -1) -> Any:
    """Joins the axes from `start_dim` to `end_dim`, both included."""
    shape = np.shape(x) or (1,)
    start, stop = axis_of(start_dim, len(shape)), axis_of(end_dim, len(shape)) + 1
    if start >= stop:
        raise error(ValueError, f"start_dim {start_dim} comes after end_dim {end_dim} in shape {shape}")
    return np.reshape(x, (*shape[:start], math.prod(shape[start:stop]), *shape[stop:]))


def unflatten(x: Any, dim: int, sizes: Sequence[int]) -> Any:
    """Splits one axis into several. One of `sizes` may be -1."""
    shape = np.shape(x)
    axis, known = axis_of(dim, len(shape)), math.prod(size for size in sizes if size != -1)
    lengths = [shape[axis] // max(known, 1) if size == -1 else size for size in sizes]
    if math.prod(lengths) != shape[axis] or list(sizes).count(-1) > 1:
        raise error(ValueError, f"axis {dim} of shape {shape} does not split into {tuple(sizes)}")
    return np.reshape(x, (*shape[:axis], *lengths, *shape[axis + 1 :]))


class Flatten(Module):
    """`nn.flatten` as a layer. By default it keeps the batch axis."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, x: Any) -> Any:
        return flatten(x, self.start_dim, self.end_dim)


class Unflatten(Module):
    """`nn.unflatten` as a layer."""

    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        self.dim, self.unflattened_size = dim, tuple(unflattened_size)

    def forward(self, x: Any) -> Any:
        return unflatten(x, self.dim, self.unflattened_size)
