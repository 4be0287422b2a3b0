"""Cubic interpolants. They differ in how they choose the slope at each knot."""

from typing import Any

import numpy as np
from scipy import interpolate

from jitgrad.libraries.forms import data, expect, form_of
from jitgrad.libraries.interpolate.objects import banded_solution, beside, samples
from jitgrad.libraries.interpolate.piecewise import Piecewise

_NAMED_ENDS = {"clamped": (1, 0.0), "natural": (2, 0.0)}  # the order of a derivative, and its value


def _chords(x: Any, y: Any, axis: int) -> tuple[Any, Any, int, Any, Any]:
    """What `samples` gives, and each interval's width and slope."""
    x, y, axis = samples(data(x, np.float64), y, axis, 2)
    expect(np.isfinite(x) & np.append(np.diff(x) > 0, True), "the knots must be finite and strictly increasing")
    expect(np.isfinite(y), "the values must be finite")
    y, widths = y.astype(np.result_type(y, x)), beside(np.diff(x), y.ndim - 1)
    return x, y, axis, widths, np.diff(y, axis=0) / widths


def _hermite(x: Any, y: Any, axis: int, widths: Any, chords: Any, slopes: Any, extrapolate: Any) -> Piecewise:
    excess = (slopes[:-1] + slopes[1:] - 2 * chords) / widths
    c = np.stack([excess / widths, (chords - slopes[:-1]) / widths - excess, slopes[:-1], y[:-1]])
    return Piecewise(c, x, extrapolate, axis)


@form_of(interpolate.CubicHermiteSpline)
def cubic_hermite_spline(x: Any, y: Any, dydx: Any, axis: int = 0, extrapolate: Any = None) -> Piecewise:
    expect(data(y).shape == data(dydx).shape, "the values and the slopes must have one shape")
    return _hermite(*_chords(x, y, axis), np.moveaxis(data(dydx), axis, 0), extrapolate)


def _monotone_end(widths: Any, chords: Any) -> Any:
    """The slope of a parabola through three knots, cut back where it would overshoot."""
    slope = chords[0] + widths[0] * (chords[0] - chords[1]) / (widths[0] + widths[1])
    is_steep = (np.sign(chords[0]) != np.sign(chords[1])) & (abs(slope) > 3 * abs(chords[0]))
    return np.where(np.sign(slope) != np.sign(chords[0]), 0, np.where(is_steep, 3 * chords[0], slope))[None]


@form_of(interpolate.PchipInterpolator)
def pchip(x: Any, y: Any, axis: int = 0, extrapolate: Any = None) -> Piecewise:
    *_, widths, chords = parts = _chords(x, y, axis)
    expect(chords.dtype.kind != "c", "PchipInterpolator takes real values")
    if len(chords) == 1:
        return _hermite(*parts, np.concatenate([chords, chords]), extrapolate)
    is_monotone = np.sign(chords[:-1]) * np.sign(chords[1:]) > 0
    before, after = (np.where(is_monotone, side, 1) for side in (chords[:-1], chords[1:]))
    first, second = widths[:-1] + 2 * widths[1:], 2 * widths[:-1] + widths[1:]
    inside = np.where(is_monotone, (first + second) / (first / before + second / after), 0)
    ends = _monotone_end(widths, chords), _monotone_end(widths[::-1], chords[::-1])
    return _hermite(*parts, np.concatenate([ends[0], inside, ends[1]]), extrapolate)


@form_of(interpolate.pchip_interpolate)
def pchip_interpolate(xi: Any, yi: Any, x: Any, der: Any = 0, axis: int = 0) -> Any:
    curve = pchip(xi, yi, axis)
    return [curve(x, nu) for nu in der] if np.ndim(der) else curve(x, der)


def _end(condition: Any, widths: Any, chords: Any, inward: int, is_parabola: bool) -> tuple[Any, Any, Any]:
    """An end's equation: the weights of its slope and of the next, and their total. The arrays start at that end."""
    if not isinstance(condition, str) or condition in _NAMED_ENDS:
        order, value = _NAMED_ENDS[condition] if isinstance(condition, str) else condition
        expect(order in (1, 2), f"an end of a cubic spline takes a derivative of order 1 or 2, not {order}")
        value = np.broadcast_to(data(value), chords.shape[1:])
        return (1.0, 0.0, value) if order == 1 else (2.0, 1.0, 3 * chords[0] - inward * widths[0] * value / 2)
    expect(condition == "not-a-knot", f"{condition!r} is not a condition for one end of a cubic spline")
    if len(chords) == 1 or is_parabola:
        return (1.0, 1.0, 2 * chords[0]) if is_parabola else (1.0, 0.0, chords[0])
    near, far = widths[0], widths[1]
    return far, near + far, ((3 * near + 2 * far) * far * chords[0] + near * near * chords[1]) / (near + far)


def _joins(widths: Any, chords: Any) -> tuple[Any, Any, Any, Any]:
    """Equal curvature on both sides of each inner knot: the weights of three slopes, and their total."""
    before, after = widths[:-1], widths[1:]
    total = 3 * (beside(after, chords.ndim - 1) * chords[:-1] + beside(before, chords.ndim - 1) * chords[1:])
    return after, 2 * (before + after), before, total


def _periodic_slopes(widths: Any, chords: Any) -> Any:
    *bands, total = _joins(*(np.concatenate([x[-1:], x]) for x in (widths, chords)))
    matrix = sum(band[:, None] * np.roll(np.eye(len(widths)), k, 1) for k, band in enumerate(bands, -1))
    slopes = np.linalg.solve(matrix, total.reshape(len(total), -1)).reshape(total.shape)
    return np.concatenate([slopes, slopes[:1]])


def _slopes(widths: Any, chords: Any, conditions: Any) -> Any:
    is_parabola = len(chords) == 2 and all(isinstance(x, str) and x == "not-a-knot" for x in conditions)
    first, last = (_end(x, widths[::step], chords[::step], step, is_parabola) for x, step in zip(conditions, (1, -1)))
    lower, middle, upper, total = _joins(widths, chords)
    bands = [np.hstack(x) for x in ([0.0, first[1], upper], [first[0], middle, last[0]], [lower, last[1], 0.0])]
    total = np.concatenate([first[2][None], total, last[2][None]])
    return banded_solution(np.stack(bands), total)


@form_of(interpolate.CubicSpline)
def cubic_spline(x: Any, y: Any, axis: int = 0, bc_type: Any = "not-a-knot", extrapolate: Any = None) -> Piecewise:
    _, y, _, widths, chords = parts = _chords(x, y, axis)
    if isinstance(bc_type, str) and bc_type == "periodic":
        expect(np.isclose(y[0], y[-1], 1e-15, 1e-15), "a periodic spline must end at the value that it starts at")
        slopes = _periodic_slopes(widths.ravel(), chords)
        return _hermite(*parts, slopes, "periodic" if extrapolate is None else extrapolate)
    conditions = [bc_type] * 2 if isinstance(bc_type, str) else bc_type
    expect(len(conditions) == 2, "bc_type must have a condition for each end")
    return _hermite(*parts, _slopes(widths.ravel(), chords, conditions), extrapolate)
