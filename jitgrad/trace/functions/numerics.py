"""Differences, integrals, interpolation, polynomials, convolution, and choices and comparisons among arrays."""

import math
import operator
from typing import Any

import numpy as np

from jitgrad.errors import TraceError, error
from jitgrad.graph import build
from jitgrad.graph.symbolic import derived
from jitgrad.trace.array import Array, as_array, carries_gradient, check, check_range, lift
from jitgrad.trace.functions.arrangement import pad
from jitgrad.trace.functions.complex import by_parts
from jitgrad.trace.functions.creation import full
from jitgrad.trace.functions.indexing import along
from jitgrad.trace.functions.reductions import floating
from jitgrad.trace.functions.shapes import (
    array,
    asarray,
    axes_of,
    axis_of,
    broadcast_to,
    concatenate,
    integers,
    moveaxis,
)
from jitgrad.trace.functions.signals import correlation
from jitgrad.trace.functions.ufuncs import common_dtype, where
from jitgrad.trace.operand import FUNCTIONS, implements, is_weak

_MOST_COMPARED = 32  # a table up to this long is searched by comparing with all of it
_MOST_TAPS = 16  # a filter up to this long is a sum of shifted slices, which fuses into one kernel
_ENDS = np.s_[..., :1], np.s_[..., -1:]


def _neighbours(x: Array, axis: int) -> tuple[Array, Array]:
    return x[along(axis, slice(-1))], x[along(axis, slice(1, None))]


@implements(np.diff)
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Array:
    x = asarray(a)
    if operator.index(n) < 0:
        raise error(ValueError, f"the order of a difference cannot be {n}")
    axis = axis_of(axis, x.ndim)
    if n and (prepend is not None or append is not None):
        pieces = [as_array(piece) for piece in (prepend, x, append) if piece is not None]
        edge = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        x = concatenate([piece if piece.ndim else broadcast_to(piece, edge) for piece in pieces], axis)
    for _ in range(n):
        earlier, later = _neighbours(x, axis)
        x = later != earlier if x.dtype.kind == "b" else later - earlier
    return x


def _slope(f: Array, spacing: Any, edge_order: int) -> Array:
    """The derivative along the last axis, which is of second order inside."""
    if f.shape[-1] <= edge_order or np.shape(spacing) not in ((), f.shape[-1:]):
        needs = f"{edge_order + 1} or more samples, and a step or a place for each of {f.shape[-1]}"
        raise error(ValueError, f"gradient needs {needs}")
    if np.ndim(spacing):
        steps = diff(floating(spacing))
        slopes, (before, after) = diff(f) / steps, _neighbours(steps, 0)
        inside = (slopes[..., :-1] * after + slopes[..., 1:] * before) / (before + after)
    else:
        slopes, inside = diff(f) / spacing, (f[..., 2:] - f[..., :-2]) / (2 * spacing)
    # A parabola's slope is linear, and is that of a chord at its middle.
    first, last = (slopes[end] if edge_order == 1 else 2 * slopes[end] - inside[end] for end in _ENDS)
    return concatenate([first, inside, last], -1, dtype=f.dtype)


@implements(np.gradient)
def gradient(f: Any, *spacings: Any, axis: Any = None, edge_order: int = 1) -> Any:
    if edge_order not in (1, 2):
        raise error(ValueError, f"edge_order must be 1 or 2, not {edge_order}")
    x = floating(f)
    axes = axes_of(axis, x.ndim)
    spacings = (spacings or (1.0,)) * (len(axes) if len(spacings) <= 1 else 1)
    if len(spacings) != len(axes):
        raise error(TypeError, f"gradient along {len(axes)} axes cannot take {len(spacings)} spacings")
    slopes = tuple(moveaxis(_slope(moveaxis(x, i, -1), step, edge_order), -1, i) for i, step in zip(axes, spacings))
    return slopes[0] if len(slopes) == 1 else slopes


