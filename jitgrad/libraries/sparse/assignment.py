"""Assignment to the entries of a sparse matrix, which makes a new pattern and new values."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jitgrad.errors import error
from jitgrad.follow.calls import callee
from jitgrad.graph.sizes import Shape
from jitgrad.libraries.sparse.patterns import Pattern, gathering, laid_out
from jitgrad.libraries.sparse.products import totals
from jitgrad.trace.array import as_array


def single_key(shape: Shape, key: Any) -> int | None:
    """The flat position that an index picks, if it is an integer for each axis."""
    key = key if type(key) is tuple else (key,)
    if len(key) != len(shape) or not all(isinstance(i, int | np.integer) for i in key):
        return None
    if not all(-length <= i < length for i, length in zip(key, shape)):
        raise error(IndexError, f"index {tuple(map(int, key))} is out of range for shape {shape}")
    return int(np.ravel_multi_index(key, shape, mode="wrap"))


def keys_of(shape: Shape, key: Any) -> np.ndarray:
    """The flat positions that any index picks."""
    *rows, columns = (np.broadcast_to(x, shape)[key] for x in np.indices(shape, sparse=True))
    return np.asarray(rows[0] * shape[-1] + columns if rows else columns)


def overwritten(pattern: Pattern, values: Any, keys: np.ndarray, new: Any) -> tuple[Pattern, Any]:
    """The matrix with new values at these flat positions. Where one repeats, the last counts."""
    keys, from_end = np.unique(keys[::-1], return_index=True)
    is_kept = ~np.isin(pattern.keys, keys)
    places = np.concatenate([pattern.terms.places[is_kept], pattern.count + new.size - 1 - from_end])
    result, targets = laid_out(pattern.kind, pattern.shape, np.concatenate([pattern.keys[is_kept], keys]))
    terms = gathering(targets, result.count, places, pattern.count + new.size)
    joined = np.concatenate([values.ravel(), new.ravel().astype(values.dtype)])
    return result, totals(joined, terms).reshape(result.data_shape)


def with_singles(pattern: Pattern, values: Any, singles: Mapping[int, Any]) -> tuple[Pattern, Any]:
    """Entries that were assigned one by one are stored all at once."""
    new = as_array(callee(np.array)(list(singles.values()), values.dtype))
    return overwritten(pattern, values, np.array(list(singles)), new)
