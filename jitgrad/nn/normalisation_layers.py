"""Normalisation, as Modules."""

from typing import Any

import numpy as np

from jitgrad.errors import error
from jitgrad.nn.arguments import cast_like, require_size
from jitgrad.nn.module import Module
from jitgrad.nn.normalisation import batch_norm, group_norm, layer_norm, rms_norm
from jitgrad.nn.parameter import Buffer, filled, floating_dtype


def _shape(normalized_shape: Any) -> tuple[int, ...]:
    lengths = normalized_shape if np.ndim(normalized_shape) else [normalized_shape]
    return tuple(require_size("normalized_shape", length) for length in lengths)


def _require_channels(layer: Module, x: Any, channels: int) -> None:
    if np.shape(x)[1:2] != (channels,):
        raise error(ValueError, f"{type(layer).__name__} needs {channels} channels on axis 1, not shape {np.shape(x)}")


class _Affine(Module):
    """A layer that ends by scaling and shifting, if it has the parameters for that."""

    def _add_parameters(self, shape: int | tuple[int, ...], affine: bool, bias: bool, dtype: Any) -> None:
        self.weight = filled(shape, 1, dtype) if affine else None
        self.bias = filled(shape, 0, dtype) if affine and bias else None

    def reset_parameters(self) -> None:
        """Sets the scale to one and the shift to zero."""
        for parameter, value in ((self.weight, 1), (self.bias, 0)):
            if parameter is not None:
                parameter.assign(value)


class _BatchNorm(_Affine):
    ranks: tuple[int, ...]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        bias: bool = True,
        dtype: Any = None,
    ) -> None:
        self.num_features = size = require_size("num_features", num_features)
        self.eps, self.momentum, self.affine, self.track_running_stats = eps, momentum, affine, track_running_stats
        self._add_parameters(size, affine, bias, dtype)
        self.running_mean = Buffer(np.zeros(size, floating_dtype(dtype))) if track_running_stats else None
        self.running_var = Buffer(np.ones(size, floating_dtype(dtype))) if track_running_stats else None
        self.num_batches_tracked: Any = Buffer(np.int64(0)) if track_running_stats else None

    def reset_parameters(self) -> None:
        """Starts again, with no running statistics."""
        super().reset_parameters()
        self.reset_running_stats()

    def reset_running_stats(self) -> None:
        """Forgets the batches seen so far."""
        for buffer, value in ((self.running_mean, 0), (self.running_var, 1), (self.num_batches_tracked, 0)):
            if buffer is not None:
                buffer.assign(value)

    def forward(self, x: Any) -> Any:
        if np.ndim(x) not in self.ranks:
            ranks = " or ".join(map(str, self.ranks))
            raise error(ValueError, f"{type(self).__name__} needs an input with {ranks} axes, not shape {np.shape(x)}")
        _require_channels(self, x, self.num_features)
        x = cast_like(x, self.running_mean if self.weight is None else self.weight)
        if self.running_mean is None or (self.training and not self.track_running_stats):
            return batch_norm(x, self.weight, self.bias, eps=self.eps)
        momentum = 1 / (self.num_batches_tracked + 1) if self.momentum is None else self.momentum
        y = batch_norm(
            x, self.weight, self.bias, self.running_mean, self.running_var, self.training, momentum, self.eps
        )
        if self.training:
            self.num_batches_tracked.assign(self.num_batches_tracked + 1)
        return y


class BatchNorm1d(_BatchNorm):
    """`nn.batch_norm` of (N, C) or (N, C, L) inputs. With `momentum=None` the statistics average all batches."""

    ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """`nn.batch_norm` of (N, C, H, W) inputs. With `momentum=None` the statistics average all batches."""

    ranks = (4,)


class LayerNorm(_Affine):
    """`nn.layer_norm` over the last axes, which must have `normalized_shape`."""

    def __init__(
        self,
        normalized_shape: Any,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        dtype: Any = None,
    ) -> None:
        self.normalized_shape, self.eps, self.elementwise_affine = _shape(normalized_shape), eps, elementwise_affine
        self._add_parameters(self.normalized_shape, elementwise_affine, bias, dtype)

    def forward(self, x: Any) -> Any:
        return layer_norm(cast_like(x, self.weight), self.weight, self.bias, self.eps, self.normalized_shape)


class RMSNorm(_Affine):
    """`nn.rms_norm` over the last axes, which must have `normalized_shape`."""

    def __init__(
        self, normalized_shape: Any, eps: float | None = None, elementwise_affine: bool = True, *, dtype: Any = None
    ) -> None:
        self.normalized_shape, self.eps, self.elementwise_affine = _shape(normalized_shape), eps, elementwise_affine
        self._add_parameters(self.normalized_shape, elementwise_affine, False, dtype)

    def forward(self, x: Any) -> Any:
        return rms_norm(cast_like(x, self.weight), self.weight, self.eps, self.normalized_shape)


class GroupNorm(_Affine):
    """`nn.group_norm` of (N, C, ...) inputs."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        bias: bool = True,
        dtype: Any = None,
    ) -> None:
        self.num_groups = require_size("num_groups", num_groups, 1)
        self.num_channels, self.eps, self.affine = require_size("num_channels", num_channels), eps, affine
        if num_channels % num_groups:
            raise error(ValueError, f"{num_channels} channels do not divide into {num_groups} groups")
        self._add_parameters(self.num_channels, affine, bias, dtype)

    def forward(self, x: Any) -> Any:
        _require_channels(self, x, self.num_channels)
        return group_norm(cast_like(x, self.weight), self.num_groups, self.weight, self.bias, self.eps)


class _InstanceNorm(_Affine):
    rank: int

    def __init__(self, num_features: int, eps: float = 1e-5, *, affine: bool = False, dtype: Any = None) -> None:
        self.num_features, self.eps, self.affine = require_size("num_features", num_features, 1), eps, affine
        self._add_parameters(self.num_features, affine, True, dtype)

    def forward(self, x: Any) -> Any:
        if np.ndim(x) != self.rank:
            raise error(ValueError, f"{type(self).__name__} needs {self.rank} axes, not shape {np.shape(x)}")
        _require_channels(self, x, self.num_features)
        return group_norm(cast_like(x, self.weight), self.num_features, self.weight, self.bias, self.eps)


class InstanceNorm1d(_InstanceNorm):
    """Normalises each channel of each example of (N, C, L) inputs. It keeps no running statistics."""

    rank = 3


class InstanceNorm2d(_InstanceNorm):
    """Normalises each channel of each example of (N, C, H, W) inputs. It keeps no running statistics."""

    rank = 4
