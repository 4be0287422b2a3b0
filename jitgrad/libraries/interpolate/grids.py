"""Linear and nearest interpolation on a grid."""

import itertools
import math
from typing import Any

import numpy as np
from scipy import interpolate

from jitgrad.follow.calls import holds_traced
from jitgrad.libraries.forms import data, expect, form_of, inexact, unsupported_option
from jitgrad.libraries.interpolate.objects import beside, rows, stands_for


class Grid:
    """As `RegularGridInterpolator`."""

    def __init__(
        self, points: Any, values: Any, method: str = "linear", bounds_error: bool = True, fill_value: Any = np.nan
    ) -> None:
        self.grid, self.values = [data(x, np.float64) for x in points], inexact(values)
        self.method, self.bounds_error, self.fill_value = method, bounds_error, fill_value
        shapes = [x.shape for x in self.grid]
        is_matched = shapes == [(n,) for n in self.values.shape[: len(shapes)]]
        expect(is_matched, f"axes of shapes {shapes} do not go with values of shape {self.values.shape}")
        for axis, knots in enumerate(self.grid):
            is_falling = knots[-1] < knots[0]
            self.grid[axis] = np.where(is_falling, knots[::-1], knots)
            if holds_traced(is_falling) or is_falling:
                self.values = np.where(is_falling, np.flip(self.values, axis), self.values)
            expect(np.diff(self.grid[axis]) > 0, f"the points on axis {axis} must strictly rise or fall")

    def _coordinates(self, xi: Any) -> list[Any]:
        rank = len(self.grid)
        if isinstance(xi, tuple) and len(xi) > 1:
            coordinates = list(np.broadcast_arrays(*(data(x, np.float64) for x in xi)))
        else:
            points = data(xi[0] if isinstance(xi, tuple) else xi, np.float64)
            coordinates = list(np.moveaxis(points.reshape(-1, rank) if points.ndim < 2 else points, -1, 0))
        expect(len(coordinates) == rank, f"points with {len(coordinates)} coordinates are not on a grid of {rank} axes")
        return coordinates

    def __call__(self, xi: Any, method: str | None = None) -> Any:
        if (method := method or self.method) not in ("linear", "slinear", "nearest"):
            raise unsupported_option("RegularGridInterpolator", method=method)
        rank = len(self.grid)
        table, extra = self.values.reshape(-1, *self.values.shape[rank:]), self.values.ndim - rank
        corners, is_outside, is_nan = [], False, False
        for axis, (knots, x) in enumerate(zip(self.grid, self._coordinates(xi))):
            is_outside, is_nan = is_outside | (x < knots[0]) | (x > knots[-1]), is_nan | (x != x)
            low, stride = np.searchsorted(knots[1:-1], x, "right"), math.prod(self.values.shape[axis + 1 : rank])
            share = (x - rows(knots, low)) / (rows(knots, low + 1) - rows(knots, low)) if len(knots) > 1 else 0 * x
            if method == "nearest" or len(knots) == 1:
                corners.append([(stride * (low + (share > 0.5)), 1.0)])
            else:
                corners.append([(stride * low, 1 - share), (stride * (low + 1), share)])
        y: Any = 0
        for corner in itertools.product(*corners):
            places, weights = zip(*corner)
            y = y + beside(math.prod(weights), extra) * rows(table, sum(places))
        if self.bounds_error:
            expect(~(is_outside | is_nan), "one of the requested xi is out of bounds")
        elif self.fill_value is not None:
            y = np.where(beside(is_outside, extra), self.fill_value, y)
        return np.where(beside(is_nan, extra), np.nan, y)


form_of(interpolate.RegularGridInterpolator)(Grid)


@stands_for(interpolate.RegularGridInterpolator)
def _copied(plain: Any) -> Grid:
    return Grid(plain.grid, plain.values, plain.method, plain.bounds_error, plain.fill_value)


@form_of(interpolate.interpn)
def interpn(points: Any, values: Any, xi: Any, *args: Any, **options: Any) -> Any:
    return Grid(points, values, *args, **options)(xi)
