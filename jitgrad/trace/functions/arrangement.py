"""NumPy's functions that split, repeat, turn and pad arrays, and those of diagonals and triangles."""

import itertools
import operator
from functools import partial
from typing import Any

import numpy as np

from jitgrad.errors import TraceError, error
from jitgrad.graph import build
from jitgrad.graph.sizes import Span
from jitgrad.graph.symbolic import pin
from jitgrad.trace.array import Array, as_array, lift
from jitgrad.trace.functions.creation import full, offsets, positions
from jitgrad.trace.functions.indexing import along
from jitgrad.trace.functions.shapes import array, axes_of, axis_of, broadcast_to, concatenate, integers, moveaxis, ravel
from jitgrad.trace.functions.ufuncs import broadcast_shape, where
from jitgrad.trace.mutation import view, viewable
from jitgrad.trace.operand import FUNCTIONS, Operand, implements
from jitgrad.trace.sized import holds_symbolic

_STATISTICS: dict[str, Any] = {"maximum": np.max, "minimum": np.min, "mean": np.mean, "median": np.median}  # of `pad`


def known(value: Any, name: str) -> np.ndarray:
    """Numbers that decide a shape, and so cannot wait for run time."""
    if isinstance(value, Operand):
        return value._concrete(f"The shape of {name}, which depends on data,", "pass Python ints", exact=False)
    return np.asarray(value)


@implements(np.array_split)
def array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    axis, cuts = axis_of(axis, ary.ndim), indices_or_sections
    if np.iterable(cuts := cuts if holds_symbolic(cuts) else known(cuts, "split")):
        edges = [0, *integers(cuts), None]
    elif cuts <= 0:
        raise error(ValueError, f"cannot split into {cuts} sections")
    else:
        length, longer = divmod(ary.shape[axis], int(cuts))
        edges = [i * length + min(i, longer) for i in range(int(cuts) + 1)]
    return [viewable(ary)[along(axis, slice(*span))] for span in itertools.pairwise(edges)]


@implements(np.split)
def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    pieces = array_split(ary, indices_or_sections, axis)
    if not np.ndim(indices_or_sections) and pieces[0].shape != pieces[-1].shape:
        raise error(ValueError, f"shape {ary.shape} does not split into {len(pieces)} equal parts on axis {axis}")
    return pieces


FUNCTIONS[np.vsplit] = lambda ary, indices_or_sections: split(ary, indices_or_sections, 0)
FUNCTIONS[np.hsplit] = lambda ary, indices_or_sections: split(ary, indices_or_sections, int(ary.ndim > 1))
FUNCTIONS[np.dsplit] = lambda ary, indices_or_sections: split(ary, indices_or_sections, 2)
FUNCTIONS[np.unstack] = lambda x, *, axis=0: tuple(moveaxis(x, axis, 0))


@implements(np.flip)
def flip(m: Any, axis: Any = None) -> Array:
    axes = axes_of(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if i in axes else 1) for i in range(m.ndim))]


FUNCTIONS[np.flipud], FUNCTIONS[np.fliplr] = lambda m: flip(m, 0), lambda m: flip(m, 1)


@implements(np.rot90)
def rot90(m: Any, k: int = 1, axes: Any = (0, 1)) -> Array:
    first, second = axes_of(axes, m.ndim)
    turned = flip(m, [(), second, (first, second), first][k % 4])
    return turned.swapaxes(first, second) if k % 2 else turned


@implements(np.roll)
def roll(a: Any, shift: Any, axis: Any = None) -> Array:
    if axis is None:
        return roll(ravel(a), shift, 0).reshape(a.shape)
    x = array(a)
    if isinstance(shift, Operand) and not shift.ndim:
        for number in axes_of(axis, x.ndim):
            x = x.take(positions(x.shape[number]) - shift, number, mode="wrap")
        return x
    for steps, number in np.broadcast(integers(shift), integers(axis)):
        number = axis_of(number, x.ndim)
        length = x.shape[number]
        cut = length - int(steps) if 0 < steps < length else -int(steps) % max(length, 1)
        x = concatenate([x[along(number, slice(cut, None))], x[along(number, slice(cut))]], number)
    return x


@implements(np.tile)
def tile(A: Any, reps: Any) -> Array:
    counts = integers(reps)
    x = array(A, ndmin=len(counts))
    pairs = list(zip((1,) * (x.ndim - len(counts)) + counts, x.shape))
    apart = broadcast_to(x.reshape([n for length in x.shape for n in (1, length)]), [n for pair in pairs for n in pair])
    return array(apart.reshape([count * length for count, length in pairs]))


