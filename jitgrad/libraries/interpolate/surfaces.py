"""FITPACK's splines of two variables, which are tensor products of B-splines."""

from typing import Any

import numpy as np
from scipy import interpolate

from jitgrad.libraries.forms import data, expect, form_of, unsupported_option
from jitgrad.libraries.interpolate.objects import rows, stands_for
from jitgrad.libraries.interpolate.splines import basis, interpolating_spline


class Surface:
    """As `BivariateSpline`. It is level beyond its knots."""

    def __init__(self, tx: Any, ty: Any, c: Any, kx: int, ky: int) -> None:
        self.tck, self.degrees = (tx, ty, c), (kx, ky)

    def __call__(self, x: Any, y: Any, dx: int = 0, dy: int = 0, grid: bool = True) -> Any:
        (tx, ty, c), (kx, ky), x, y = self.tck, self.degrees, data(x, np.float64), data(y, np.float64)
        expect(0 <= dx < kx and 0 <= dy < ky, "the order of a derivative must be less than the spline's degree")
        if grid:
            x, y = x.reshape(-1, 1), y.reshape(-1)
            expect((np.diff(x, axis=0) >= 0).all() & (np.diff(y) >= 0).all(), "the lines of a grid must be in order")
        (row, down), (column, across) = _near(tx, kx, x, dx), _near(ty, ky, y, dy)
        first, width = row * (len(ty) - ky - 1) + column, len(ty) - ky - 1
        lines = (sum(v * rows(c, first + (i * width + j)) for j, v in enumerate(across)) for i in range(kx + 1))
        return sum(u * line for u, line in zip(down, lines))

    def ev(self, xi: Any, yi: Any, dx: int = 0, dy: int = 0) -> Any:
        return self(xi, yi, dx, dy, grid=False)


def _near(t: Any, k: int, x: Any, nu: int) -> tuple[Any, list[Any]]:
    start, end = t[k], t[-k - 1]
    return basis(t, k, np.where(x < start, start, np.where(x > end, end, x)), nu)


@stands_for(interpolate.BivariateSpline, "ev")
def _copied(plain: Any) -> Surface:
    tx, ty, c = map(np.array, plain.tck)
    return Surface(tx, ty, c, *plain.degrees)


@form_of(interpolate.RectBivariateSpline)
def interpolating_surface(x: Any, y: Any, z: Any, *, kx: int = 3, ky: int = 3, s: Any = 0) -> Surface:
    if s:
        raise unsupported_option("RectBivariateSpline", s=s)
    down = interpolating_spline(data(x).ravel(), z, kx, check_finite=False)
    across = interpolating_spline(data(y).ravel(), down.c.T, ky, check_finite=False)
    return Surface(down.t, across.t, across.c.T.ravel(), kx, ky)
