"""Correlation in any number of dimensions, which the filters of `scipy.signal` and `scipy.ndimage` stand on."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jitgrad.trace.array import as_array
from jitgrad.trace.functions.signals import correlation


def padded(x: Any, widths: Any, mode: Any, fill: Any) -> Any:
    return np.pad(x, widths, constant_values=fill) if mode == "constant" else np.pad(x, widths, mode)


def correlated(x: Any, weights: Any, widths: Sequence[Sequence[int]], mode: Any = "constant", fill: Any = 0) -> Any:
    """The product of the weights with each whole window of `x`, once `np.pad` has added these widths."""
    return correlation(padded(as_array(x).astype(np.result_type(x, weights)), widths, mode, fill), weights)


def on_axis(weights: Any, axis: int, rank: int) -> Any:
    """A vector, with axes of length one around it."""
    return weights.reshape([len(weights) if i == axis else 1 for i in range(rank)])
