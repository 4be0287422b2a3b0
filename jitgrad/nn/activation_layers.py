"""Activations, as Modules. PyTorch's `inplace` is accepted and has no effect: the compiler plans the memory."""

from typing import Any

import numpy as np

from jitgrad.errors import error
from jitgrad.nn import activations
from jitgrad.nn.arguments import cast_like, require_size
from jitgrad.nn.module import Module
from jitgrad.nn.parameter import filled


class _Plain(Module):
    def __init__(self, inplace: bool = False) -> None:
        pass


class _OverClasses(Module):
    def __init__(self, dim: int | None = None) -> None:
        self.dim = dim

    def _axis(self, x: Any) -> int:
        if self.dim is None and np.ndim(x) > 2:  # PyTorch's guess is not the last axis there
            raise error(ValueError, f"{type(self).__name__} needs dim= for an input of shape {np.shape(x)}")
        return -1 if self.dim is None else self.dim


class ReLU(_Plain):
    """`nn.relu` as a layer."""

    def forward(self, x: Any) -> Any:
        return activations.relu(x)


class ReLU6(_Plain):
    """`nn.relu6` as a layer."""

    def forward(self, x: Any) -> Any:
        return activations.relu6(x)


class SELU(_Plain):
    """`nn.selu` as a layer."""

    def forward(self, x: Any) -> Any:
        return activations.selu(x)


class SiLU(_Plain):
    """`nn.silu` as a layer."""

    def forward(self, x: Any) -> Any:
        return activations.silu(x)


class Mish(_Plain):
    """`nn.mish` as a layer."""

    def forward(self, x: Any) -> Any:
        return activations.mish(x)


class Hardsigmoid(_Plain):
    """`nn.hardsigmoid` as a layer."""

    def forward(self, x: Any) -> Any:
        return activations.hardsigmoid(x)


class Hardswish(_Plain):
    """`nn.hardswish` as a layer."""

    def forward(self, x: Any) -> Any:
        return activations.hardswish(x)


class Tanh(_Plain):
    """`nn.tanh` as a layer."""

    def forward(self, x: Any) -> Any:
        return activations.tanh(x)


class Sigmoid(_Plain):
    """`nn.sigmoid` as a layer."""

    def forward(self, x: Any) -> Any:
        return activations.sigmoid(x)


class LogSigmoid(_Plain):
    """`nn.log_sigmoid` as a layer."""

    def forward(self, x: Any) -> Any:
        return activations.log_sigmoid(x)


class LeakyReLU(Module):
    """`nn.leaky_relu` as a layer."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope = negative_slope

    def forward(self, x: Any) -> Any:
        return activations.leaky_relu(x, self.negative_slope)


class ELU(Module):
    """`nn.elu` as a layer."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha = alpha

    def forward(self, x: Any) -> Any:
        return activations.elu(x, self.alpha)


class GELU(Module):
    """`nn.gelu` as a layer."""

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, x: Any) -> Any:
        return activations.gelu(x, self.approximate)


class Softplus(Module):
    """`nn.softplus` as a layer."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta, self.threshold = beta, threshold

    def forward(self, x: Any) -> Any:
        return activations.softplus(x, self.beta, self.threshold)


class Hardtanh(Module):
    """`nn.hardtanh` as a layer."""

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        self.min_val, self.max_val = min_val, max_val

    def forward(self, x: Any) -> Any:
        return activations.hardtanh(x, self.min_val, self.max_val)


class GLU(Module):
    """`nn.glu` as a layer."""

    def __init__(self, dim: int = -1) -> None:
        self.dim = dim

    def forward(self, x: Any) -> Any:
        return activations.glu(x, self.dim)


class Softmax(_OverClasses):
    """`nn.softmax` as a layer."""

    def forward(self, x: Any) -> Any:
        return activations.softmax(x, self._axis(x))


class LogSoftmax(_OverClasses):
    """`nn.log_softmax` as a layer."""

    def forward(self, x: Any) -> Any:
        return activations.log_softmax(x, self._axis(x))


class PReLU(Module):
    """`nn.prelu` as a layer, with one slope, or one for each channel."""

    def __init__(self, num_parameters: int = 1, init: float = 0.25, *, dtype: Any = None) -> None:
        self.num_parameters = require_size("num_parameters", num_parameters, 1)
        self.init, self.weight = init, filled(self.num_parameters, init, dtype)

    def reset_parameters(self) -> None:
        """Sets the slopes to `init`."""
        self.weight.assign(self.init)

    def forward(self, x: Any) -> Any:
        return activations.prelu(cast_like(x, self.weight), self.weight)
