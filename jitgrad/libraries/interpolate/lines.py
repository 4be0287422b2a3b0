"""`interp1d`."""

from typing import Any

import numpy as np
from scipy import interpolate

from jitgrad.errors import error
from jitgrad.libraries.forms import data, expect, form_of, inexact
from jitgrad.libraries.interpolate.objects import beside, placed, rows, samples, stands_for
from jitgrad.libraries.interpolate.splines import Spline, copied_spline, interpolating_spline

_DEGREES = {"zero": 0, "slinear": 1, "quadratic": 2, "cubic": 3}
_OTHER_KINDS = ("linear", "nearest", "nearest-up", "previous", "next")


class Interpolant:
    """As `interp1d`, for sorted knots, and values with their axis first. The kind is a name or a spline."""

    def __init__(self, x: Any, y: Any, kind: str | Spline, axis: int, bounds_error: bool | None, fill: Any) -> None:
        self.x, self.y, self._values, self._kind, self.axis = x, np.moveaxis(y, 0, axis), y, kind, axis
        self.bounds_error, self.fill_value = bounds_error, fill
        expect(not (bounds_error and self._extrapolates), "interp1d cannot both extrapolate and raise")

    @property
    def _extrapolates(self) -> bool:
        return isinstance(self.fill_value, str) and self.fill_value == "extrapolate"

    def _inside(self, x: Any) -> Any:
        knots, y, kind, extra = self.x, self._values, self._kind, self._values.ndim - 1
        if isinstance(kind, Spline):
            return kind(x)
        if kind.startswith("nearest"):
            return rows(y, np.searchsorted(knots[1:] / 2 + knots[:-1] / 2, x, "left" if kind == "nearest" else "right"))
        if kind == "previous":
            return np.where(beside(x < knots[0], extra), np.nan, rows(y, np.searchsorted(knots[1:], x, "right")))
        if kind == "next":
            return np.where(beside(x > knots[-1], extra), np.nan, rows(y, np.searchsorted(knots[:-1], x)))
        if y.dtype == np.float64 and not (extra or self._extrapolates):
            return np.interp(x, knots, self.y)
        low = np.searchsorted(knots[1:-1], x)
        share = (x - rows(knots, low)) / (rows(knots, low + 1) - rows(knots, low))
        return rows(y, low) + beside(share, extra) * (rows(y, low + 1) - rows(y, low))

    def __call__(self, x: Any) -> Any:
        x = inexact(x)
        y, sides, fill = self._inside(x), (x < self.x[0], x > self.x[-1]), self.fill_value
        for is_outside, value in zip(sides, fill if isinstance(fill, tuple) and len(fill) == 2 else (fill, fill)):
            if self._extrapolates:
                break
            if self.bounds_error in (None, True):
                expect(~is_outside, "a value in x_new is outside the interpolation range")
            else:
                filler = data(value, y.dtype)
                filler = filler.reshape(()) if filler.size == 1 else np.broadcast_to(filler, y.shape[x.ndim :])
                y = np.where(beside(is_outside, y.ndim - x.ndim), filler, y)
        return placed(y, x.ndim, self.axis)


@stands_for(interpolate.interp1d)
def _copied(plain: Any) -> Interpolant:
    """SciPy keeps the kind in private attributes only."""
    x, y, axis = samples(plain.x, plain.y, plain.axis, 1)
    kind = plain._kind
    if kind == "spline":
        kind = copied_spline(plain._spline)
        kind.c = kind.c.reshape(y.shape) if np.isfinite(y).all() and np.isfinite(x).all() else np.full(y.shape, np.nan)
    return Interpolant(x, y, kind, axis, bool(plain.bounds_error), plain.fill_value)


@form_of(interpolate.interp1d)
def interp1d(
    x: Any,
    y: Any,
    kind: Any = "linear",
    axis: int = -1,
    copy: bool = True,
    bounds_error: bool | None = None,
    fill_value: Any = np.nan,
    assume_sorted: bool = False,
) -> Interpolant:
    x, y, axis = samples(x, y, axis, 1)
    if not assume_sorted:
        order = np.argsort(x, kind="stable")
        x, y = rows(x, order), rows(y, order)
    if kind in _DEGREES or isinstance(kind, int):
        kind = interpolating_spline(x, y, _DEGREES.get(kind, kind), check_finite=False)
    elif kind not in _OTHER_KINDS:
        raise error(NotImplementedError, f"{kind!r} is not a kind of interp1d")
    return Interpolant(x, y, kind, axis, bounds_error, fill_value)
