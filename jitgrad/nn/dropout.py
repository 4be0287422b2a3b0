"""Dropout, of elements or of whole channels."""

from typing import Any

import numpy as np

from jitgrad import random
from jitgrad.errors import error
from jitgrad.graph.node import Shape
from jitgrad.nn.arguments import as_input, require_dropout
from jitgrad.nn.module import Module
from jitgrad.trace.operand import Operand


def _dropped(x: Any, p: Any, training: bool, shared_axes: int = 0, ranks: Shape = ()) -> Any:
    """The last `shared_axes` axes are kept or dropped together."""
    x, p = as_input(x), require_dropout(p)
    if ranks and x.ndim not in ranks:
        raise error(ValueError, f"dropout{shared_axes}d needs {ranks[0]} or {ranks[1]} axes, not shape {x.shape}")
    if not training or (not isinstance(p, Operand) and p == 0):
        return x
    if x.dtype.kind != "f":
        raise error(TypeError, f"dropout needs floats, not {x.dtype}")
    kept = random.bernoulli(1 - p, x.shape[: x.ndim - shared_axes] + (1,) * shared_axes)
    scale = 1 / (1 - p + (p == 1))
    return np.where(kept, x * (scale.astype(x.dtype) if isinstance(scale, Operand) else float(scale)), 0)


def dropout(x: Any, p: Any = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """Zeroes each element with probability `p`, and scales the others by `1 / (1 - p)`. `x` itself never changes."""
    return _dropped(x, p, training)


def dropout1d(x: Any, p: Any = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """Dropout of whole channels of `(batch, channels, length)` or `(channels, length)`."""
    return _dropped(x, p, training, 1, (2, 3))


def dropout2d(x: Any, p: Any = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """Dropout of whole channels of `(batch, channels, height, width)`. As in PyTorch, three axes lack the width."""
    return _dropped(x, p, training, 1, (2, 3)) if np.ndim(x) == 3 else _dropped(x, p, training, 2, (3, 4))


class Dropout(Module):
    """`dropout` while the module is in training mode."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p, self.inplace = require_dropout(p), inplace

    def forward(self, x: Any) -> Any:
        return dropout(x, self.p, self.training)


class Dropout1d(Dropout):
    """`dropout1d` while the module is in training mode."""

    def forward(self, x: Any) -> Any:
        return dropout1d(x, self.p, self.training)


class Dropout2d(Dropout):
    """`dropout2d` while the module is in training mode."""

    def forward(self, x: Any) -> Any:
        return dropout2d(x, self.p, self.training)
