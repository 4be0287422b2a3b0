"""Convolutions as layers."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.errors import error
from jitgrad.nn import convolution
from jitgrad.nn.arguments import cast_like, require_size
from jitgrad.nn.module import Module
from jitgrad.nn.parameter import draw_initial, filled
from jitgrad.nn.resizing import PAD_MODES
from jitgrad.nn.windows import Sizes, each_axis

_BORDERS: dict[str, Any] = {"zeros": None, **PAD_MODES}


class _Convolution(Module):
    _rank: int
    _convolve: Callable[..., Any]

    def _configure(
        self, in_channels: int, out_channels: int, kernel_size: Sizes, stride: Sizes, dilation: Sizes, groups: int
    ) -> None:
        self.in_channels = require_size("in_channels", in_channels, 1)
        self.out_channels = require_size("out_channels", out_channels, 1)
        self.groups = require_size("groups", groups, 1)
        if in_channels % groups or out_channels % groups:
            raise error(ValueError, f"{in_channels} and {out_channels} channels do not divide into {groups} groups")
        self.kernel_size = each_axis("kernel_size", kernel_size, self._rank)
        self.stride = each_axis("stride", stride, self._rank)
        self.dilation = each_axis("dilation", dilation, self._rank)

    def _initialise(self, first: int, second: int, bias: bool, dtype: Any) -> None:
        self.weight = filled((first, second // self.groups, *self.kernel_size), dtype=dtype)
        self.bias = filled(self.out_channels, dtype=dtype) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws the initial values again."""
        draw_initial([self.weight, self.bias], math.prod(self.weight.shape[1:]))


class _Conv(_Convolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        *,
        dtype: Any = None,
    ) -> None:
        self._configure(in_channels, out_channels, kernel_size, stride, dilation, groups)
        if padding_mode not in _BORDERS:
            raise error(ValueError, f"padding_mode must be one of {', '.join(_BORDERS)}, not {padding_mode!r}")
        self.padding, self.padding_mode = padding, padding_mode
        self._paddings()
        self._initialise(out_channels, in_channels, bias, dtype)

    def _paddings(self) -> list[tuple[int, int]]:
        return convolution.paddings(self.padding, self.kernel_size, self.stride, self.dilation, self._rank)

    def forward(self, x: Any) -> Any:
        x, padding = cast_like(x, self.weight), self.padding
        if (border := _BORDERS[self.padding_mode]) and x.ndim > self._rank:
            x, padding = np.pad(x, [(0, 0)] * (x.ndim - self._rank) + self._paddings(), border), 0
        return type(self)._convolve(x, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)


class Conv1d(_Conv):
    """`conv1d` as a layer."""

    _rank, _convolve = 1, convolution.conv1d


class Conv2d(_Conv):
    """`conv2d` as a layer."""

    _rank, _convolve = 2, convolution.conv2d


class Conv3d(_Conv):
    """`conv3d` as a layer."""

    _rank, _convolve = 3, convolution.conv3d


class _ConvTranspose(_Convolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        *,
        dtype: Any = None,
    ) -> None:
        self._configure(in_channels, out_channels, kernel_size, stride, dilation, groups)
        self.padding = each_axis("padding", padding, self._rank, 0)
        self.output_padding = each_axis("output_padding", output_padding, self._rank, 0)
        self._initialise(in_channels, out_channels, bias, dtype)

    def forward(self, x: Any) -> Any:
        options = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        return type(self)._convolve(cast_like(x, self.weight), self.weight, self.bias, *options)


class ConvTranspose1d(_ConvTranspose):
    """`conv_transpose1d` as a layer."""

    _rank, _convolve = 1, convolution.conv_transpose1d


class ConvTranspose2d(_ConvTranspose):
    """`conv_transpose2d` as a layer."""

    _rank, _convolve = 2, convolution.conv_transpose2d