@implements(np.repeat)
def repeat(a: Any, repeats: Any, axis: int | None = None) -> Array:
    x, counts = ravel(a) if axis is None else as_array(a), known(repeats, "repeat")
    axis = axis_of(axis or 0, x.ndim)
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if counts.shape not in ((), (1,), (length,)) or min(integers(counts), default=0) < 0:
        raise error(ValueError, f"cannot repeat an axis of length {length} {counts} times")
    if counts.size != 1:
        return x.take(np.repeat(np.arange(length), integers(counts)), axis)
    apart = broadcast_to(x.reshape(*before, length, 1, *after), (*before, length, counts.item(), *after))
    return array(apart.reshape(*before, length * counts.item(), *after))


@implements(np.delete)
def delete(arr: Any, obj: Any, axis: int | None = None) -> Array:
    x = ravel(arr) if axis is None else as_array(arr)
    axis, dropped = axis_of(axis or 0, x.ndim), known(obj, "delete") if isinstance(obj, Operand) else obj
    return x.take(np.delete(np.arange(x.shape[axis]), dropped), axis)


@implements(np.insert)
def insert(arr: Any, obj: Any, values: Any, axis: int | None = None) -> Array:
    x = ravel(arr) if axis is None else as_array(arr)
    axis, new = axis_of(axis or 0, x.ndim), array(values, x.dtype, ndmin=x.ndim)
    places = known(obj, "insert") if isinstance(obj, Operand) else obj
    chosen = np.arange(x.shape[axis])[places] if isinstance(places, slice) else np.asarray(places)
    new = new if chosen.ndim else moveaxis(new, 0, axis)
    count = new.shape[axis] if chosen.size == 1 else chosen.size
    new = broadcast_to(new, (*x.shape[:axis], count, *x.shape[axis + 1 :]))
    order = np.insert(np.arange(x.shape[axis]), places, x.shape[axis] + np.arange(count))
    return concatenate([x, new], axis).take(order, axis)


def _runs(places: np.ndarray) -> list[tuple[int, int, int]]:
    """The numbers as few runs of first, step and count, with steps of -1, 0 or 1."""
    runs: list[tuple[int, int, int]] = []
    for place in places.tolist():
        first, step, count = runs[-1] if runs else (0, 0, 0)
        if (count == 1 and abs(place - first) <= 1) or (count > 1 and place == first + step * count):
            runs[-1] = first, (place - first) // count, count + 1
        else:
            runs.append((place, 0, 1))
    return runs


def _stretched(run: tuple[int, int, int], short: int, length: int) -> tuple[int, int, int]:
    """A run on a short axis, as it is on a longer one. Only the middle grows, and no border reaches that."""
    first, step, count = run
    ends = [x if x < short // 2 else x + length - short for x in (first, first + step * (count - 1))]
    return ends[0], step, (ends[1] - ends[0]) * step + 1 if step else count


def _copied_border(x: Array, axis: int, widths: Any, mode: Any) -> list[Array]:
    """The pieces of one padded axis. NumPy pads the positions; slices of those need no index array or check."""
    if not x.shape[axis]:
        raise error(ValueError, f"cannot pad empty axis {axis} with mode {mode!r}")
    pieces = []
    length, short = x.shape[axis], 2 * int(sum(widths)) + 4
    places = np.pad(np.arange(pin(min(length, short))), widths, mode)
    runs = [run for part in np.split(places, [widths[0], len(places) - widths[1]]) for run in _runs(part)]
    for first, step, count in runs if length <= short else (_stretched(run, short, length) for run in runs):
        piece = x[along(axis, slice(first, None, step or 1))][along(axis, slice(count if step else 1))]
        pieces.append(broadcast_to(piece, (*x.shape[:axis], count, *x.shape[axis + 1 :])))
    return pieces


@implements(np.pad)
def pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0, end_values: Any = 0) -> Array:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap", "linear_ramp", *_STATISTICS):
        raise error(TraceError, f"pad with mode={mode!r} is not supported: make the border and use np.concatenate")
    x = as_array(array).copy()
    if isinstance(pad_width, dict):
        by_axis = {axis_of(axis, x.ndim): np.broadcast_to(width, 2) for axis, width in pad_width.items()}
        pad_width = [by_axis.get(axis, (0, 0)) for axis in range(x.ndim)]
    widths = known(pad_width, "pad")
    if broadcast_shape("pad", widths.shape, (x.ndim, 2)) != (x.ndim, 2) or min(integers(widths.ravel()), default=0) < 0:
        raise error(ValueError, f"cannot pad shape {x.shape} by {pad_width}")
    values = broadcast_to(Array(lift(end_values if mode == "linear_ramp" else constant_values, x.dtype)), (x.ndim, 2))
    for axis, pair in enumerate(np.broadcast_to(widths, (x.ndim, 2)).tolist()):
        if any(pair) and mode == "constant":
            shapes = [(*x.shape[:axis], width, *x.shape[axis + 1 :]) for width in pair]
            before, after = (full(shape, value) for shape, value in zip(shapes, values[axis]))
            x = concatenate([before, x, after], axis)
        elif any(pair) and mode == "linear_ramp":
            before, after = (
                as_array(np.linspace(end, x.take(edge, axis), width, endpoint=False, dtype=x.dtype, axis=axis))
                for end, edge, width in zip(values[axis], (0, -1), pair)
            )
            x = concatenate([before, x, flip(after, axis)], axis)
        elif any(pair) and mode in _STATISTICS:
            level = _STATISTICS[mode](x, axis, keepdims=True)
            level = (np.rint(level) if level.dtype != x.dtype else level).astype(x.dtype)
            x = concatenate([repeat(level, pair[0], axis), x, repeat(level, pair[1], axis)], axis)
        elif any(pair):
            x = concatenate(_copied_border(x, axis, pair, mode), axis)
    return x


