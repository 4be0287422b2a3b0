"""Rewrites each Fourier transform into transforms that suit the kernel.

The kernel gives each lane of a vector a sequence of its own. So it needs several sequences, which are short enough to
stay in cache, and whose length has only small prime factors.
"""

import math

import numpy as np

from jitgrad.backends.cpu import target
from jitgrad.graph import build
from jitgrad.graph.node import Node
from jitgrad.graph.primitives.leaves import Table
from jitgrad.graph.primitives.signals import fourier
from jitgrad.graph.sizes import Span

PRIMES = (2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31)
LONGEST = 4096
_LONGEST_ALONE = 128  # a longer sequence with too few others to fill a vector is folded

Parts = list[Node]  # a real part, and perhaps an imaginary one


def small_factors(length: int, primes: tuple[int, ...] = PRIMES) -> list[int]:
    """Those of its prime factors that are among these, in rising order."""
    return [prime for prime in primes for power in range(1, length.bit_length()) if length % prime**power == 0]


def roots_of_unity(steps: np.ndarray, length: int) -> np.ndarray:
    """`exp(-2j * pi * steps / length)`. Whole quarter turns are taken out first, so that they are exact."""
    quarters, rest = np.divmod(8 * steps + length, 2 * length)
    return np.exp(-0.25j * np.pi * (rest - length) / length) * np.array([1, -1j, -1, 1j])[quarters % 4]


def _times(parts: Parts, factors: np.ndarray) -> Parts:
    """The factors run along the axes before the last."""
    tables = [np.ascontiguousarray(x[..., None], parts[0].dtype) for x in (factors.real, factors.imag)]
    columns = [Node("captured", (), x.shape, x.dtype, {"source": Table(x)}) for x in tables]
    first, *second = ([build.elementwise("multiply", x, column) for column in columns] for x in parts)
    if not second:
        return first
    return [build.elementwise("subtract", first[0], second[0][1]), build.elementwise("add", first[1], second[0][0])]


def _folded(parts: Parts, length: int, inverse: bool, kept: int, is_real: bool) -> Parts:
    """The four-step algorithm: a sequence becomes a matrix, which is transformed down and then across."""
    *batch, given, width = parts[0].shape
    down = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)
    across, axis = length // down, len(batch)
    filled, used = -(-given // across), -(-kept // down)
    if spare := filled * across - given:
        parts = [build.concatenate([x, build.constant(0, x.dtype, (*batch, spare, width))], axis) for x in parts]
    parts = fourier([build.reshape(x, (*batch, filled, across, width)) for x in parts], axis, down, inverse)
    twiddles = roots_of_unity(np.outer(np.arange(across), np.arange(down)) * (-1 if inverse else 1), length)
    parts = _times([build.move_axis(x, axis, axis + 1) for x in parts], twiddles)
    parts = [
        build.reshape(y, (*batch, used * down, width)) for y in fourier(parts, axis, across, inverse, used, is_real)
    ]
    return [build.slice_of(y, build.along(y.shape, axis, Span(0, kept))) for y in parts]


def _by_convolution(parts: Parts, length: int, inverse: bool, kept: int, is_real: bool) -> Parts:
    """Bluestein's algorithm: a convolution with a chirp, which may be padded to a better length."""
    given, axis = parts[0].shape[-2], len(parts[0].shape) - 2
    padded = min(odd << ((given + kept - 2) // odd).bit_length() for odd in (1, 3, 5, 9))
    chirp = roots_of_unity(np.arange(length) ** 2 * (-1 if inverse else 1), 2 * length)
    lags, response = np.arange(1 - given, kept), np.zeros(padded, complex)
    response[lags] = chirp[abs(lags)].conj()
    spectrum = _times(fourier(_times(parts, chirp[:given]), axis, padded, False), np.fft.fft(response) / padded)
    return _times(fourier(spectrum, axis, padded, True, kept), chirp[:kept])[: 1 if is_real else 2]


def suited(node: Node) -> Node | None:
    """A rewrite rule for the routine."""
    parts, options = list(node.inputs), {name: x for name, x in node.attributes.items() if name != "outputs"}
    *batch, _, width = parts[0].shape
    length, lanes = options["length"], target.current().lanes(parts[0].dtype.itemsize)
    if math.prod(small_factors(length)) != length:
        return build.bundle(_by_convolution(parts, **options))
    if length > (LONGEST if math.prod(batch) * width >= lanes else _LONGEST_ALONE):
        return build.bundle(_folded(parts, **options))
    if 1 < width < lanes:
        rows = fourier([build.matrix_transpose(x) for x in parts], len(batch) + 1, **options)
        return build.bundle([build.matrix_transpose(y) for y in rows])
    return None
