"""NumPy's functions whose results have a length that depends on data."""

from typing import Any

import numpy as np

from jitgrad.errors import TraceError, error
from jitgrad.graph import build
from jitgrad.graph.node import Node
from jitgrad.graph.sizes import Size, Span
from jitgrad.graph.symbolic import is_ragged
from jitgrad.trace import ragged
from jitgrad.trace.array import Array, as_array, lift
from jitgrad.trace.assumptions import is_fixed
from jitgrad.trace.functions.creation import full, positions
from jitgrad.trace.functions.shapes import array, broadcast_to, concatenate, ravel, stack
from jitgrad.trace.integers import Interval
from jitgrad.trace.operand import FUNCTIONS, implements
from jitgrad.trace.scope import current


@implements(np.nonzero)
def nonzero(a: Any) -> tuple[Array, ...]:
    """Each true element writes its position at its rank, and the others write to a spare place at the end."""
    mask = array(a, bool)
    if not mask.ndim:
        raise error(ValueError, "nonzero needs an array with at least one axis: use np.atleast_1d")
    if current().eager or is_fixed(mask.node):
        return tuple(map(array, np.nonzero(mask._concrete("nonzero", "use np.where(mask, x, 0)", exact=False))))
    flat = ravel(mask)
    count, ranks = ragged.length(flat.sum(), flat.size), flat.cumsum() - 1
    targets = lift(np.where(flat, ranks, flat.size))

    def selected(places: Array, length: Size) -> Node:
        node = build.slice_of(build.put(lift(full(flat.size + 1, 0)), targets, places.node, 0), [Span(0, count)])
        if not is_ragged(length):
            node.memo[Interval] = Interval(0, max(length - 1, 0))
        return node

    lines = (positions(n).reshape(n, *[1] * (mask.ndim - axis - 1)) for axis, n in enumerate(mask.shape))
    sources = [ravel(broadcast_to(x, mask.shape)) for x in lines] + [positions(flat.size)] * (mask.ndim > 1)
    found = list(map(selected, sources, [*mask.shape, flat.size]))
    found[0].memo[np.ravel_multi_index] = found[: mask.ndim], mask.shape, found[-1]
    if is_ragged(count) and not is_ragged(flat.size):
        pairs = zip(found, (x.node for x in sources))
        current().trace.ragged.padding.note_mask(flat.node, ranks.node, found[-1], pairs)
    return tuple(map(Array, found[: mask.ndim]))


FUNCTIONS[np.flatnonzero] = lambda a: nonzero(ravel(a))[0]
FUNCTIONS[np.argwhere] = lambda a: stack(nonzero(a), 1)
FUNCTIONS[np.extract] = lambda condition, arr: ravel(arr)[nonzero(ravel(condition))]


@implements(np.compress)
def compress(condition: Any, a: Any, axis: int | None = None) -> Any:
    if as_array(condition).ndim != 1:
        raise error(ValueError, "the condition of compress must be a vector")
    return np.take(as_array(a), nonzero(condition)[0], axis)


@implements(np.unique)
def unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    """The gradient of a repeated value goes to its first place."""
    x = as_array(ar)
    if axis is not None and x.ndim != 1:
        raise error(TraceError, "unique along an axis is not supported on traced arrays: use jg.callback")
    order: Any = np.argsort(flat := ravel(x))
    values = flat[order]
    earlier = np.take(values, positions(flat.size) - 1, mode="clip")
    is_new = (values != earlier) & ((earlier == earlier) | (not equal_nan)) | (positions(flat.size) == 0)
    (starts,) = nonzero(is_new)
    results, ranks = [values[starts], *[order[starts]] * return_index], is_new.cumsum() - 1
    if return_inverse:
        results.append(Array(build.put(lift(full(flat.size, 0)), order.node, ranks.node, 0)).reshape(x.shape))
    if return_counts:
        results.append(Array(build.scatter(lift(full(starts.size, 0)), ranks.node, lift(full(flat.size, 1)), 0)))
    return tuple(results) if len(results) > 1 else results[0]


def _as_named(original: Any, *wanted: bool) -> Any:
    kind = type(original(np.zeros(0)))
    return lambda x: kind(*unique(x, *wanted, equal_nan=False))


FUNCTIONS[np.unique_values] = lambda x: unique(x, equal_nan=False)
FUNCTIONS[np.unique_all] = _as_named(np.unique_all, True, True, True)
FUNCTIONS[np.unique_counts] = _as_named(np.unique_counts, False, False, True)
FUNCTIONS[np.unique_inverse] = _as_named(np.unique_inverse, False, True)
FUNCTIONS[np.union1d] = lambda ar1, ar2: unique(concatenate([ar1, ar2], None))
