"""Convolutions, by direct sums or by the Fourier transform."""

from typing import Any

import numpy as np
from scipy import fft, signal

from jitgrad.libraries.forms import expect, form_of, inexact, unsupported_option
from jitgrad.libraries.ndimage.filters import convolve1d
from jitgrad.libraries.windows import correlated, on_axis, padded
from jitgrad.trace.array import as_array
from jitgrad.trace.functions.shapes import axes_of, axis_of

_MOST_DIRECT_TAPS = 256  # past these, a transform is quicker
_BOUNDARIES = {"fill": "constant", "pad": "constant", "wrap": "wrap", "circular": "wrap"}
_BOUNDARIES |= {"symm": "symmetric", "symmetric": "symmetric"}


def _operands(in1: Any, in2: Any, mode: str, axes: Any = None) -> tuple[Any, Any]:
    """For the valid part, the larger comes first."""
    x, w = as_array(in1), as_array(in2)
    expect(mode in ("full", "same", "valid"), f"mode must be 'valid', 'same' or 'full', not {mode!r}")
    expect(x.ndim == w.ndim and x.size * w.size > 0, f"cannot convolve shapes {x.shape} and {w.shape}")
    excess = [x.shape[i] - w.shape[i] for i in axes_of(axes, x.ndim)]
    if mode != "valid" or min(excess, default=0) >= 0:
        return x, w
    expect(max(excess) <= 0, f"in 'valid' mode one of shapes {x.shape} and {w.shape} must contain the other")
    return w, x


