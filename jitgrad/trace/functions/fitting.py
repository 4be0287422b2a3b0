"""Polynomials: their fits and their roots."""

from typing import Any

import numpy as np

from jitgrad.errors import error
from jitgrad.trace.array import as_array, check
from jitgrad.trace.functions.creation import vander
from jitgrad.trace.functions.reductions import floating
from jitgrad.trace.operand import implements


@implements(np.polyfit)
def polyfit(x: Any, y: Any, deg: int, rcond: Any = None, full: bool = False, w: Any = None, cov: Any = False) -> Any:
    x, values = floating(x), floating(y)
    if deg < 0 or x.ndim != 1 or values.ndim not in (1, 2) or len(x) != len(values):
        raise error(ValueError, f"polyfit cannot fit degree {deg} to shapes {x.shape} and {values.shape}")
    powers, rcond = vander(x, int(deg) + 1), len(x) * np.finfo(x.dtype).eps if rcond is None else rcond
    powers = powers.astype(np.result_type(x.dtype, np.float64))
    if w is not None:
        powers, values = (powers.T * as_array(w)).T, (values.T * as_array(w)).T
    scale = np.linalg.norm(powers, axis=0)
    scaled = powers / scale
    solution, residuals, rank, singular = np.linalg.lstsq(scaled, values, rcond)
    coefficients = (solution.T / scale).T
    if full or not cov:
        return (coefficients, residuals, rank, singular, rcond) if full else coefficients
    if cov != "unscaled" and len(x) <= deg + 1:
        raise error(ValueError, "polyfit needs more points than coefficients to scale the covariance")
    factor = 1 if cov == "unscaled" else residuals / (len(x) - deg - 1)
    covariance = np.linalg.inv(scaled.T @ scaled) / np.outer(scale, scale)
    return coefficients, (covariance if values.ndim == 1 else covariance[..., None]) * factor


@implements(np.roots)
def roots(p: Any) -> Any:
    """NumPy drops leading zeros, which would change the shape."""
    p = floating(np.atleast_1d(p))
    if p.ndim != 1:
        raise error(ValueError, f"roots takes a vector of coefficients, not shape {p.shape}")
    if len(p) < 2:
        return p[:0]
    check(p[0] == 0, p[0] == 0, ValueError, "roots needs a first coefficient that is not zero: leave it out")
    return np.linalg.eigvals(np.vstack([-p[1:] / p[0], np.eye(len(p) - 2, len(p) - 1, dtype=p.dtype)]))
