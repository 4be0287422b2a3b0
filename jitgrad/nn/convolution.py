"""Convolutions, as products with sliding windows, which the compiler reads in place.

Inside, images are (batch, *space, group, channel) and weights are (*places, group, input, output). A convolution is
linear in each, so the three functions here (forward, toward the image, toward the weights) are each other's gradients.
"""

import itertools
import math
from typing import Any

import numpy as np

from jitgrad.autodiff.rules import gradient_of
from jitgrad.errors import error
from jitgrad.graph import build
from jitgrad.graph.sizes import Span, span_of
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
from jitgrad.trace.array import Array, as_array
from jitgrad.trace.functions.reductions import floating
from jitgrad.trace.stable import named, overridable, standard


def _patches(x: Any, geometry: Geometry) -> Any:
    """(batch, *windows, *places, group, channel)."""
    rank = len(geometry)
    spread: Any = windows(x, geometry)
    return np.moveaxis(spread, places(geometry), range(rank + 1, 2 * rank + 1))


def _by_group(x: Any, axis: int, leading: int) -> Any:
    """A matrix for each group, whose rows are the `leading` first axes."""
    rows, columns = (
        math.prod(x.shape[:leading]),
        math.prod([n for i, n in enumerate(x.shape) if i != axis % x.ndim][leading:]),
    )
    return np.moveaxis(x, axis, 0).reshape(x.shape[axis], rows, columns)


def _is_thin(groups: int, inputs: int, outputs: int) -> bool:
    """Whether there are too few channels in a group for a matrix product, as in a depthwise convolution."""
    return outputs == 1 or (groups > 1 and outputs * inputs <= 4)


def _product(x: Any, w: Any, geometry: Geometry) -> Any:
    patches, rank = _patches(x, geometry), len(geometry)
    *sizes, groups, inputs, outputs = w.shape
    if _is_thin(groups, inputs, outputs):
        return (patches[..., None] * w).sum((*range(rank + 1, 2 * rank + 1), -2))
    if math.prod(sizes) == 1:  # as in a dense layer, the transpose gives the gradient the layout of the weights
        weights = w.mT.reshape(groups, outputs, inputs).mT
    else:
        weights = np.moveaxis(w, rank, 0).reshape(groups, math.prod(sizes) * inputs, outputs)
    y = _by_group(patches, -2, rank + 1) @ weights
    return np.moveaxis(y.reshape(groups, *patches.shape[: rank + 1], outputs), 0, -2)


@named
def convolution(x: Any, w: Any, *, geometry: Geometry) -> Any:
    """The image's windows times the weights."""
    return _product(x, w, geometry)


@named
def convolution_weights(x: Any, dy: Any, *, geometry: Geometry) -> Any:
    """The gradient of `convolution` toward the weights."""
    patches, rank = _patches(x, geometry), len(geometry)
    (groups, inputs), outputs = x.shape[-2:], dy.shape[-1]
    if _is_thin(groups, inputs, outputs):
        spread = np.expand_dims(dy, (*range(rank + 1, 2 * rank + 1), -2))
        return (patches[..., None] * spread).sum(tuple(range(rank + 1)))
    dw = _by_group(patches, -2, rank + 1).mT @ _by_group(dy, -2, rank + 1)
    return np.moveaxis(dw.reshape(groups, *(axis.size for axis in geometry), inputs, outputs), 0, rank)


