"""The kernels of the Fourier transform: one for each radix, and those that copy sequences in and out.

In scratch memory an element is a vector of real parts and then a vector of imaginary parts.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from jitgrad.backends.cpu.fourier_blocks import Job, Pass
from jitgrad.backends.cpu.native.intrinsics import indirect_call, staged
from jitgrad.backends.cpu.native.words import least, read_block, word
from jitgrad.backends.cpu.target import Target
from jitgrad.backends.native.vector import (
    INDEX,
    Pointer,
    Value,
    alike,
    builder,
    constant,
    first_lanes,
    fma,
    loop,
    transposed,
    when,
)

Complex = tuple[Value, Value]


def _count(stop: Value, step: int = 1) -> Iterator[Value]:
    return loop(word(0), stop, step)


def _quotient(a: Value, b: Any) -> Value:
    return Value(builder().sdiv(*(x.ir for x in alike(a, b))), INDEX)


def _times(x: Complex, cosine: Any, sine: Any) -> Complex:
    return fma(x[0], cosine, -(x[1] * sine)), fma(x[1], cosine, x[0] * sine)


def _sum_and_difference(a: Complex, b: Complex) -> tuple[Complex, Complex]:
    return (a[0] + b[0], a[1] + b[1]), (a[0] - b[0], a[1] - b[1])


def _odd_butterfly(xs: list[Complex]) -> list[Complex]:
    """Opposite elements share a cosine, and have opposite sines."""
    radix, (first, *_) = len(xs), xs
    pairs = [_sum_and_difference(xs[j], xs[-j]) for j in range(1, radix // 2 + 1)]
    ys = [(sum((x[0] for x, _ in pairs), first[0]), sum((x[1] for x, _ in pairs), first[1]))] * radix
    for k in range(1, radix // 2 + 1):
        even, odd = first, None
        for j, (total, (real, imaginary)) in enumerate(pairs, 1):
            angle = 2 * math.pi * math.remainder(j * k, radix) / radix
            cosine, sine = math.cos(angle), math.sin(angle)
            even = fma(total[0], cosine, even[0]), fma(total[1], cosine, even[1])
            odd = (fma(imaginary, sine, odd[0]), fma(real, -sine, odd[1])) if odd else (imaginary * sine, real * -sine)
        assert odd
        ys[k], ys[-k] = _sum_and_difference(even, odd)
    return ys


def _butterfly(xs: list[Complex]) -> list[Complex]:
    """The transform of a few elements, in registers."""
    if (radix := len(xs)) % 2:
        return _odd_butterfly(xs)
    pairs = []
    for k, (even, odd) in enumerate(zip(_butterfly(xs[::2]), _butterfly(xs[1::2]))):
        if 4 * k == radix:
            odd = odd[1], -odd[0]
        elif k:
            odd = _times(odd, math.cos(2 * math.pi * k / radix), -math.sin(2 * math.pi * k / radix))
        pairs.append(_sum_and_difference(even, odd))
    return [y for half in zip(*pairs) for y in half]


class _Element:
    """One in scratch memory."""

    def __init__(self, work: Value, dtype: np.dtype, lanes: int, position: Value) -> None:
        self._real, self._lanes = Pointer(work, dtype) + position * (2 * lanes), lanes

    def load(self) -> Complex:
        return self._real.load(self._lanes), (self._real + self._lanes).load(self._lanes)

    def store(self, x: Complex) -> None:
        self._real.store(x[0])
        (self._real + self._lanes).store(x[1])


def _pass(dtype: np.dtype, lanes: int, radix: int, has_twiddles: bool, block: Value, work: Value, *_: Value) -> None:
    job = read_block(Pass, block)
    span = job.span if has_twiddles else word(1)
    for start in loop(job.start, job.stop, span * radix):
        for j in _count(span):
            places = [_Element(work, dtype, lanes, start + j + span * k) for k in range(radix)]
            xs = [x.load() for x in places]
            twiddles = Pointer(job.twiddles, dtype) + j * (2 * radix - 2)
            for k in range(1, radix) if has_twiddles else ():
                xs[k] = _times(xs[k], (twiddles + (2 * k - 2)).load(), (twiddles + (2 * k - 1)).load())
            for place, y in zip(places, _butterfly(xs)):
                place.store(y)


def _mixing(dtype: np.dtype, lanes: int, from_real: bool, block: Value, work: Value, *_: Value) -> None:
    """Between half of a real sequence's spectrum, and the spectrum of its even elements plus i times its odd ones."""
    job = read_block(Pass, block)

    def pair(k: Any) -> list[_Element]:
        return [_Element(work, dtype, lanes, (Pointer(job.places, INDEX) + i).load()) for i in (k, job.span - k)]

    lowest, highest = pair(0)
    if from_real:
        (even, odd), zero = lowest.load(), constant(0, dtype).repeated(lanes)
        lowest.store((even + odd, zero))
        highest.store((even - odd, zero))
    else:
        first, last = lowest.load()[0], highest.load()[0]
        lowest.store((first + last, first - last))
    for k in loop(job.start, job.stop):
        (low, high), twiddle = pair(k), Pointer(job.twiddles, dtype) + k * 2
        (a, b), (c, d) = low.load(), high.load()
        (e, f), (g, h) = (a + c, b - d), _times((a - c, b + d), twiddle.load(), (twiddle + 1).load())
        low.store((fma(e, 0.5, g), fma(f, 0.5, h)))
        high.store((fma(e, 0.5, -g), fma(f, -0.5, h)))


