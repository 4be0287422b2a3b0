"""Piecewise polynomials."""

import math
from typing import Any

import numpy as np
from scipy import interpolate

from jitgrad.libraries.forms import data, expect, form_of
from jitgrad.libraries.interpolate.objects import beside, kept, placed, rows, stands_for
from jitgrad.trace.functions.shapes import axis_of


class Piecewise:
    """As `PPoly`: `c[i, j]` multiplies the ith power from the highest, of the distance from `x[j]`."""

    def __init__(self, c: Any, x: Any, extrapolate: bool | str | None, axis: int) -> None:
        self.c, self.x, self.axis = c, x, axis
        self.extrapolate = True if extrapolate is None else extrapolate

    def __call__(self, x: Any, nu: int = 0, extrapolate: bool | str | None = None) -> Any:
        expect(nu >= 0, "the order of a derivative cannot be negative")
        x, knots, (highest, *others) = data(x, np.float64), self.x, self.derivative(nu).c
        extrapolate, extra = self.extrapolate if extrapolate is None else extrapolate, self.c.ndim - 2
        if extrapolate == "periodic":
            x = knots[0] + (x - knots[0]) % (knots[-1] - knots[0])
        sign = np.where(knots[-1] < knots[0], -1, 1)
        piece = np.searchsorted(sign * knots[1:-1], sign * x, "right")
        distance, y = beside(x - rows(knots, piece), extra), rows(highest, piece)
        for coefficients in others:
            y = y * distance + rows(coefficients, piece)
        is_known = x == x if extrapolate else (sign * x >= sign * knots[0]) & (sign * x <= sign * knots[-1])
        return placed(np.where(beside(is_known, extra), y, np.nan), x.ndim, self.axis)

    def derivative(self, nu: int = 1) -> "Piecewise":
        if nu <= 0:
            return self.antiderivative(-nu)
        factors = np.array([math.perm(power, nu) for power in range(len(self.c) - 1, nu - 1, -1)], float)
        c = self.c[:-nu] * beside(factors, self.c.ndim - 1) if len(factors) else np.zeros_like(self.c[:1])
        return Piecewise(c, self.x, self.extrapolate, self.axis)

    def antiderivative(self, nu: int = 1) -> "Piecewise":
        if nu <= 0:
            return self.derivative(-nu) if nu else Piecewise(self.c.copy(), self.x, self.extrapolate, self.axis)
        c = self.c / beside(np.arange(len(self.c), 0.0, -1), self.c.ndim - 1)
        widths, areas = beside(np.diff(self.x), c.ndim - 2), np.zeros(1)
        for coefficients in c:
            areas = (areas + coefficients) * widths
        starts = np.cumulative_sum(areas[:-1], axis=0, include_initial=True)
        extrapolate = False if self.extrapolate == "periodic" else self.extrapolate
        return Piecewise(np.concatenate([c, starts[None]]), self.x, extrapolate, self.axis).antiderivative(nu - 1)

    def integrate(self, a: Any, b: Any, extrapolate: bool | str | None = None) -> Any:
        extrapolate, area = self.extrapolate if extrapolate is None else extrapolate, self.antiderivative()
        if extrapolate != "periodic":
            return area(b, 0, extrapolate) - area(a, 0, extrapolate)
        start, period = self.x[0], self.x[-1] - self.x[0]
        (first, a), (last, b) = divmod(a - start, period), divmod(b - start, period)
        return (last - first) * area(self.x[-1]) + area(start + b, 0, True) - area(start + a, 0, True)


@stands_for(interpolate.PPoly, "integrate")
def _copied(plain: Any) -> Piecewise:
    return Piecewise(plain.c.copy(), plain.x.copy(), plain.extrapolate, plain.axis)


@form_of(interpolate.PPoly)
def piecewise(c: Any, x: Any, extrapolate: bool | str | None = None, axis: int = 0) -> Piecewise:
    c, x = kept(c), data(x, np.float64)
    axis = axis_of(axis, c.ndim - 1)
    c, steps = np.moveaxis(c, (axis, axis + 1), (0, 1)), np.diff(x)
    expect(x.shape == (c.shape[1] + 1,), f"coefficients of shape {c.shape} do not go with knots of shape {x.shape}")
    expect((steps >= 0).all() | (steps <= 0).all(), "the knots must rise or fall")
    return Piecewise(c.astype(np.result_type(c, x), copy=False), x, extrapolate, axis)
