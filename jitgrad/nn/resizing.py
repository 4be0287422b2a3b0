"""Interpolation and padding of the axes of space."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitgrad.errors import error
from jitgrad.graph.symbolic import has_symbols, pin
from jitgrad.nn.module import Module
from jitgrad.nn.windows import Sizes, each_axis
from jitgrad.trace.array import as_array
from jitgrad.trace.eager import recorded
from jitgrad.trace.functions import creation
from jitgrad.trace.functions.reductions import floating
from jitgrad.trace.stable import overridable, standard

Factors = float | Sequence[float]

_LINEAR_RANKS = {"linear": 1, "bilinear": 2, "trilinear": 3}
_SMALL_IMAGE = 128  # its height plus its width
PAD_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def _targets(space: tuple[int, ...], size: Sizes | None, scale_factor: Factors | None) -> list[tuple[int, float]]:
    """The new length of each axis, and the distance between its elements in those of the old one."""
    if (size is None) == (scale_factor is None):
        raise error(ValueError, "interpolate needs either size or scale_factor")
    if size is not None:
        return [(new, old / new) for old, new in zip(space, each_axis("size", size, len(space)))]
    factors = [float(x) for x in np.ravel(np.asarray(scale_factor))]
    factors *= len(space) if len(factors) == 1 else 1
    if len(factors) != len(space) or not all(1 <= old * factor < math.inf for old, factor in zip(space, factors)):
        raise error(ValueError, f"scale_factor {scale_factor!r} does not fit axes of lengths {space}")
    return [
        (old * int(factor) if factor.is_integer() else math.floor(old * factor), 1 / factor)
        for old, factor in zip(space, factors)
    ]


def _sources(old: int, new: int, step: float, shift: float, dtype: np.dtype, sizes: list[int]) -> np.ndarray:
    """The element that each new one repeats. Positions on a boundary fall as they do in PyTorch's CPU kernels.

    That for small images works in float32, and ignores a fractional factor that keeps or doubles the length.
    """
    is_small = len(sizes) == 2 and sum(sizes) <= _SMALL_IMAGE
    if is_small and not shift and new in (old, 2 * old):
        step = old / new
    real = np.float64 if dtype == np.float64 and not is_small else np.float32
    positions = (np.arange(new) + shift) * float(real(step))
    if not is_small:
        positions = (positions - shift).astype(real).astype(np.float64) + shift
    return np.minimum(positions.astype(np.float32).astype(np.int64), old - 1)


def _nearest(x: Any, axis: int, new: int, step: float, shift: float, sizes: list[int]) -> Any:
    old = x.shape[axis]
    if new in (old, 2 * old, 4 * old, 8 * old) and step * new == old and new < 1 << 22:  # so no position is rounded
        return np.repeat(x, new // old, axis)
    old, new = pin(old), pin(new)
    index = _sources(old, new, float(step), shift, x.dtype, sizes)
    if np.array_equal(index, np.arange(old).repeat(new // old)):  # its gradient is a sum, not a scatter
        return np.repeat(x, new // old, axis)
    return np.take(x, index, axis)


def _linear(x: Any, axis: int, new: int, step: float, align_corners: bool) -> Any:
    last = x.shape[axis] - 1
    counts: Any = creation.positions(new) if has_symbols((new, last)) else np.arange(new)
    positions = np.clip(counts * (last / max(new - 1, 1)) if align_corners else (counts + 0.5) * step - 0.5, 0, last)
    below = positions.astype(np.int64)
    share = (positions - below).astype(x.dtype).reshape(new, *[1] * (x.ndim - axis - 1))
    return np.take(x, below, axis) * (1 - share) + np.take(x, np.minimum(below + 1, last), axis) * share


@overridable
def interpolate(
    x: Any,
    size: Sizes | None = None,
    scale_factor: Factors | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> Any:
    """Resizes the axes after the batch and the channels, to `size` or by `scale_factor`.

    `mode` is "nearest", "nearest-exact", or for one, two or three such axes "linear", "bilinear" or "trilinear".
    """
    if mode not in ("nearest", "nearest-exact", *_LINEAR_RANKS):
        raise error(ValueError, f"mode must be nearest, nearest-exact, linear, bilinear or trilinear, not {mode!r}")
    linear = mode in _LINEAR_RANKS
    x = floating(x) if linear else as_array(x)
    space = x.shape[2:]
    if not space or 0 in space or len(space) != _LINEAR_RANKS.get(mode, len(space)):
        raise error(ValueError, f"{mode} interpolation cannot take shape {x.shape} as (batch, channels, *space)")
    if align_corners is not None and not linear:
        raise error(ValueError, f"align_corners is for the linear modes, not {mode!r}")
    targets = _targets(space, size, scale_factor)
    if (y := standard("interpolate", x, targets, linear, bool(align_corners))) is not None:
        return y
    # Last axis first: it is the slowest to gather along, and when growing, the array is then still small.
    for axis, (new, step) in reversed(list(enumerate(targets, 2))):
        if linear:  # as in PyTorch, a factor too small to change the length changes nothing
            x = _linear(x, axis, new, 1 if new == x.shape[axis] else step, bool(align_corners))
        else:
            x = _nearest(x, axis, new, step, 0.5 if mode == "nearest-exact" else 0, [length for length, _ in targets])
    return x


def _cropped(x: Any, pairs: list[tuple[int, int]]) -> Any:
    return x[tuple(slice(max(-before, 0), max(n + min(after, 0), 0)) for n, (before, after) in zip(x.shape, pairs))]


@recorded
def pad(x: Any, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Any:
    """Pads by `(before, after)` for the last axis, then for the one before it, and so on. A negative width crops.

    `mode` is "constant", "reflect", "replicate" or "circular".
    """
    x = as_array(x)
    if np.ndim(pad) != 1 or len(pad) % 2 or len(pad) > 2 * x.ndim:
        raise error(ValueError, f"pad needs two widths for each of the last axes of shape {x.shape}, not {pad!r}")
    if mode != "constant" and (mode not in PAD_MODES or value):
        modes = 'mode must be "constant", or with no value "reflect", "replicate" or "circular"'
        raise error(ValueError, f"{modes}, not {mode!r}")
    pairs = [(0, 0)] * (x.ndim - len(pad) // 2) + list(zip(pad[-2::-2], pad[::-2]))
    if any(length + sum(pair) < 0 for length, pair in zip(x.shape, pairs)):
        raise error(ValueError, f"pad {tuple(pad)} crops more than shape {x.shape} has")
    options: Any = {"constant_values": value or 0} if mode == "constant" else {"mode": PAD_MODES[mode]}
    if mode == "circular":  # PyTorch wraps what is left after cropping, but reflects the whole
        return np.pad(_cropped(x, pairs), np.maximum(pairs, 0), **options)
    return _cropped(np.pad(x, np.maximum(pairs, 0), **options), pairs)


class Upsample(Module):
    """`nn.interpolate` as a layer."""

    def __init__(
        self,
        size: Sizes | None = None,
        scale_factor: Factors | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
    ) -> None:
        self.size, self.scale_factor, self.mode, self.align_corners = size, scale_factor, mode, align_corners

    def forward(self, x: Any) -> Any:
        return interpolate(x, self.size, self.scale_factor, self.mode, self.align_corners)


class _Pad2d(Module):
    mode: str

    def __init__(self, padding: Sizes) -> None:
        self.padding = tuple(padding) if isinstance(padding, Sequence) else (padding,) * 4

    def forward(self, x: Any) -> Any:
        return pad(x, self.padding, self.mode)


class ZeroPad2d(_Pad2d):
    """Pads images with zeros, by one width or by `(left, right, top, bottom)`."""

    mode = "constant"


class ReflectionPad2d(_Pad2d):
    """Pads images with their mirror image, by one width or by `(left, right, top, bottom)`."""

    mode = "reflect"


class ReplicationPad2d(_Pad2d):
    """Pads images with their edge, by one width or by `(left, right, top, bottom)`."""

    mode = "replicate"
