"""The gradient rules of the routines of signal processing."""

from typing import Any

import numpy as np

from jitgrad.autodiff.rules import gradient_of
from jitgrad.graph import build
from jitgrad.graph.primitives.signals import fourier
from jitgrad.trace.array import Array
from jitgrad.trace.functions.signals import correlation, recurrence


@gradient_of("fourier")
def _fourier(dys: Any, ys: Any, *parts: Any, wanted: Any, length: int, inverse: bool, **_: Any) -> list[Array]:
    seeds = [build.zeros(y) if dy is None else dy.node for dy, y in zip(dys, ys)]
    x = parts[0]
    return list(map(Array, fourier(seeds, x.ndim - 2, length, not inverse, x.shape[-2], is_real=len(parts) == 1)))


@gradient_of("correlate")
def _correlate(dys: Any, ys: Any, x: Any, weights: Any, wanted: Any, rank: int) -> tuple[Any, Any]:
    """Toward `x` it is a full convolution, in which the smaller of the two slides over the other."""
    first = x.ndim - rank
    shorter, longer = sorted([weights, dys[0]], key=lambda y: y.size)
    widths = [(0, 0)] * first + [(taps - 1, taps - 1) for taps in shorter.shape[first:]]
    dx = correlation(np.pad(longer, widths), np.flip(shorter, tuple(range(first, x.ndim))), rank) if wanted[0] else None
    return dx, correlation(x, dys[0], rank) if wanted[1] else None


@gradient_of("recurrence")
def _recurrence(dys: Any, ys: Any, weights: Any, x: Any, wanted: Any) -> tuple[Any, Any]:
    dx = recurrence(weights, dys[0][..., ::-1])[..., ::-1]
    if not wanted[0]:
        return None, dx
    lags = range(1, weights.shape[-1] + 1)
    return -np.stack([(dx[..., lag:] * ys[0][..., :-lag]).sum(-1) for lag in lags], -1), dx
