"""B-splines, and FITPACK's splines, which are B-splines too."""

from typing import Any

import numpy as np
from scipy import interpolate

from jitgrad.libraries.forms import data, expect, form_of, ratio, unsupported_option
from jitgrad.libraries.interpolate.objects import banded_solution, beside, kept, placed, rows, samples, stands_for
from jitgrad.trace.functions.shapes import axis_of

_EXTENSIONS = {"extrapolate": 0, "zeros": 1, "raise": 2, "const": 3}


def basis(t: Any, k: int, x: Any, nu: int = 0) -> tuple[Any, list[Any]]:
    """The number of the first function that is not zero at each point, and a derivative of it and of the next `k`."""
    first = np.searchsorted(t[k + 1 : len(t) - k - 1], x, "right")
    near = [rows(t, first + i) for i in range(2 * k + 1)]
    values: list[Any] = [np.where(x == x, float(nu <= k), np.nan)]
    for degree in range(1, k + 1):
        lower, values = values, [0]
        for j, value in enumerate(lower):
            left, right = near[k + 1 + j - degree], near[k + 1 + j]
            share = ratio(value, right - left)
            falling, rising = (-degree, degree) if degree > k - nu else (right - x, x - left)
            values[-1:] = values[-1] + falling * share, rising * share
    return first, values


class Spline:
    """As `BSpline`. Coefficients beyond the number of basis functions are not used."""

    def __init__(self, t: Any, c: Any, k: int, extrapolate: bool | str, axis: int) -> None:
        self.t, self.c, self.k, self.extrapolate, self.axis = t, c, k, extrapolate, axis

    @property
    def tck(self) -> tuple[Any, Any, int]:
        return self.t, self.c, self.k

    def __call__(self, x: Any, nu: int = 0, extrapolate: bool | str | None = None) -> Any:
        expect(nu >= 0, "the order of a derivative cannot be negative")
        x, start, end, extra = data(x, np.float64), self.t[self.k], self.t[-self.k - 1], self.c.ndim - 1
        extrapolate = self.extrapolate if extrapolate is None else extrapolate
        if extrapolate == "periodic":
            x = start + (x - start) % (end - start)
        first, values = basis(self.t, self.k, x, nu)
        y: Any = sum(beside(value, extra) * rows(self.c, first + j) for j, value in enumerate(values))
        y = y if extrapolate else np.where(beside((x >= start) & (x <= end), extra), y, np.nan)
        return placed(y, x.ndim, self.axis)

    def derivative(self, nu: int = 1) -> "Spline":
        expect(0 <= nu <= self.k, f"a spline of degree {self.k} has no derivative of order {nu}")
        t, c, k = self.t, self.c[: len(self.t) - self.k - 1], self.k
        for _ in range(nu):
            t, c, k = t[1:-1], k * ratio(np.diff(c, axis=0), beside(t[k + 1 : -1] - t[1 : -k - 1], c.ndim - 1)), k - 1
        padding = [(0, k + 1), *[(0, 0)] * (c.ndim - 1)]  # SciPy's has a coefficient for each knot
        return Spline(t, np.pad(c, padding), k, self.extrapolate, self.axis)


@stands_for(interpolate.BSpline)
def copied_spline(plain: Any) -> Spline:
    return Spline(plain.t.copy(), plain.c.copy(), plain.k, plain.extrapolate, plain.axis)


@form_of(interpolate.BSpline)
def spline(t: Any, c: Any, k: int, extrapolate: bool | str = True, axis: int = 0) -> Spline:
    t, c = data(t, np.float64), kept(c)
    axis = axis_of(axis, c.ndim)
    is_enough = t.ndim == 1 and 0 <= k < len(t) - k - 1 <= c.shape[axis]
    expect(is_enough, f"knots of shape {t.shape} and coefficients of shape {c.shape} make no spline of degree {k}")
    expect(np.diff(t) >= 0, "the knots must be in rising order")
    return Spline(t, np.moveaxis(c, axis, 0), k, extrapolate, axis)


