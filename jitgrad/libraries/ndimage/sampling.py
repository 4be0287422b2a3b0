"""The values of an image between its pixels, from B-splines."""

from typing import Any

import numpy as np
from scipy import ndimage

from jitgrad.errors import error
from jitgrad.libraries.forms import data, expect, form_of
from jitgrad.libraries.ndimage.arguments import delivered, each_axis, image, padding
from jitgrad.libraries.windows import padded
from jitgrad.trace.array import as_array
from jitgrad.trace.operand import Operand

_MARGIN = 12  # SciPy adds so many pixels for the modes that its prefilter cannot meet exactly


def _inside(places: Any, length: int, mode: str) -> Any:
    """Brings coordinates or indices from an image's extension into the image."""
    last = length - 1
    if mode in ("nearest", "grid-constant") or not last:
        moved = np.clip(places, 0, last)
    elif mode == "grid-wrap":
        moved = places % length
    elif mode == "wrap":
        moved = np.where(places < 0, last - -places % last, places % last)
    else:
        gap = int(mode in ("reflect", "grid-mirror"))  # between an edge and its image
        moved = places % (2 * (last + gap))
        moved = np.where(np.where(places < 0, moved > last + gap / 2, moved >= length), 2 * last + gap - moved, moved)
    return np.where((places < 0) | (places > last), moved, places)


def _taps(places: Any, length: int, order: int, mode: str) -> tuple[Any, Any]:
    """The indices along one axis that each coordinate reads, on a new first axis, and their weights."""
    if mode == "wrap" or (not order and mode != "grid-constant"):
        places = _inside(places, length, mode)
    centred = places + 0.5 * (1 - order % 2)
    start = np.floor(centred)
    if order == 1 and mode in ("constant", "wrap"):  # at the far edge, the slope is that of the last cell
        start = np.minimum(start, max(length - 2, 0))
    t, weights = centred - start, [np.ones_like(places)]
    for k in range(1, order + 1):
        pairs = enumerate(zip([0, *weights], [*weights, 0]))
        weights = [((t + (k - j)) * before + (j + 1 - t) * here) / k for j, (before, here) in pairs]
    return np.stack([start.astype(np.int64) + j - order // 2 for j in range(order + 1)]), np.stack(weights)


@form_of(ndimage.map_coordinates)
def map_coordinates(
    input: Any,
    coordinates: Any,
    output: Any = None,
    order: int = 3,
    mode: str = "constant",
    cval: Any = 0.0,
    prefilter: bool = True,
) -> Any:
    x, places, border = image(input, output), data(coordinates, np.float64), padding(mode)
    if places.ndim < 2 or len(places) != x.ndim or not 0 <= order <= 5:
        raise error(
            RuntimeError, f"cannot sample shape {x.shape} to order {order} at coordinates of shape {places.shape}"
        )
    dtype = x.dtype
    if prefilter and order > 1:
        if mode in ("nearest", "grid-constant"):
            x = padded(x, _MARGIN, border, cval)
            places = places + _MARGIN
        for length in x.shape:  # each product moves an axis to the end
            x = np.tensordot(x, ndimage.spline_filter1d(np.eye(length), order, mode=mode), (0, 0))
    flat, weight, is_outside = 0, 1.0, False
    for axis, (length, place) in enumerate(zip(x.shape, places)):
        shape = (order + 1, *[1] * axis, *place.shape)
        index, weights = (y.reshape(shape) for y in _taps(place, length, order, mode))
        if border == "constant":
            tested = place if mode == "constant" else index
            is_outside = is_outside | ~((tested >= 0) & (tested <= length - 1))  # as NaN is
        flat, weight = flat * length + _inside(index, length, "mirror" if mode == "wrap" else mode), weight * weights
    values = as_array(x).take(flat, mode="clip")
    y = (weight * (np.where(is_outside, cval, values) if mode == "grid-constant" else values)).sum(tuple(range(x.ndim)))
    return delivered((np.where(is_outside, cval, y) if mode == "constant" else y).astype(dtype), output)


@form_of(ndimage.shift)
def shift(input: Any, shift: Any, *args: Any, **options: Any) -> Any:
    x = as_array(input)
    places = [grid - step for grid, step in zip(np.indices(x.shape), each_axis(shift, x.ndim))]
    return map_coordinates(x, places, *args, **options)


@form_of(ndimage.affine_transform)
def affine_transform(
    input: Any, matrix: Any, offset: Any = 0.0, output_shape: Any = None, output: Any = None, *args: Any, **options: Any
) -> Any:
    x, matrix = as_array(input), data(matrix, np.float64)
    shape = output.shape if isinstance(output, np.ndarray | Operand) else x.shape
    shape = shape if output_shape is None else tuple(map(int, output_shape))
    if matrix.ndim == 2 and matrix.shape[1] == x.ndim + 1 and len(matrix) in (x.ndim, x.ndim + 1):
        expect(
            matrix[x.ndim :] == np.eye(x.ndim + 1)[x.ndim :], "a homogeneous matrix must end in a row [0, ..., 0, 1]"
        )
        matrix, offset = matrix[: x.ndim, :-1], matrix[: x.ndim, -1]
    if (matrix := np.diag(matrix) if matrix.ndim == 1 else matrix).shape != (x.ndim, len(shape)):
        raise error(RuntimeError, f"a matrix of shape {matrix.shape} cannot map {len(shape)} axes to {x.ndim}")
    # The terms come in SciPy's order, since rounding decides whether a point at an edge is outside.
    starts, grids = each_axis(offset, x.ndim), np.indices(shape, float, sparse=True)
    places = [sum((step * grid for step, grid in zip(row, grids)), start) for row, start in zip(matrix, starts)]
    return map_coordinates(x, places, output, *args, **options)


@form_of(ndimage.zoom)
def zoom(input: Any, zoom: Any, *args: Any, grid_mode: bool = False, **options: Any) -> Any:
    x, lines = as_array(input), []
    for length, factor in zip(x.shape, each_axis(zoom, x.ndim)):
        steps = np.arange(count := int(np.round(length * factor)))
        step = length / count if grid_mode else (length - 1) / max(count - 1, 1)
        lines.append((steps + 0.5) * step - 0.5 if grid_mode else steps * step)
    return map_coordinates(x, np.meshgrid(*lines, indexing="ij"), *args, **options)
