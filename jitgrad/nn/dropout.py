"""Dropout, of elements or of whole channels."""

from typing import Any

import numpy as np

from jitgrad import random
from jitgrad.errors import error
from jitgrad.graph.node import Shape
from jitgrad.nn.module import Module
from jitgrad.trace.array import as_array
from jitgrad.trace.inputs import host_array
from jitgrad.trace.operand import Operand
from jitgrad.trace.scope import active


def _checked(p: Any) -> Any:
    """A traced probability is checked when it is drawn with."""
    if np.ndim(p) or not (isinstance(p, Operand) or (isinstance(p, int | float | np.number) and 0 <= p <= 1)):
        raise error(ValueError, f"the probability of dropout must be a number from 0 to 1, not {p!r}")
    return p


def _dropped(x: Any, p: Any, training: bool, shared_axes: int = 0, ranks: Shape = ()) -> Any:
    """The last `shared_axes` axes are kept or dropped together."""
    x, p = as_array(x) if active.scope else host_array(x), _checked(p)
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
        super().__init__()
        self.p, self.inplace = _checked(p), inplace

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
