"""The two kinds of Variable that a Module holds, and how layers make them."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from jitgrad.errors import error
from jitgrad.nn import init
from jitgrad.nn.data import WithData
from jitgrad.trace.inputs import supported
from jitgrad.trace.variable import Variable


class Parameter(WithData):
    """A Variable to be trained, with PyTorch's spellings. A Module takes a plain `jg.Variable` just as well."""

    def __init__(self, data: Any, requires_grad: bool = True) -> None:
        super().__init__(data, requires_grad)
        if requires_grad and self.dtype.kind not in "fc":
            raise error(TypeError, f"a Parameter must be floating-point, not {self.dtype}: cast it, or use nn.Buffer")


class Buffer(WithData):
    """A Module's state that is not trained. Only a `persistent` one is in `state_dict()`."""

    def __init__(self, data: Any, persistent: bool = True) -> None:
        super().__init__(data, trainable=False)
        self.persistent = persistent


def floating_dtype(dtype: Any) -> np.dtype:
    """The dtype of a layer's parameters, which is float32 unless one is given."""
    found = supported(np.float32 if dtype is None else dtype)
    if found.kind not in "fc":
        raise error(TypeError, f"parameters must be float32 or float64, not {found}")
    return found


def filled(shape: int | tuple[int, ...], value: float = 0.0, dtype: Any = None) -> Parameter:
    """A new Parameter that holds one value throughout."""
    return Parameter(np.full(shape, value, floating_dtype(dtype)))


def draw_initial(parameters: Iterable[Variable | None], fan_in: int) -> None:
    """PyTorch's default for dense, convolutional and recurrent layers: uniform within `1 / sqrt(fan_in)` of zero."""
    bound = 1 / math.sqrt(fan_in) if fan_in else 0
    for parameter in parameters:
        if parameter is not None:
            init.uniform_(parameter, -bound, bound)
