"""Least squares, for matrices of full rank."""

from typing import Any

import numpy as np

from jitgrad.errors import TraceError, error, user_line
from jitgrad.graph import build
from jitgrad.graph.node import Failure
from jitgrad.trace.array import Array, as_array, lift, require
from jitgrad.trace.functions.creation import vander
from jitgrad.trace.functions.reductions import floating
from jitgrad.trace.operand import implements

_SMALLEST_RATIO = 1e-6  # of singular values. The normal equations square it, and two refinements make up for that
_DEFICIENT = "a traced matrix that is near to losing rank has no pseudo-inverse here: add a ridge, and use solve"


def _inverse_and_spectrum(a: Any, cutoff: Any) -> tuple[Any, Any]:
    x = floating(a)
    is_wide = x.shape[-2] < x.shape[-1]
    tall = (x.mT if is_wide else x).astype(np.float64)
    gram = tall.mT @ tall
    singular = np.sqrt(np.maximum(np.linalg.eigvalsh(gram)[..., ::-1], 0))
    failed = (singular[..., -1] <= singular[..., 0] * max(cutoff or 0, _SMALLEST_RATIO)).any()
    require(build.check(lift(failed), build.constant(0, build.INDEX), Failure(TraceError, _DEFICIENT, user_line())))
    inverse = np.linalg.solve(gram, tall.mT)
    for _ in range(2):
        inverse = 2 * inverse - (inverse @ tall) @ inverse
    return (inverse.mT if is_wide else inverse).astype(x.dtype), singular.astype(x.dtype)


@implements(np.linalg.pinv)
def pinv(a: Any, rcond: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Array:
    return _inverse_and_spectrum(a, rcond or rtol)[0]


@implements(np.linalg.lstsq)
def lstsq(a: Any, b: Any, rcond: Any = None) -> tuple[Any, ...]:
    x, y = as_array(a), floating(b)
    if x.ndim != 2 or y.ndim not in (1, 2) or len(x) != len(y):
        raise error(np.linalg.LinAlgError, f"lstsq cannot fit shape {y.shape} with a matrix of shape {x.shape}")
    inverse, singular = _inverse_and_spectrum(x, rcond)
    solution = inverse @ y
    residuals = np.atleast_1d(((x @ solution - y) ** 2).sum(0))
    return solution, residuals[: None if x.shape[0] > x.shape[1] else 0], min(x.shape), singular


@implements(np.polyfit)
def polyfit(x: Any, y: Any, deg: int, rcond: Any = None, *, w: Any = None) -> Array:
    powers, values = vander(floating(x), int(deg) + 1), floating(y)
    if w is not None:
        powers, values = (powers.T * as_array(w)).T, (values.T * as_array(w)).T
    scale = np.sqrt((powers * powers).sum(0))
    return (lstsq(powers / scale, values, rcond)[0].T / scale).T