@form_of(interpolate.make_interp_spline)
def interpolating_spline(
    x: Any, y: Any, k: int = 3, t: Any = None, bc_type: Any = None, axis: int = 0, check_finite: bool = True
) -> Spline:
    if t is not None or bc_type not in (None, "not-a-knot"):
        raise unsupported_option("make_interp_spline", **({"bc_type": bc_type} if t is None else {"t": ...}))
    x, y, axis = samples(data(x, np.float64), y, axis, k + 1)
    expect(np.diff(x) > 0, "the knots must be strictly increasing")
    if check_finite:
        expect(np.isfinite(y), "the values must be finite")
    if k < 2:
        return Spline(np.concatenate([x[:k], x, x[-1:]]), y, k, True, axis)
    inner = (x if k % 2 else (x[1:] + x[:-1]) / 2)[(k + 1) // 2 : -((k + 1) // 2)]
    t = np.concatenate([x[:1]] * (k + 1) + [inner] + [x[-1:]] * (k + 1))
    first, values = basis(t, k, x)
    # The matrix has values[j] in column first + j. Band i holds what lies k - i places right of the diagonal.
    right = first - np.arange(len(x))
    bands = [sum(np.where(right + j == step, y, 0) for j, y in enumerate(values)) for step in range(k, -k - 1, -1)]
    return Spline(
        t, banded_solution(np.stack([np.roll(band, k - i) for i, band in enumerate(bands)]), y), k, True, axis
    )


@form_of(interpolate.splrep)
def splrep(x: Any, y: Any, *, k: int = 3, s: Any = 0) -> tuple[Any, Any, int]:
    if s:
        raise unsupported_option("splrep", s=s)
    t, c, k = interpolating_spline(x, y, k, check_finite=False).tck
    return t, np.pad(c, (0, k + 1)), k


@form_of(interpolate.splev)
def splev(x: Any, tck: Any, der: int = 0, ext: Any = 0) -> Any:
    t, c, k = getattr(tck, "tck", tck)
    expect(ext in range(4) and der <= k, f"a spline of degree {k} cannot be evaluated with der={der} and ext={ext!r}")
    if isinstance(c, list | tuple) and data(c).ndim > 1:  # a curve
        return [splev(x, (t, each, k), der, ext) for each in c]
    x, curve = data(x, np.float64), spline(t, c, k)
    start, end = curve.t[k], curve.t[-k - 1]
    is_outside = (x < start) | (x > end)
    if ext == 2:
        expect(~is_outside, "a point is outside the range of the spline")
    y = curve(np.where(is_outside, np.clip(x, start, end), x) if ext == 3 and not der else x, der)
    return np.where(is_outside, 0, y) if ext == 1 else y


class Univariate:
    """As `UnivariateSpline`."""

    def __init__(self, curve: Spline, ext: int | str) -> None:
        self._curve, self.ext = curve, ext

    def __call__(self, x: Any, nu: int = 0, ext: Any = None) -> Any:
        ext = self.ext if ext is None else ext
        return splev(x, self._curve, nu, _EXTENSIONS.get(ext, ext))

    def derivative(self, n: int = 1) -> "Univariate":
        return Univariate(self._curve.derivative(n), 1 if self.ext in (3, "const") else self.ext)


@stands_for(interpolate.UnivariateSpline)
def _copied_univariate(plain: Any) -> Univariate:
    knots, c = plain.get_knots(), plain.get_coeffs()
    k = len(c) - len(knots) + 1
    return Univariate(spline(np.pad(knots, k, "edge"), c, k), plain.ext)


@form_of(interpolate.InterpolatedUnivariateSpline)
def interpolated_univariate(
    x: Any, y: Any, *, k: int = 3, ext: int | str = 0, check_finite: bool = False
) -> Univariate:
    return Univariate(interpolating_spline(x, y, k, check_finite=check_finite), ext)


@form_of(interpolate.UnivariateSpline)
def univariate(
    x: Any, y: Any, *, s: Any = None, k: int = 3, ext: int | str = 0, check_finite: bool = False
) -> Univariate:
    if s != 0:
        raise unsupported_option("UnivariateSpline", s=s)
    return interpolated_univariate(x, y, k=k, ext=ext, check_finite=check_finite)
