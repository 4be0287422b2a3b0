"""Pooling: reductions over sliding windows."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jitgrad.autodiff.rules import gradient_of
from jitgrad.errors import error
from jitgrad.graph.symbolic import has_symbols
from jitgrad.nn.module import Module
from jitgrad.nn.windows import (
    Geometry,
    Sizes,
    Sliding,
    channels_first,
    channels_last,
    each_axis,
    fitted,
    padded,
    places,
    windows,
)
from jitgrad.trace.functions.creation import positions
from jitgrad.trace.functions.indexing import along
from jitgrad.trace.functions.reductions import floating
from jitgrad.trace.stable import named, overridable, standard

Output = int | None | tuple[int | None, ...]  # None keeps an axis as it is

_MOST_STEPS = 16  # along one axis, for a gradient that takes an instruction for each
_MOST_OVERLAP = 64  # windows that hold one element; a view's gradient may store that many copies of the input


def _geometry(x: Any, size: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes, ceil_mode: bool) -> Geometry:
    rank, geometry = x.ndim - 2, []
    options = {"kernel_size": size, "stride": size if stride is None else stride, "dilation": dilation}
    steps = (each_axis(name, value, rank) for name, value in options.items())
    for length, width, step, spread, before in zip(x.shape[1:], *steps, each_axis("padding", padding, rank, 0)):
        if before > width // 2:
            raise error(ValueError, f"padding {padding} must be at most half of the window, {size}")
        axis = fitted(length, width, step, spread, before, before + step - 1 if ceil_mode else before)
        starting_inside = (before + length - 1) // step + 1
        geometry.append(axis._replace(windows=min(axis.windows, starting_inside)))
    return tuple(geometry)


@named
def first_maximum(x: Any, *, axes: tuple[int, ...]) -> Any:
    """`max`, whose gradient goes to one element where `np.max` shares it."""
    return x.max(axes, keepdims=True)


@gradient_of("first_maximum")
def _first_maximum(dy: Any, y: Any, x: Any, axes: tuple[int, ...]) -> tuple[Any]:
    """Of equal values, the first takes all."""
    shape = tuple(length if axis in axes else 1 for axis, length in enumerate(x.shape))
    place = np.arange(math.prod(shape), dtype=np.int32, like=x).reshape(shape)
    first = np.where((x == y) | (x != x), place, place.size)
    return (np.where(place == first.min(axes, keepdims=True), dy, 0),)


class _Reduction(NamedTuple):
    over: Callable[[Any, tuple[int, ...]], Any]  # some axes
    pair: Callable[[Any, Any], Any]  # of an earlier and a later part of a window
    neutral: float


_SUM = _Reduction(np.sum, np.add, 0)
_MAXIMUM = _Reduction(
    lambda x, axes: first_maximum(x, axes=axes).squeeze(axes),
    lambda a, b: np.where((a >= b) | (a != a), a, b),
    -np.inf,
)


def _by_doubling(x: Any, size: int, dilation: int, reduction: _Reduction) -> Any:
    """Every window of the first axis, from those of 1, 2, 4, ... elements. A running sum would lose digits."""
    count, parts, start = x.shape[0] - (size - 1) * dilation, [], 0
    for bit in range(size.bit_length()):
        span = dilation << bit
        if size >> bit & 1:
            parts.append(x[start : start + count])
            start += span
        if size >> bit > 1:
            x = reduction.pair(x[:-span], x[span:])
    return functools.reduce(reduction.pair, parts)


def _by_blocks(x: Any, axis: Sliding, reduction: _Reduction) -> Any:
    """The windows of the first axis, each as some whole blocks of `stride` elements and the start of one more."""
    whole, rest = divmod(axis.size, axis.stride)
    blocks, parts = x.reshape(x.shape[0] // axis.stride, axis.stride, *x.shape[1:]), []
    if whole:
        parts.append(_by_doubling(reduction.over(blocks[: axis.windows + whole - 1], (1,)), whole, 1, reduction))
    if rest:
        parts.append(reduction.over(blocks[whole : whole + axis.windows, :rest], (1,)))
    return functools.reduce(reduction.pair, parts)


def _pooled(image: Any, geometry: Geometry, reduction: _Reduction) -> Any:
    """The reduction of each window.

    The gradient of a view of windows takes a step for each window or each place in one, so many long windows are
    reduced an axis at a time. The last axis goes first, which keeps the first of equal maxima first.
    """
    held, elements = math.prod(x.size * x.windows for x in geometry), math.prod(max(x.length, 1) for x in geometry)
    if held <= _MOST_OVERLAP * elements and all(x.size <= _MOST_STEPS or x.windows <= _MOST_STEPS for x in geometry):
        return reduction.over(windows(image, geometry, reduction.neutral), places(geometry))
    widths = [(x.before, max(x.after + -x.span % x.stride, 0)) for x in geometry]  # which complete the last block
    y: Any = padded(image, widths, reduction.neutral)
    for i, axis in reversed(list(enumerate(geometry, 1))):
        y = np.moveaxis(y, i, 0)
        if axis.dilation == 1:
            y = _by_blocks(y[: y.shape[0] - y.shape[0] % axis.stride], axis, reduction)
        else:
            y = _by_doubling(y, axis.size, axis.dilation, reduction)[:: axis.stride][: axis.windows]
        y = np.moveaxis(y, 0, i)
    return y


def _max_pool(rank: int, x: Any, *options: Any) -> Any:
    x = floating(x)
    image = channels_last(f"max_pool{rank}d", x, rank)
    geometry = _geometry(image, *options)
    if (y := standard("max_pool", x, geometry, options[-1])) is not None:
        return y
    return channels_first(_pooled(image, geometry, _MAXIMUM), x)


def _counted(axis: Sliding, with_padding: bool) -> Any:
    """How many elements each window averages: one number, unless a window reaches past an end."""
    margin = axis.before if with_padding else 0
    if axis.before <= margin and axis.after <= margin:
        return axis.size
    starts = (positions if has_symbols(axis) else np.arange)(axis.windows) * axis.stride - axis.before
    return np.minimum(starts + axis.size, axis.length + margin) - np.maximum(starts, -margin)


def _avg_pool(
    rank: int, x: Any, size: Sizes, stride: Any, padding: Sizes, ceil_mode: bool, with_padding: bool, divisor: Any
) -> Any:
    x = floating(x)
    image = channels_last(f"avg_pool{rank}d", x, rank)
    geometry = _geometry(image, size, stride, padding, 1, ceil_mode)
    if divisor is None:
        if (y := standard("average_pool", x, geometry, ceil_mode, with_padding)) is not None:
            return y
        divisor = 1
        for i, counts in enumerate(_counted(axis, with_padding) for axis in geometry):
            divisor = divisor * (
                counts if isinstance(counts, int) else counts.astype(x.dtype).reshape(-1, *[1] * (rank - i))
            )
    elif not divisor:
        raise error(ValueError, "divisor_override must not be zero")
    return channels_first(_pooled(image, geometry, _SUM) / divisor, x)


def _uneven_means(x: Any, axis: int, count: int) -> Any:
    """Window `i` runs from `floor(i * length / count)` to `ceil((i + 1) * length / count)`."""
    length, trailing = x.shape[axis], (1,) * (x.ndim - axis - 1)
    starts, stops = np.arange(count) * length // count, -(-np.arange(1, count + 1) * length // count)
    if count <= _MOST_STEPS:  # a few slices are quicker than a gather
        return np.stack([x[along(axis, span)].mean(axis) for span in map(slice, starts, stops)], axis)
    index = starts[:, None] + np.arange((stops - starts).max())
    inside = (index < stops[:, None]).reshape(index.shape + trailing)
    totals = np.where(inside, np.take(x, np.minimum(index, length - 1), axis), 0).sum(axis + 1)
    return totals / (stops - starts).astype(x.dtype).reshape(count, *trailing)


def _adaptive(name: str, rank: int, x: Any, output: Output) -> Any:
    x = floating(x)
    y: Any = channels_last(name, x, rank)
    lengths = y.shape[1:-1]
    if isinstance(output, tuple | list) and len(output) == rank:
        output = tuple(length if count is None else count for length, count in zip(lengths, output))
    counts = each_axis("output_size", lengths if output is None else output, rank)
    if 0 in lengths:
        raise error(ValueError, f"{name} cannot average an input of shape {x.shape}")
    if all(length % count == 0 for length, count in zip(lengths, counts)):
        return _avg_pool(rank, x, [n // count for n, count in zip(lengths, counts)], None, 0, False, True, None)
    for axis, count in enumerate(counts, 1):
        y = _uneven_means(y, axis, count)
    return channels_first(y, x)


@overridable
def max_pool1d(
    x: Any, size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, dilation: Sizes = 1, ceil_mode: bool = False
) -> Any:
    """As `max_pool2d`, along one axis."""
    return _max_pool(1, x, size, stride, padding, dilation, ceil_mode)


@overridable
def max_pool2d(
    x: Any, size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, dilation: Sizes = 1, ceil_mode: bool = False
) -> Any:
    """The largest value in each window of (batch, channels, height, width). Of ties, the first takes the gradient."""
    return _max_pool(2, x, size, stride, padding, dilation, ceil_mode)


@overridable
def avg_pool1d(
    x: Any,
    size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    """As `avg_pool2d`, along one axis."""
    return _avg_pool(1, x, size, stride, padding, ceil_mode, count_include_pad, divisor_override)


@overridable
def avg_pool2d(
    x: Any,
    size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    """The mean of each window of (batch, channels, height, width)."""
    return _avg_pool(2, x, size, stride, padding, ceil_mode, count_include_pad, divisor_override)


@overridable
def adaptive_avg_pool1d(x: Any, output_size: Output) -> Any:
    """As `adaptive_avg_pool2d`, along one axis."""
    return _adaptive("adaptive_avg_pool1d", 1, x, output_size)


@overridable
def adaptive_avg_pool2d(x: Any, output_size: Output) -> Any:
    """Means over as many windows as give the height and width in `output_size`."""
    return _adaptive("adaptive_avg_pool2d", 2, x, output_size)


class _MaxPool(Module):
    _pool: Callable[..., Any]

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        *,
        ceil_mode: bool = False,
    ) -> None:
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.dilation, self.ceil_mode = padding, dilation, ceil_mode

    def forward(self, x: Any) -> Any:
        return type(self)._pool(x, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode)


class MaxPool1d(_MaxPool):
    """`max_pool1d` as a layer."""

    _pool = max_pool1d


class MaxPool2d(_MaxPool):
    """`max_pool2d` as a layer."""

    _pool = max_pool2d


class _AvgPool(Module):
    _pool: Callable[..., Any]

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.ceil_mode = padding, ceil_mode
        self.count_include_pad, self.divisor_override = count_include_pad, divisor_override

    def forward(self, x: Any) -> Any:
        options = self.kernel_size, self.stride, self.padding, self.ceil_mode, self.count_include_pad
        return type(self)._pool(x, *options, self.divisor_override)


class AvgPool1d(_AvgPool):
    """`avg_pool1d` as a layer."""

    _pool = avg_pool1d


class AvgPool2d(_AvgPool):
    """`avg_pool2d` as a layer."""

    _pool = avg_pool2d


class _AdaptiveAvgPool(Module):
    _pool: Callable[..., Any]

    def __init__(self, output_size: Output) -> None:
        self.output_size = output_size

    def forward(self, x: Any) -> Any:
        return type(self)._pool(x, self.output_size)


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """`adaptive_avg_pool1d` as a layer."""

    _pool = adaptive_avg_pool1d


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """`adaptive_avg_pool2d` as a layer."""

    _pool = adaptive_avg_pool2d
