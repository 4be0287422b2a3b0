"""The gradient rules of the Fourier transform and of linear recurrences."""

from typing import Any

import numpy as np

from jitgrad.autodiff.rules import gradient_of
from jitgrad.graph import build
from jitgrad.graph.primitives.signals import fourier
from jitgrad.trace.array import Array


@gradient_of("fourier")
def _fourier(dys: Any, ys: Any, *parts: Any, wanted: Any, length: int, inverse: bool, **_: Any) -> list[Array]:
    seeds = [build.zeros(y) if dy is None else dy.node for dy, y in zip(dys, ys)]
    x = parts[0]
    return list(map(Array, fourier(seeds, x.ndim - 2, length, not inverse, x.shape[-2], is_real=len(parts) == 1)))


@gradient_of("recurrence")
def _recurrence(dys: Any, ys: Any, weights: Any, x: Any, wanted: Any) -> tuple[Any, Any]:
    backward = build.routine("recurrence", [weights.node, dys[0][..., ::-1].node], [(x.shape, x.dtype)])
    dx = Array(build.items(backward)[0])[..., ::-1]
    if not wanted[0]:
        return None, dx
    lags = range(1, weights.shape[-1] + 1)
    return -np.stack([(dx[..., lag:] * ys[0][..., :-lag]).sum(-1) for lag in lags], -1), dx
