"""Linear filters."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import ndimage

from jitgrad.errors import error
from jitgrad.follow.calls import holds_traced
from jitgrad.libraries.forms import data, expect, form_of, inexact
from jitgrad.libraries.ndimage.arguments import delivered, each_axis, image, padding, reach
from jitgrad.libraries.windows import correlated
from jitgrad.trace.functions.shapes import axes_of

_SMALLEST_SIGMA = 1e-15  # SciPy leaves an axis alone below this


def _filtered(x: Any, weights: Any, output: Any, mode: str, cval: Any, origin: Any, axes: Any, flipped: bool) -> Any:
    x, weights = image(x, output), inexact(weights)
    axes = axes_of(axes, x.ndim)
    if weights.ndim != len(axes) or not weights.size:
        raise error(RuntimeError, f"weights of shape {weights.shape} cannot filter {len(axes)} axes")
    widths, shape = [(0, 0)] * x.ndim, [1] * x.ndim
    # In SciPy the weights' axes are always in order, and the origins follow `axes` unless that has them all.
    origins = dict(zip(axes if len(axes) < x.ndim else sorted(axes), each_axis(origin, len(axes))))
    for axis, taps in zip(sorted(axes), weights.shape):
        before, after = reach(taps, origins[axis])
        widths[axis], shape[axis] = (after, before) if flipped else (before, after), taps
    weights = (np.flip(weights) if flipped else weights.conj()).reshape(shape)
    precision = np.finfo(x.dtype).dtype
    weights = weights.astype(np.result_type(precision, 1j) if weights.dtype.kind == "c" else precision)
    return delivered(correlated(x, weights, widths, padding(mode), cval), output)


def _forms(flipped: bool) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def whole(
        input: Any,
        weights: Any,
        output: Any = None,
        mode: str = "reflect",
        cval: Any = 0.0,
        origin: Any = 0,
        *,
        axes: Any = None,
    ) -> Any:
        return _filtered(input, weights, output, mode, cval, origin, axes, flipped)

    def along(
        input: Any,
        weights: Any,
        axis: int = -1,
        output: Any = None,
        mode: str = "reflect",
        cval: Any = 0.0,
        origin: int = 0,
    ) -> Any:
        return _filtered(input, weights, output, mode, cval, origin, axis, flipped)

    return whole, along


correlate, correlate1d = _forms(flipped=False)
convolve, convolve1d = _forms(flipped=True)
form_of(ndimage.correlate)(correlate)
form_of(ndimage.correlate1d)(correlate1d)
form_of(ndimage.convolve)(convolve)
form_of(ndimage.convolve1d)(convolve1d)


def _gaussian(sigma: Any, order: int, radius: int) -> Any:
    """The normalised samples of a Gaussian, times the Hermite polynomial of a derivative."""
    expect(order >= 0 and radius >= 0, "the order and the radius of a Gaussian filter cannot be negative")
    places, precision = np.arange(-radius, radius + 1.0), 1 / (sigma * sigma)
    density = np.exp(-0.5 * precision * places**2)
    lower, weights = 0, density / density.sum()
    for n in range(order):
        lower, weights = weights, -precision * (places * weights + n * lower)
    return weights


@form_of(ndimage.gaussian_filter1d)
def gaussian_filter1d(
    input: Any,
    sigma: Any,
    axis: int = -1,
    order: int = 0,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    truncate: Any = 4.0,
    *,
    radius: int | None = None,
) -> Any:
    """Without a `radius`, a trace holds for the calls whose sigma gives the same one."""
    weights = _gaussian(data(sigma, np.float64), order, int(truncate * sigma + 0.5) if radius is None else radius)
    return convolve1d(input, weights, axis, output, mode, cval)


@form_of(ndimage.gaussian_filter)
def gaussian_filter(
    input: Any,
    sigma: Any,
    order: Any = 0,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    truncate: Any = 4.0,
    *,
    radius: Any = None,
    axes: Any = None,
) -> Any:
    x = image(input, output)
    axes = axes_of(axes, x.ndim)
    for axis, width, n, edge, most in zip(axes, *(each_axis(y, len(axes)) for y in (sigma, order, mode, radius))):
        is_wide = width > _SMALLEST_SIGMA
        if holds_traced(is_wide) or is_wide:
            width = np.where(is_wide, width, _SMALLEST_SIGMA)
            x = np.where(is_wide, gaussian_filter1d(x, width, axis, n, None, edge, cval, truncate, radius=most), x)
    return delivered(x, output)


@form_of(ndimage.uniform_filter1d)
def uniform_filter1d(
    input: Any, size: int, axis: int = -1, output: Any = None, mode: str = "reflect", cval: Any = 0.0, origin: int = 0
) -> Any:
    return correlate1d(input, np.ones(size) / size, axis, output, mode, cval, origin)


@form_of(ndimage.uniform_filter)
def uniform_filter(
    input: Any,
    size: Any = 3,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    x = image(input, output)
    axes = axes_of(axes, x.ndim)
    for axis, taps, edge, shift in zip(axes, *(each_axis(y, len(axes)) for y in (size, mode, origin))):
        x = uniform_filter1d(x, int(taps), axis, None, edge, cval, shift) if taps > 1 else x
    return delivered(x, output)


@form_of(ndimage.laplace)
def laplace(input: Any, output: Any = None, mode: Any = "reflect", cval: Any = 0.0, *, axes: Any = None) -> Any:
    x = image(input, output)
    axes = axes_of(axes, x.ndim)
    terms = [correlate1d(x, [1, -2, 1], axis, None, edge, cval) for axis, edge in zip(axes, each_axis(mode, len(axes)))]
    return delivered(sum(terms[1:], terms[0]) if terms else x, output)


def _edges(smoothing: list[int]) -> Callable[..., Any]:
    def form(input: Any, axis: int = -1, output: Any = None, mode: Any = "reflect", cval: Any = 0.0) -> Any:
        x = image(input, output)
        modes = each_axis(mode, x.ndim)
        x = correlate1d(x, [-1, 0, 1], axis, None, modes[axis], cval)
        for other in range(x.ndim):
            x = x if other == axis % x.ndim else correlate1d(x, smoothing, other, None, modes[other], cval)
        return delivered(x, output)

    return form


form_of(ndimage.sobel)(_edges([1, 2, 1]))
form_of(ndimage.prewitt)(_edges([1, 1, 1]))