@implements(np.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Array:
    y = as_array(y)
    number = axis_of(axis, y.ndim)
    if x is not None:
        x = as_array(x)
        dx = diff(x).reshape(-1, *[1] * (y.ndim - number - 1)) if x.ndim == 1 else diff(x, axis=axis)
    earlier, later = _neighbours(y, number)
    return (dx * (later + earlier) / 2.0).sum(axis)


@implements(np.polyval)
def polyval(p: Any, x: Any) -> Array:
    x = array(x)
    result = full(x.shape, 0, x.dtype)
    for coefficient in as_array(p):
        result = result * x + coefficient
    return result


def _vector(x: Any, name: str, dtype: Any = None) -> Array:
    vector = array(x, dtype, ndmin=1)
    if vector.ndim != 1 or not vector.size:
        raise error(ValueError, f"{name} takes vectors that are not empty, not shape {vector.shape}")
    return vector


def picked(table: Array, index: Array) -> Array:
    """`table[index]`, clipped and so with no check."""
    return Array(build.reshape(build.take(table.node, index.node, 0), index.shape))


@implements(np.searchsorted)
def searchsorted(a: Any, v: Any, side: str = "left") -> Array:
    table, x = as_array(a), array(v)
    if side not in ("left", "right") or table.ndim != 1:
        raise error(ValueError, f"searchsorted takes a vector and 'left' or 'right', not {table.shape} and {side!r}")

    def precedes(entry: Any, value: Any) -> Any:  # NaN sorts last
        if side == "left":
            return (entry < value) | ((value != value) & (entry == entry))
        return (entry <= value) | (value != value)

    if table.size <= _MOST_COMPARED:
        return precedes(table, x[..., None]).sum(-1)
    count = full(x.shape, 0)
    for bit in reversed(range(derived(int.bit_length, table.size))):
        more = count + (1 << bit)
        count = where((more <= table.size) & precedes(picked(table, more - 1), x), more, count)
    return count


@implements(np.interp)
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None) -> Array:
    if period is not None:
        period, xp = abs(array(period, np.float64)), _vector(xp, "interp", np.float64)
        check(period == 0, array(0), ValueError, "the period of interp cannot be {}")
        if np.shape(fp) != xp.shape:
            raise error(ValueError, f"interp has {xp.size} places for {np.size(fp)} values")
        order = (xp % period).argsort()
        places, values = (xp % period)[order], as_array(fp)[order]
        places = concatenate([places[-1:] - period, places, places[:1] + period])
        return interp(array(x, np.float64) % period, places, concatenate([values[-1:], values, values[:1]]))
    if as_array(fp).dtype.kind == "c":
        values = as_array(fp)
        ends = (values[i] if end is None else as_array(end) for i, end in ((0, left), (-1, right)))
        return by_parts(lambda *parts: interp(x, xp, *parts), values, *ends)
    x, xp, fp = array(x, np.float64), _vector(xp, "interp", np.float64), _vector(fp, "interp", np.float64)
    if xp.shape != fp.shape:
        raise error(ValueError, f"interp has {xp.size} places for {fp.size} values")
    index = searchsorted(xp[1:-1], x, "right")
    x0, x1, f0, f1 = (picked(table, index + step) for table in (xp, fp) for step in (0, 1))
    start, height = where(x >= x1, x1, x0), where(x >= x1, f1, f0)  # so that the last value is met exactly
    slope = (f1 - f0) / (x1 - x0)
    line, backward = height + slope * (x - start), f1 + slope * (x - x1)
    # Where a neighbour that is NaN or infinite spoils the line, NumPy tries these in turn.
    flat = (x == start) | ((f0 == f1) & ((x == x) | (xp.size == 1)))
    inside = where(line == line, line, where(flat, height, backward))
    inside = where(x > xp[-1], fp[-1] if right is None else right, inside)
    return where(x < xp[0], fp[0] if left is None else left, inside)


