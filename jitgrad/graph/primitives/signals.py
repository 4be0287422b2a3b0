"""The routines of signal processing. They keep the rules in `routines`."""

import math

import numpy as np

from jitgrad.graph import build
from jitgrad.graph.node import Node
from jitgrad.graph.primitives.routines import Routine
from jitgrad.graph.sizes import Shape, Size


def _fourier(*parts: np.ndarray, length: Size, inverse: bool, kept: Size, is_real: bool) -> list[np.ndarray]:
    """The unscaled Fourier transform down columns, of a real part and perhaps an imaginary one.

    They are padded with zeros to `length`. It returns the first `kept` rows of the real part, and unless `is_real` of
    the imaginary part. So real transforms are cases of it, and so is the transpose of each case.
    """
    x = parts[0].astype(np.result_type(parts[0], np.complex64))
    x.imag = parts[1] if len(parts) > 1 else 0
    y = (np.fft.ifft(x, length, -2, "forward") if inverse else np.fft.fft(x, length, -2))[..., :kept, :]
    return [y.real] if is_real else [y.real, y.imag]


def fourier(
    parts: list[Node], axis: int, length: Size, inverse: bool, kept: Size | None = None, is_real: bool = False
) -> list[Node]:
    """The routine, along any axis."""
    shape, kept = parts[0].shape, length if kept is None else kept
    before, after = shape[:axis], shape[axis + 1 :]
    columns = [build.reshape(x, (*before, shape[axis], math.prod(after))) for x in parts]
    outputs = [((*before, kept, math.prod(after)), parts[0].dtype)] * (1 if is_real else 2)
    node = build.routine("fourier", columns, outputs, length=length, inverse=inverse, kept=kept, is_real=is_real)
    return [build.reshape(y, (*before, kept, *after)) for y in build.items(node)]


def _fourier_flops(x: Shape, *_: Shape, length: Size, **options: object) -> float:
    return 5 * math.prod(x[:-2]) * x[-1] * length * math.log2(length)


def _correlate(x: np.ndarray, weights: np.ndarray, rank: int) -> list[np.ndarray]:
    """The product of the weights with each whole window of `x`, on their last `rank` axes."""
    if x.ndim == 1:
        return [np.correlate(x, weights)]
    first, places, taps = x.ndim - rank, list(range(rank)), list(range(rank, 2 * rank))
    windows = np.lib.stride_tricks.sliding_window_view(x, weights.shape[first:], tuple(range(first, x.ndim)))
    wide = np.float64 if x.dtype.kind == "f" else x.dtype
    return [
        np.einsum(windows, [..., *places, *taps], weights, [..., *taps], [..., *places], dtype=wide).astype(x.dtype)
    ]


def _recurrence(weights: np.ndarray, x: np.ndarray) -> list[np.ndarray]:
    """`y[t] = x[t] - weights[0] * y[t - 1] - weights[1] * y[t - 2] - ...` along rows, from rest."""
    from scipy.signal import lfilter

    a = np.insert(weights, 0, 1, -1).reshape(-1, weights.shape[-1] + 1)
    if (a == a[0]).all():
        return [lfilter(a[0, :1], a[0], x)]
    return [np.reshape([lfilter(each[:1], each, row) for each, row in zip(a, x.reshape(len(a), -1))], x.shape)]


Routine("fourier", function=_fourier, flops=_fourier_flops)
Routine("correlate", function=_correlate, strided=True)
Routine("recurrence", function=_recurrence, flops=lambda weights, x: 2 * math.prod(x) * weights[-1])