@implements(np.lib.stride_tricks.sliding_window_view)
def sliding_window_view(x: Any, window_shape: Any, axis: Any = None, *, writeable: bool = False) -> Array:
    x, sizes = viewable(x), integers(window_shape)
    axes = range(x.ndim) if axis is None else [axis_of(each, x.ndim) for each in integers(axis)]
    if len(sizes) != len(axes):
        raise error(ValueError, f"a window of shape {sizes} does not go with {len(axes)} axes")
    node = x.node
    for each, size in zip(axes, sizes):
        if not 0 <= size <= node.shape[each]:
            raise error(ValueError, f"a window of shape {sizes} does not fit an array of shape {x.shape}")
        node = build.slide(node, each, node.shape[each] - size + 1, size)
        node = build.transpose(node, (*(i for i in range(len(node.shape)) if i != each + 1), each + 1))
    return view(x, node)


def _diagonal_of_flat(rows: int, columns: int, offset: int) -> Span:
    row, column = max(-offset, 0), max(offset, 0)
    return Span(row * columns + column, max(min(rows - row, columns - column), 0), columns + 1)


@implements(np.diagonal)
def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    x = moveaxis(a, (axis1, axis2), (-2, -1))
    *batch, rows, columns = x.shape
    places = _diagonal_of_flat(rows, columns, operator.index(offset))
    flat = x.reshape(*batch, rows * columns)
    return view(flat, build.slice_of(flat.node, build.along(flat.shape, len(batch), places)))


@implements(np.trace)
def trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Array:
    return diagonal(a, offset, axis1, axis2).sum(-1, dtype)


FUNCTIONS[np.linalg.diagonal] = lambda x, *, offset=0: diagonal(x, offset, -2, -1)
FUNCTIONS[np.linalg.trace] = lambda x, *, offset=0, dtype=None: trace(x, offset, -2, -1, dtype)


@implements(np.diagflat)
def diagflat(v: Any, k: int = 0) -> Array:
    side = v.size + abs(k)
    zeros = build.constant(0, v.dtype, (side * side,))
    return Array(build.reshape(build.place(zeros, ravel(v).node, (_diagonal_of_flat(side, side, k),)), (side, side)))


@implements(np.diag)
def diag(v: Any, k: int = 0) -> Array:
    if v.ndim not in (1, 2):
        raise error(ValueError, f"diag takes a vector or a matrix, not shape {v.shape}")
    return diagflat(v, k) if v.ndim == 1 else diagonal(v, k)


def _triangle(keeps: Any, m: Any, k: int = 0) -> Array:
    if not m.ndim:
        raise error(ValueError, "a 0-d array has no triangle")
    return where(keeps(offsets(m.shape[max(-2, -m.ndim)], m.shape[-1]), k), m, m.dtype.type(0))


FUNCTIONS[np.diag_indices_from] = lambda arr: np.diag_indices_from(np.broadcast_to(0, arr.shape))
FUNCTIONS[np.tril_indices_from] = lambda arr, k=0: np.tril_indices_from(np.broadcast_to(0, arr.shape), k)
FUNCTIONS[np.triu_indices_from] = lambda arr, k=0: np.triu_indices_from(np.broadcast_to(0, arr.shape), k)
FUNCTIONS[np.tril], FUNCTIONS[np.triu] = partial(_triangle, operator.le), partial(_triangle, operator.ge)