def _phases(axis: Sliding) -> list[tuple[Span, range, Sliding]]:
    """Elements that are a stride apart meet the same places in the weights, and form a convolution without a stride.

    Each phase is those elements, those places, and the windows over the gradient.
    """
    found, shared = [], math.gcd(axis.stride, axis.dilation)
    for start in range(min(axis.stride, axis.length)):
        meeting = [j for j in range(axis.size) if (start + axis.before - j * axis.dilation) % axis.stride == 0]
        if meeting:
            elements = span_of(slice(start, None, axis.stride), axis.length)
            before = (meeting[-1] * axis.dilation - start - axis.before) // axis.stride
            sliding = Sliding(axis.windows, len(meeting), 1, axis.dilation // shared, before, elements.length)
            found.append((elements, range(meeting[-1], -1, -(axis.stride // shared)), sliding))
    return found


@named
def convolution_image(dy: Any, w: Any, *, geometry: Geometry) -> Any:
    """The gradient of `convolution` toward the image, which is a transposed convolution."""
    shape = (dy.shape[0], *(axis.length for axis in geometry), *w.shape[-3:-1])
    phases = list(map(_phases, geometry))
    widths = [(max([0, *(x.before for *_, x in each)]), max([0, *(x.after for *_, x in each)])) for each in phases]
    dy, dx = padded(dy, widths), build.constant(0, dy.dtype, shape)
    for phase in itertools.product(*phases):
        elements, taps, axes = zip(*phase)
        inside = tuple(
            x._replace(length=x.length + sum(pair), before=x.before - pair[0]) for x, pair in zip(axes, widths)
        )
        weights = Array(build.slice_of(w.node, (*taps, *map(range, w.shape[-3:])))).mT
        part = convolution(dy, weights, geometry=inside).node
        window = (Span(0, shape[0]), *elements, *map(range, shape[-2:]))
        dx = part if part.shape == shape else build.place(dx, part, window)
    return Array(dx)


@gradient_of("convolution")
def _convolution(dy: Any, y: Any, x: Any, w: Any, geometry: Geometry) -> tuple[Any, Any]:
    return convolution_image(dy, w, geometry=geometry), convolution_weights(x, dy, geometry=geometry)


@gradient_of("convolution_weights")
def _convolution_weights(seed: Any, dw: Any, x: Any, dy: Any, geometry: Geometry) -> tuple[Any, Any]:
    return convolution_image(dy, seed, geometry=geometry), convolution(x, seed, geometry=geometry)


@gradient_of("convolution_image")
def _convolution_image(seed: Any, dx: Any, dy: Any, w: Any, geometry: Geometry) -> tuple[Any, Any]:
    return convolution(seed, w, geometry=geometry), convolution_weights(seed, dy, geometry=geometry)


def _live(axis: Sliding) -> tuple[slice, Sliding]:
    """The taps that meet more than padding, which on a small image are few; and the windows of only those."""
    if axis.before <= 0 and axis.after <= 0:
        return slice(None), axis
    taps = range(axis.size)
    first = next((j for j in taps if (axis.windows - 1) * axis.stride + j * axis.dilation >= axis.before), 0)
    last = next((j for j in reversed(taps[first:]) if j * axis.dilation < axis.before + axis.length), first)
    return slice(first, last + 1), axis._replace(size=last + 1 - first, before=axis.before - first * axis.dilation)


def _operands(name: str, x: Array, w: Any, groups: int, rank: int, transposed: bool) -> tuple[Any, Any]:
    """The image and the weights in groups, and in the order of axes that is used here."""
    image, w = channels_last(name, x, rank), floating(w)
    (groups,) = each_axis("groups", groups, 1)
    if w.ndim != rank + 2 or len(w) % groups or image.shape[-1] != (len(w) if transposed else w.shape[1] * groups):
        grouping = f" in {groups} groups" if groups > 1 else ""
        raise error(ValueError, f"{name}: weights of shape {w.shape}{grouping} do not fit an input of shape {x.shape}")
    dtype = np.result_type(x.dtype, w.dtype) if x.dtype.kind in "fc" else w.dtype
    image = image.astype(dtype).reshape(*image.shape[:-1], groups, image.shape[-1] // groups)
    w = w.astype(dtype).reshape(groups, len(w) // groups, *w.shape[1:])
    return image, w.transpose(*range(3, rank + 3), 0, 2, 1)


def _finished(name: str, y: Any, b: Any, like: Array) -> Any:
    y = y.reshape(*y.shape[:-2], y.shape[-2] * y.shape[-1])
    if b is not None and np.shape(b) != y.shape[-1:]:
        raise error(ValueError, f"{name}: a bias of shape {np.shape(b)} does not fit {y.shape[-1]} output channels")
    return channels_first(y if b is None else y + b, like)


def paddings(padding: Sizes | str, sizes: Sizes, stride: Sizes, dilation: Sizes, rank: int) -> list[tuple[int, int]]:
    """The padding before and after each axis."""
    if not isinstance(padding, str):
        return [(width, width) for width in each_axis("padding", padding, rank, 0)]
    if padding not in ("same", "valid"):
        raise error(ValueError, f'padding must be "same", "valid" or integers, not {padding!r}')
    if padding == "same" and max(each_axis("stride", stride, rank)) > 1:
        raise error(ValueError, 'padding="same" needs a stride of 1')
    spread = zip(each_axis("kernel_size", sizes, rank), each_axis("dilation", dilation, rank))
    totals = [(size - 1) * step if padding == "same" else 0 for size, step in spread]
    return [(total // 2, total - total // 2) for total in totals]


def _convolve(rank: int, x: Any, w: Any, b: Any, stride: Sizes, padding: Any, dilation: Sizes, groups: int) -> Any:
    name, x = f"conv{rank}d", as_array(x)
    given, (image, w) = w, _operands(name, x, w, groups, rank, transposed=False)
    steps = each_axis("stride", stride, rank), each_axis("dilation", dilation, rank)
    widths = paddings(padding, w.shape[:rank], stride, dilation, rank)
    geometry = tuple(map(fitted, image.shape[1:], w.shape, *steps, *zip(*widths)))
    if (y := standard("convolve", x, given, b, w.shape[rank], geometry, widths)) is not None:
        return y
    taps, geometry = zip(*map(_live, geometry))
    # Windows that do not overlap are no larger than the image, so the product's own gradient is the quickest.
    overlap = any(axis.size > 1 and (axis.size, 1) != (axis.stride, axis.dilation) for axis in geometry)
    return _finished(name, (convolution if overlap else _product)(image, w[taps], geometry=geometry), b, x)


def _transposed(
    rank: int, x: Any, w: Any, b: Any, stride: Sizes, padding: Sizes, extra: Sizes, groups: int, dilation: Sizes
) -> Any:
    name, x = f"conv_transpose{rank}d", as_array(x)
    given, (image, w) = w, _operands(name, x, w, groups, rank, transposed=True)
    steps = each_axis("stride", stride, rank), each_axis("dilation", dilation, rank)
    widths = each_axis("padding", padding, rank, 0), each_axis("output_padding", extra, rank, 0)
    geometry = []
    for count, size, step, spread, before, more in zip(image.shape[1:], w.shape, *steps, *widths):
        length = (count - 1) * step + (size - 1) * spread + 1 - 2 * before + more
        if more >= max(step, spread):
            raise error(ValueError, f"{name}: output_padding {extra} must be less than the stride or the dilation")
        if length < 1 or count < 1:
            raise error(ValueError, f"{name}: an input of shape {x.shape} with padding {padding} leaves no output")
        geometry.append(Sliding(length, size, step, spread, before, count))
    if (y := standard("convolve_transposed", x, given, b, w.shape[rank], geometry, widths[1])) is not None:
        return y
    return _finished(name, convolution_image(image, w, geometry=tuple(geometry)), b, x)


@overridable
def conv1d(
    x: Any, w: Any, b: Any = None, stride: Sizes = 1, padding: Sizes | str = 0, dilation: Sizes = 1, groups: int = 1
) -> Any:
    """As `conv2d`, along one axis."""
    return _convolve(1, x, w, b, stride, padding, dilation, groups)


@overridable
def conv2d(
    x: Any, w: Any, b: Any = None, stride: Sizes = 1, padding: Sizes | str = 0, dilation: Sizes = 1, groups: int = 1
) -> Any:
    """Convolves (batch, channels, height, width) with weights (outputs, channels / groups, height, width).

    As in PyTorch, the weights are not flipped, and `padding` may be "same" or "valid".
    """
    return _convolve(2, x, w, b, stride, padding, dilation, groups)


@overridable
def conv3d(
    x: Any, w: Any, b: Any = None, stride: Sizes = 1, padding: Sizes | str = 0, dilation: Sizes = 1, groups: int = 1
) -> Any:
    """As `conv2d`, along three axes."""
    return _convolve(3, x, w, b, stride, padding, dilation, groups)


@overridable
def conv_transpose1d(
    x: Any,
    w: Any,
    b: Any = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Any:
    """As `conv_transpose2d`, along one axis."""
    return _transposed(1, x, w, b, stride, padding, output_padding, groups, dilation)


@overridable
def conv_transpose2d(
    x: Any,
    w: Any,
    b: Any = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Any:
    """The transpose of `conv2d`, which spreads each element out. Weights are (channels, outputs / groups, *size)."""
    return _transposed(2, x, w, b, stride, padding, output_padding, groups, dilation)
