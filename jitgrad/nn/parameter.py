"""The two kinds of Variable that a Module holds, and how layers make and meet them."""

import operator
from typing import Any, Self

import numpy as np

from jitgrad.errors import error
from jitgrad.trace.array import as_array
from jitgrad.trace.inputs import host_array, supported
from jitgrad.trace.scope import active
from jitgrad.trace.variable import Variable


class Parameter(Variable):
    """A Variable to be trained, with PyTorch's spellings. A Module takes a plain `jg.Variable` just as well."""

    def __init__(self, data: Any, requires_grad: bool = True) -> None:
        super().__init__(data, requires_grad)
        if requires_grad and self.dtype.kind != "f":
            raise error(TypeError, f"a Parameter must be floating-point, not {self.dtype}: cast it, or use nn.Buffer")

    @property
    def data(self) -> Self:
        """The Parameter itself, so that `p.data = x` and `p.data *= 2` assign it."""
        return self

    @data.setter
    def data(self, value: Any) -> None:
        if value is not self:
            self.assign(value)

    def numel(self) -> int:
        """The number of elements."""
        return self.size


class Buffer(Variable):
    """A Module's state that is not trained. Only a `persistent` one is in `state_dict()`."""

    def __init__(self, data: Any, persistent: bool = True) -> None:
        super().__init__(data, trainable=False)
        self.persistent = persistent


def floating_dtype(dtype: Any) -> np.dtype:
    """The dtype of a layer's parameters, which is float32 unless one is given."""
    found = supported(np.float32 if dtype is None else dtype)
    if found.kind != "f":
        raise error(TypeError, f"parameters must be float32 or float64, not {found}")
    return found


def require_size(name: str, value: Any, least: int = 0) -> int:
    """`value` as an int, for a layer's argument that counts something."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise error(TypeError, f"{name} must be an integer, not {value!r}")
    if value < least:
        raise error(ValueError, f"{name} must be at least {least}, not {value}")
    return operator.index(value)


def filled(shape: int | tuple[int, ...], value: float = 0.0, dtype: Any = None) -> Parameter:
    """A new Parameter that holds one value throughout."""
    return Parameter(np.full(shape, value, floating_dtype(dtype)))


def cast_like(x: Any, parameter: Any) -> Any:
    """A layer's input in the dtype of its parameter, or as it is if that is None."""
    if parameter is None:
        return x
    x = as_array(x) if active.scope else host_array(x)
    return x if x.dtype == parameter.dtype else x.astype(parameter.dtype)