def _widths(taps: int, mode: str) -> tuple[int, int]:
    return {"full": (taps - 1, taps - 1), "same": (taps // 2, (taps - 1) // 2), "valid": (0, 0)}[mode]


def _direct(x: Any, w: Any, mode: str, boundary: str = "constant", fill: Any = 0) -> Any:
    if mode == "full" and boundary == "constant" and np.isscalar(fill) and fill == 0 and w.size > x.size:
        x, w = w, x
    return correlated(x, np.flip(w), [_widths(taps, mode) for taps in w.shape], boundary, fill) if x.ndim else x * w


@form_of(signal.fftconvolve, signal.oaconvolve)
def fftconvolve(in1: Any, in2: Any, mode: str = "full", axes: Any = None) -> Any:
    x, w = as_array(inexact(in1)), as_array(inexact(in2))
    expect(x.ndim == w.ndim, f"cannot convolve shapes {x.shape} and {w.shape}")
    axes = [i for i in axes_of(axes, x.ndim) if x.shape[i] > 1 and w.shape[i] > 1]  # the others broadcast
    x, w = _operands(x, w, mode, axes)
    sizes = [fft.next_fast_len(x.shape[i] + w.shape[i] - 1, real=True) for i in axes]
    is_real = "c" not in (x.dtype.kind, w.dtype.kind)
    forward, backward = (np.fft.rfftn, np.fft.irfftn) if is_real else (np.fft.fftn, np.fft.ifftn)
    full = backward(forward(x, sizes, axes) * forward(w, sizes, axes), sizes, axes) if axes else x * w
    window = []
    for i, (length, taps) in enumerate(zip(x.shape, w.shape)):
        whole = length + taps - 1 if i in axes else full.shape[i]
        kept = length if mode == "same" else length - taps + 1 if mode == "valid" and i in axes else whole
        window.append(slice((whole - kept) // 2, (whole - kept) // 2 + kept))
    return full[tuple(window)]


@form_of(signal.convolve)
def convolve(in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Any:
    expect(method in ("auto", "direct", "fft"), f"method must be 'auto', 'direct' or 'fft', not {method!r}")
    x, w = _operands(in1, in2, mode)
    dtype = np.result_type(x, w)
    is_long = min(x.size, w.size) > _MOST_DIRECT_TAPS
    # A transform spreads NaN and rounding over the whole result, so it is taken only where SciPy takes it too.
    if dtype.kind in "fc" and (method == "fft" or (method == "auto" and is_long and _is_transformed(x, w, mode))):
        return fftconvolve(x, w, mode).astype(dtype)
    return _direct(x, w, mode)


def _is_transformed(x: Any, w: Any, mode: str) -> bool:
    return bool(signal.choose_conv_method(*(np.broadcast_to(0.0, y.shape) for y in (x, w)), mode) == "fft")


@form_of(signal.correlate)
def correlate(in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Any:
    return convolve(in1, np.flip(as_array(in2)).conj(), mode, method)


@form_of(signal.convolve2d)
def convolve2d(in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0) -> Any:
    x, w = _operands(in1, in2, mode)
    expect(x.ndim == 2, f"convolve2d and correlate2d take matrices, not shape {x.shape}")
    expect(boundary in _BOUNDARIES, f"boundary must be 'fill', 'wrap' or 'symm', not {boundary!r}")
    return _direct(x, w, mode, _BOUNDARIES[boundary], fillvalue)


@form_of(signal.correlate2d)
def correlate2d(in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0) -> Any:
    """Unlike `correlate`, it centres a window of even length on the earlier element."""
    return np.flip(convolve2d(np.flip(as_array(in1)), as_array(in2).conj(), mode, boundary, fillvalue))


@form_of(signal.savgol_filter)
def savgol_filter(
    x: Any,
    window_length: int,
    polyorder: int,
    deriv: int = 0,
    delta: Any = 1.0,
    axis: int = -1,
    mode: str = "interp",
    cval: Any = 0.0,
) -> Any:
    x, half = as_array(inexact(x)), window_length // 2
    axis = axis_of(axis, x.ndim)
    weights = signal.savgol_coeffs(window_length, polyorder, deriv)
    y = convolve1d(x, weights, axis, mode="constant" if mode == "interp" else mode, cval=cval)
    if mode == "interp" and half:
        expect(window_length <= x.shape[axis], "in 'interp' mode the window cannot be longer than the signal")
        fits = signal.savgol_filter(np.eye(window_length), window_length, polyorder, deriv)
        rows, inside = np.moveaxis(x, axis, -1), np.moveaxis(y, axis, -1)[..., half:-half]
        ends = rows[..., :window_length] @ fits[:, :half], rows[..., -window_length:] @ fits[:, -half:]
        y = np.moveaxis(np.concatenate([ends[0], inside, ends[1]], -1), -1, axis)
    return (y / delta**deriv).astype(x.dtype)


@form_of(signal.hilbert)
def hilbert(x: Any, N: int | None = None, axis: int = -1) -> Any:
    x = as_array(x)
    expect(x.dtype.kind != "c", "hilbert takes a real signal")
    length, axis = x.shape[axis] if N is None else N, axis_of(axis, x.ndim)
    spectrum = np.fft.rfft(x, length, axis)
    gains = np.where(2 * np.arange(length // 2 + 1) % length, 2, 1).astype(spectrum.real.dtype)
    return np.fft.ifft(spectrum * on_axis(gains, axis, x.ndim), length, axis)


@form_of(signal.upfirdn)
def upfirdn(h: Any, x: Any, up: int = 1, down: int = 1, axis: int = -1, mode: str = "constant", cval: Any = 0) -> Any:
    if mode != "constant":
        raise unsupported_option("upfirdn", mode=mode)
    taps, rows = inexact(h), np.moveaxis(inexact(x), axis, -1)
    expect(taps.ndim == 1 and taps.size and min(up, down) >= 1, "upfirdn takes a vector of taps, and factors from 1 on")
    length, margin, others = (rows.shape[-1] - 1) * up + taps.size, -(-taps.size // up), [(0, 0)] * (rows.ndim - 1)
    rows = padded(as_array(rows), [*others, (margin, margin)], "constant", cval)
    spread = np.pad(rows[..., None], [*others, (0, 0), (0, up - 1)]).reshape(*rows.shape[:-1], -1)
    whole = convolve(spread, on_axis(taps, rows.ndim - 1, rows.ndim))
    return np.moveaxis(whole[..., margin * up : margin * up + length : down], -1, axis)
