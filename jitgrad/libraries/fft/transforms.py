"""Fourier transforms along any axes."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jitgrad.errors import error
from jitgrad.graph import build
from jitgrad.graph.primitives.complex import complex_of
from jitgrad.graph.primitives.signals import fourier
from jitgrad.trace.array import Array, as_array
from jitgrad.trace.functions.indexing import along
from jitgrad.trace.functions.reductions import floating
from jitgrad.trace.functions.shapes import axis_of
from jitgrad.trace.scope import current


class Kind(NamedTuple):
    inverse: bool
    from_real: bool = False  # it gives half of the spectrum
    to_real: bool = False  # it takes half of the spectrum


KINDS = {
    "fft": Kind(inverse=False),
    "ifft": Kind(inverse=True),
    "rfft": Kind(inverse=False, from_real=True),
    "irfft": Kind(inverse=True, to_real=True),
    "hfft": Kind(inverse=False, to_real=True),
    "ihfft": Kind(inverse=True, from_real=True),
}


def _listed(x: Any) -> list[Any]:
    return list(x) if isinstance(x, Sequence) or np.ndim(x) else [x]


def extents(shape: Sequence[int], sizes: Any, axes: Any, is_half: bool = False) -> list[tuple[int, int]]:
    """Each axis and its length, from the arguments `s` and `axes`. The last may hold half of a spectrum."""
    if axes is None:
        axes = range(-len(shape if sizes is None else _listed(sizes)), 0)
    axes = [axis_of(axis, len(shape)) for axis in _listed(axes)]
    sizes = [None] * len(axes) if sizes is None else _listed(sizes)
    if len(sizes) != len(axes):
        raise error(ValueError, f"a transform has {len(sizes)} lengths for {len(axes)} axes")
    if is_half and sizes and sizes[-1] is None:
        sizes[-1] = 2 * (shape[axes[-1]] - 1)
    lengths = [shape[axis] if n is None or n == -1 else operator.index(n) for axis, n in zip(axes, sizes)]
    if min(lengths, default=1) < 1:
        raise error(ValueError, f"invalid number of data points ({min(lengths)}) for a transform")
    return list(zip(axes, lengths))


def scale(count: int, norm: str | None, inverse: bool) -> float:
    if norm not in (None, "backward", "ortho", "forward"):
        raise error(ValueError, f"norm must be 'backward', 'ortho' or 'forward', not {norm!r}")
    return 1 / math.sqrt(count) if norm == "ortho" else 1 / count if inverse != (norm == "forward") else 1.0


def column(values: np.ndarray, x: Any, axis: int) -> np.ndarray:
    """Real factors for the elements along one axis of `x`."""
    return values.astype(build.real_dtype(x.dtype)).reshape(-1, *[1] * (x.ndim - axis - 1))


def _along(*parts: Array, axis: int, length: int, inverse: bool, kept: int, is_real: bool) -> list[Array]:
    x = parts[0]
    if not x.size:
        return [Array(build.constant(0, x.dtype, (*x.shape[:axis], kept, *x.shape[axis + 1 :])))] * (2 - is_real)
    return list(
        map(Array, fourier([y[along(axis, slice(length))].node for y in parts], axis, length, inverse, kept, is_real))
    )


def unscaled(parts: list[Any], axis: int, length: int, inverse: bool, kept: int, is_real: bool = False) -> list[Any]:
    """The routine, on a real part and perhaps an imaginary one."""
    options = {"axis": axis, "length": length, "inverse": inverse, "kept": kept, "is_real": is_real}
    return list(current().trace.call(_along, parts, options))


def transform(kind: Kind, a: Any, sizes: Any, axes: Any, norm: str | None) -> Any:
    x = floating(a)
    steps = extents(x.shape, sizes, axes, kind.to_real)
    if not steps:
        if kind.from_real or kind.to_real:
            raise error(ValueError, "a real transform needs at least one axis")
        return as_array(a).copy()
    if kind.from_real and x.dtype.kind == "c":
        raise error(TypeError, f"a real transform cannot take {x.dtype}")
    parts = [x.real, x.imag] if x.dtype.kind == "c" else [x]
    (last, length), factor = steps[-1], scale(math.prod(n for _, n in steps), norm, kind.inverse)
    if not kind.to_real:
        parts = unscaled(parts, last, length, kind.inverse, length // 2 + 1 if kind.from_real else length)
    for axis, n in steps[:-1] if kind.to_real else steps[-2::-1]:  # NumPy's order, which matters if an axis repeats
        parts = unscaled(parts, axis, n, kind.inverse, n)
    if not kind.to_real:
        return complex_of(*(parts if factor == 1 else [y * factor for y in parts]))
    # Each frequency but the lowest and the highest stands for its mirror image too.
    count = min(parts[0].shape[last], length // 2 + 1)
    weights = column(np.where(2 * np.arange(count) % length, 2 * factor, factor), x, last)
    parts = [y[along(last, slice(count))] * weights for y in parts]
    return unscaled(parts, last, length, kind.inverse, length, is_real=True)[0]


def one_length(n: Any) -> list[Any]:
    """The argument `s` that stands for `n`, where -1 means nothing special."""
    if n is not None and n < 1:
        raise error(ValueError, f"invalid number of data points ({n}) for a transform")
    return [n]


def shifted(direction: int, x: Any, axes: Any = None) -> Any:
    x = as_array(x)
    axes = _listed(range(x.ndim) if axes is None else axes)
    return np.roll(x, [direction * (x.shape[axis] // 2) for axis in axes], axes)
