"""Recursive filters. Each is a convolution with its numerator, and then a recurrence in its denominator."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import signal

from jitgrad.libraries.forms import data, expect, form_of, inexact, unsupported_option
from jitgrad.libraries.windows import correlated, on_axis
from jitgrad.trace.array import as_array
from jitgrad.trace.functions.shapes import moveaxis
from jitgrad.trace.functions.signals import recurrence


def _normalised(b: Any, a: Any) -> tuple[Any, Any]:
    b, a = np.atleast_1d(inexact(b)), np.atleast_1d(inexact(a))
    expect(b.ndim == a.ndim == 1 and b.size * a.size > 0, "the coefficients of a filter are two vectors")
    expect(a[0] != 0, "the first coefficient of a filter's denominator cannot be zero")
    return b / a[0], a / a[0]


def _convolved(x: Any, taps: Any, length: int) -> Any:
    """So many of the first elements of the full convolution along rows."""
    widths = [(0, 0)] * (x.ndim - 1) + [(len(taps) - 1, length - x.shape[-1])]
    return correlated(x, on_axis(taps[::-1], x.ndim - 1, x.ndim), widths)


def _lengthened(x: Any, length: int) -> Any:
    return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, length - x.shape[-1])])


@form_of(signal.lfilter)
def lfilter(b: Any, a: Any, x: Any, axis: int = -1, zi: Any = None) -> Any:
    arrays = [data(y) for y in (b, a, x, zi) if y is not None]
    dtype = np.result_type(*arrays) if any(y.dtype.kind in "fc" for y in arrays) else np.float64
    b, a = _normalised(*(y.astype(dtype if y.dtype.kind == "c" else np.finfo(dtype).dtype) for y in arrays[:2]))
    if a.dtype.kind == "c" and len(a) > 1:
        raise unsupported_option("lfilter", a=a.dtype)
    rows, order = np.moveaxis(as_array(x).astype(dtype), axis, -1), max(len(a), len(b)) - 1
    length = rows.shape[-1]
    forcing = _convolved(rows, b, length + (0 if zi is None else order)).astype(dtype)
    if zi is not None:
        state = as_array(zi).astype(dtype)
        expect(state.ndim == rows.ndim and state.shape[axis] == order, f"zi must have length {order} along the axis")
        forcing = forcing + np.broadcast_to(_lengthened(np.moveaxis(state, axis, -1), length + order), forcing.shape)
    y = recurrence(a[1:], forcing[..., :length])
    if zi is None:
        return np.moveaxis(y, -1, axis)
    recent = y[..., max(length - order, 0) :]
    feedback = _convolved(recent, a, recent.shape[-1] + order)[..., recent.shape[-1] :]
    return np.moveaxis(y, -1, axis), np.moveaxis(forcing[..., length:] - feedback.astype(dtype), -1, axis)


@form_of(signal.lfilter_zi)
def lfilter_zi(b: Any, a: Any) -> Any:
    b, a = _normalised(b, a)
    b, a = (_lengthened(x, max(len(a), len(b))) for x in (b, a))
    return np.cumsum((b - a * (b.sum() / a.sum()))[:0:-1])[::-1]


def _sections(sos: Any) -> Any:
    sos = np.atleast_2d(data(sos))
    expect(sos.ndim == 2 and sos.shape[1] == 6, f"second-order sections are rows of six, not shape {sos.shape}")
    expect(sos[:, 3] == 1, "sos[:, 3] should be all ones")
    return sos


@form_of(signal.sosfilt)
def sosfilt(sos: Any, x: Any, axis: int = -1, zi: Any = None) -> Any:
    sos, states = _sections(sos), []
    expect(zi is None or len(zi) == len(sos), f"zi must have a state for each of {len(sos)} sections")
    for i, section in enumerate(sos):
        x = lfilter(section[:3], section[3:], x, axis, None if zi is None else zi[i])
        if zi is not None:
            x, state = x
            states.append(state)
    return x if zi is None else (x, np.stack(states))


@form_of(signal.sosfilt_zi)
def sosfilt_zi(sos: Any) -> Any:
    states, gain = [], 1.0
    for section in _sections(sos):
        states.append(gain * lfilter_zi(section[:3], section[3:]))
        gain = gain * section[:3].sum() / section[3:].sum()
    return np.stack(states)


def _both_ways(run: Callable[..., Any], steady: Any, x: Any, axis: int, padtype: str | None, padlen: int) -> Any:
    """`steady` is the state of the filter after a long input of ones."""
    expect(padtype in ("odd", "even", "constant", None), f"{padtype!r} is not a kind of padding")
    y: Any = moveaxis(as_array(x), axis, -1)
    edge = padlen if padtype else 0
    expect(y.shape[-1] > edge, f"the length of the signal must be greater than padlen, which is {edge}")
    widths = [(0, 0)] * (y.ndim - 1) + [(edge, edge)]
    held, mirrored = np.pad(y, widths, "edge"), np.pad(y, widths, "reflect")
    y = held + (held - mirrored) if padtype == "odd" else mirrored if padtype == "even" else held
    steady = steady.reshape(*steady.shape[:-1], *[1] * (y.ndim - 1), steady.shape[-1])
    for _ in range(2):
        y = run(y, zi=steady * y[..., :1])[0][..., ::-1]
    return np.moveaxis(y[..., edge : y.shape[-1] - edge], -1, axis)


@form_of(signal.filtfilt)
def filtfilt(
    b: Any,
    a: Any,
    x: Any,
    axis: int = -1,
    padtype: str | None = "odd",
    padlen: int | None = None,
    method: str = "pad",
    irlen: int | None = None,
) -> Any:
    if method != "pad":
        raise unsupported_option("filtfilt", method=method)
    padlen = 3 * max(data(a).size, data(b).size) if padlen is None else padlen
    return _both_ways(functools.partial(lfilter, b, a), lfilter_zi(b, a), x, axis, padtype, padlen)


@form_of(signal.sosfiltfilt)
def sosfiltfilt(sos: Any, x: Any, axis: int = -1, padtype: str | None = "odd", padlen: int | None = None) -> Any:
    sos = _sections(sos)
    if padlen is None:
        padlen = 3 * (2 * len(sos) + 1 - int(np.minimum((sos[:, 2] == 0).sum(), (sos[:, 5] == 0).sum())))
    return _both_ways(functools.partial(sosfilt, sos), sosfilt_zi(sos), x, axis, padtype, padlen)


@form_of(signal.detrend)
def detrend(data: Any, axis: int = -1, type: str = "linear") -> Any:
    expect(type in ("linear", "l", "constant", "c"), f"a trend is 'linear' or 'constant', not {type!r}")
    x = np.moveaxis(inexact(data), axis, -1)
    x, times = x - x.mean(-1, keepdims=True), np.arange(x.shape[-1]) - (x.shape[-1] - 1) / 2
    if type.startswith("l") and times.any():
        line = (times / np.linalg.norm(times)).astype(x.real.dtype)
        x = x - (x @ line)[..., None] * line
    return np.moveaxis(x, -1, axis)
