"""pandas' reductions, on arrays: they skip NaN, and give NaN where too few values are left."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.trace.functions.reductions import squared_size


def _skipping(x: Any, skipna: bool, fill: Any) -> Any:
    return np.where(np.isnan(x), fill, x) if skipna and x.dtype.kind in "fc" else x


def _count(x: Any, axis: int | None, skipna: bool = True) -> Any:
    return (~np.isnan(x) if skipna else np.ones_like(x, bool)).sum(axis)


def _with_identity(name: str, identity: int, x: Any, axis: int | None, skipna: bool) -> Any:
    return getattr(_skipping(x, skipna, identity), name)(axis)


def _mean(x: Any, axis: int | None, skipna: bool) -> Any:
    if not (skipna and x.dtype.kind in "fc"):
        return x.mean(axis)
    return _skipping(x, skipna, 0).sum(axis) / (~np.isnan(x)).astype(np.float64).sum(axis).astype(x.dtype)


def _var(x: Any, axis: int | None, skipna: bool, ddof: int = 1) -> Any:
    mean = _mean(x, axis, skipna)
    squares = squared_size(x - (mean if axis is None else np.expand_dims(mean, axis)))
    total = (np.where(np.isnan(x), 0, squares) if skipna else squares).sum(axis)
    freedom = (_count(x, axis, skipna) - ddof).astype(total.dtype)
    return np.where(freedom > 0, total / freedom, np.nan)


def _extreme(name: str, worst: float, x: Any, axis: int | None, skipna: bool) -> Any:
    found = getattr(_skipping(x, skipna, worst), name)(axis)
    return np.where(np.isnan(x).all(axis), np.nan, found) if x.dtype.kind in "fc" else found


REDUCTIONS: dict[str, Callable[..., Any]] = {
    "sum": functools.partial(_with_identity, "sum", 0),
    "prod": functools.partial(_with_identity, "prod", 1),
    "any": functools.partial(_with_identity, "any", 0),
    "all": functools.partial(_with_identity, "all", 1),
    "max": functools.partial(_extreme, "max", -np.inf),
    "min": functools.partial(_extreme, "min", np.inf),
    "count": _count,
    "mean": _mean,
    "var": _var,
    "std": lambda *args, **options: np.sqrt(_var(*args, **options)),
}