def _offset(table: Value, element: Value) -> Value:
    return (Pointer(table, INDEX) + element).load()


class _Columns:
    """Copies a group of sequences that lie side by side. The last vector of a matrix overlaps the one before it."""

    def __init__(self, job: Any, lanes: int, number: Value) -> None:
        self.job, self.lanes = job, lanes
        self._matrix = _quotient(number, job.groups)
        self._first = (number - self._matrix * job.groups) * job.group * lanes
        self.vectors = least(_quotient(job.lines - self._first + (lanes - 1), lanes), job.group)

    def _row(self, array: Pointer, count: Any, element: Value, work: Value) -> Iterator[tuple[Pointer, Pointer]]:
        row = array + (self._matrix * count + element) * self.job.width
        for vector in _count(self.vectors):
            column = least(self._first + vector * self.lanes, self.job.lines - self.lanes)
            yield row + column, Pointer(work + vector * self.job.pitch, array.dtype)

    def load(self, array: Pointer, work: Value) -> None:
        for element in _count(given := self.job.given):
            for source, result in self._row(array, given, element, work + _offset(self.job.entries, element)):
                result.store(source.load(self.lanes))

    def store(self, array: Pointer, work: Value) -> None:
        for element in _count(kept := self.job.kept):
            for result, source in self._row(array, kept, element, work + _offset(self.job.exits, element)):
                result.store(source.load(self.lanes))


class _Rows(_Columns):
    """Copies one vector of rows, a square at a time. The last row stands in for any that are missing."""

    def __init__(self, job: Any, lanes: int, number: Value) -> None:
        self.job, self.lanes, self.vectors = job, lanes, word(1)
        self._rows = [least(number * lanes + i, job.lines - 1) for i in range(lanes)]

    def _squares(self, array: Pointer, count: Any) -> Iterator[tuple[Value, list[Pointer], Value | None]]:
        """The last square overlaps the one before it, since masks are slow on some processors."""
        rows = [array + row * count for row in self._rows]
        with when(count >= self.lanes):
            for position in _count(count, self.lanes):
                start = least(position, count - self.lanes)
                yield start, [row + start for row in rows], None
        with when(count < self.lanes):
            yield word(0), rows, first_lanes(count, self.lanes)

    def load(self, array: Pointer, work: Value) -> None:
        for start, rows, mask in self._squares(array, self.job.given):
            for i, x in enumerate(transposed([row.load(self.lanes, mask) for row in rows])):
                Pointer(work + _offset(self.job.entries, start + i), array.dtype).store(x)

    def store(self, array: Pointer, work: Value) -> None:
        for start, rows, mask in self._squares(array, self.job.kept):
            square = [Pointer(work + _offset(self.job.exits, start + i), array.dtype) for i in range(self.lanes)]
            for row, x in zip(rows, transposed([place.load(self.lanes) for place in square])):
                row.store(x, mask)


def _transform(
    dtype: np.dtype, lanes: int, layout: type[_Columns], block: Value, slots: Value, box: Value, scratch: Value
) -> None:
    job, bounds = read_block(Job, block), Pointer(box, INDEX)

    def operand(number: Value) -> Pointer:
        words = Pointer(block, INDEX) + len(Job._fields) + number * 2
        return Pointer((Pointer(slots, INDEX) + words.load()).load() + (words + 1).load(), dtype)

    def half(part: Value) -> Value:
        return scratch + part * (lanes * dtype.itemsize)

    for number in loop(bounds.load(), (bounds + 1).load()):
        group = layout(job, lanes, number)
        with when(job.clears != 0):
            for offset in _count(group.vectors * job.pitch, lanes * dtype.itemsize):
                Pointer(scratch + offset, dtype).store(constant(0, dtype).repeated(lanes))
        for part in _count(job.inputs):
            group.load(operand(part), half(part))
        for vector in _count(group.vectors):
            for i in _count(job.pass_count):
                each = Pointer(job.passes, INDEX) + i * len(Pass._fields)
                indirect_call(each.load(), each.address, scratch + vector * job.pitch, box, scratch)
        for part in _count(job.outputs):
            group.store(operand(job.inputs + part), half(part))


def fourier_kernel(target: Target, dtype_name: str, kind: str, twiddles: str = "") -> Callable[..., int]:
    """The kind is `rows`, `columns`, `from_real`, `to_real`, or the radix of a pass."""
    sizes = (dtype := np.dtype(dtype_name)), target.lanes(dtype.itemsize)
    if kind.isdigit():
        body = staged(partial(_pass, *sizes, int(kind), twiddles == "1"))
    elif kind.endswith("real"):
        body = staged(partial(_mixing, *sizes, kind == "from_real"))
    else:
        body = staged(partial(_transform, *sizes, _Rows if kind == "rows" else _Columns))

    def fourier(block: int, slots: int, box: int, scratch: int) -> int:
        body(block, slots, box, scratch)
        return 0

    return fourier