def _correlation(a: Array, v: Array, mode: str) -> Array:
    """For a signal `a` that is no shorter than the filter `v`."""
    taps = v.size
    widths = {"valid": 0, "same": (taps // 2, (taps - 1) // 2), "full": taps - 1}
    if mode not in widths:
        raise error(ValueError, f"mode must be 'valid', 'same' or 'full', not {mode!r}")
    a = pad(a, widths[mode])
    length = a.size - taps + 1
    if taps > _MOST_TAPS and a.dtype.kind == "c":
        return _correlation(a.real, v, "valid") + 1j * _correlation(a.imag, v, "valid")
    if taps > _MOST_TAPS:
        return by_parts(lambda part: correlation(a, part), v)
    first, *others = (a[i : i + length] * v[i] for i in range(taps))
    return sum(others, first)


@implements(np.correlate)
def correlate(a: Any, v: Any, mode: str = "valid") -> Array:
    a, v = _vector(a, "correlate"), _vector(v, "correlate").conj()
    return _correlation(a, v, mode) if a.size >= v.size else _correlation(v, a, mode)[::-1]


@implements(np.convolve)
def convolve(a: Any, v: Any, mode: str = "full") -> Array:
    shorter, longer = sorted((_vector(v, "convolve"), _vector(a, "convolve")), key=np.size)
    return _correlation(longer, shorter[::-1], mode)


@implements(np.select)
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Array:
    if len(condlist) != len(choicelist) or not len(condlist):
        raise error(ValueError, f"select has {len(condlist)} conditions for {len(choicelist)} choices")
    dtype = common_dtype(*choicelist, default)
    result = array(default, dtype)
    for condition, choice in reversed(list(zip(condlist, choicelist))):
        result = where(condition, array(choice, dtype), result)
    return result


@implements(np.nan_to_num)
def nan_to_num(x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Array:
    if not copy:
        raise error(TraceError, "nan_to_num with copy=False is not supported: write x[...] = np.nan_to_num(x)")
    if x.dtype.kind == "c":
        return by_parts(lambda part: nan_to_num(part, copy, nan, posinf, neginf), x)
    if x.dtype.kind != "f":
        return array(x)
    largest = np.finfo(x.dtype).max
    choices = nan, largest if posinf is None else posinf, -largest if neginf is None else neginf
    return select([x != x, x == np.inf, x == -np.inf], [array(choice, x.dtype) for choice in choices], x)


@implements(np.isclose)
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Array:
    dtype = common_dtype(a, b if is_weak(b) else floating(b), 1.0)
    a, b = array(a, dtype), array(b, dtype)
    close = ((abs(a - b) <= atol + rtol * abs(b)) & (abs(b) < np.inf)) | (a == b)
    return close | ((a != a) & (b != b)) if equal_nan else close


@implements(np.allclose)
def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Array:
    return Array(isclose(a, b, rtol, atol, equal_nan).all().node, weak=True)


@implements(np.array_equal)
def array_equal(a1: Any, a2: Any) -> Array:
    a, b = as_array(a1), as_array(a2)
    return Array(lift((a == b).all() if a.shape == b.shape else False), weak=True)


@implements(np.isin)
def isin(element: Any, test_elements: Any, *, invert: bool = False) -> Array:
    found = (array(element)[..., None] == array(test_elements).reshape(-1)).any(-1)
    return ~found if invert else found


FUNCTIONS[np.isposinf], FUNCTIONS[np.isneginf] = lambda x: np.equal(x, np.inf), lambda x: np.equal(x, -np.inf)


@implements(np.ediff1d)
def ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Array:
    steps = diff(as_array(ary).ravel())
    return concatenate([x for x in (to_begin, steps, to_end) if x is not None], None, dtype=steps.dtype)


@implements(np.digitize)
def digitize(x: Any, bins: Any, right: bool = False) -> Array:
    edges, side = as_array(bins), "left" if right else "right"
    is_rising = edges[0] <= edges[-1]
    places = searchsorted(where(is_rising, edges, edges[::-1]), x, side)
    return where(is_rising, places, len(edges) - places)


@implements(np.choose)
def choose(a: Any, choices: Any, *, mode: str = "raise") -> Array:
    index, *options = np.broadcast_arrays(as_array(a).astype(np.int64), *choices)
    if mode == "raise":
        check_range(as_array(index), 0, len(options), ValueError, "invalid entry {} in choice array")
    index = index % len(options) if mode == "wrap" else index.clip(0, len(options) - 1)
    return select([index == i for i in range(len(options) - 1)], options[:-1], options[-1])


@implements(np.unravel_index)
def unravel_index(indices: Any, shape: Any, order: str = "C") -> tuple[Array, ...]:
    rest, lengths, places = array(indices, np.int64), integers(shape), []
    check_range(rest, 0, math.prod(lengths), ValueError, f"index {{}} is out of bounds for shape {lengths}")
    for length in lengths[::-1] if order == "C" else lengths:
        rest, place = divmod(rest, length)
        places.append(place)
    return tuple(places[::-1] if order == "C" else places)


@implements(np.trim_zeros)
def trim_zeros(filt: Any, trim: str = "fb", axis: Any = None) -> Array:
    """A trace holds for the calls that have as many zeros at the ends."""
    kept = _vector(filt, "trim_zeros") != 0
    start, end = (operator.index(np.append(x, True).argmax()) for x in (kept, kept[::-1]))
    return asarray(filt)[start * ("f" in trim.lower()) : len(kept) - end * ("b" in trim.lower())]


def _without_leading_zeros(p: Array) -> Array:
    """Coefficients that are being differentiated stay, since zeros have gradients like any others."""
    return p if carries_gradient(p.node) else p[operator.index(np.append(p[:-1] != 0, True).argmax()) :]


@implements(np.polymul)
def polymul(a1: Any, a2: Any) -> Array:
    first, second = (_without_leading_zeros(as_array(p).ravel()) for p in (a1, a2))
    return convolve(first, second)
