"""The caller's arrays that a compiled function writes to: its arguments, and arrays from outside.

Its program gives their new values as results, which are copied into them once the call has succeeded. Where only a
small part changes, it may write that in place and give an empty result.
"""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitgrad.errors import TraceError, error
from jitgrad.follow import shadows
from jitgrad.follow.outside import Outside
from jitgrad.graph import build
from jitgrad.lower.in_place import SMALLEST
from jitgrad.trace.array import Array
from jitgrad.trace.mutation import OVERLAP, UNREACHED, memory_of


def _overlap(a: np.ndarray, b: Any) -> bool:
    return isinstance(b, np.ndarray) and np.may_share_memory(a, b) and np.shares_memory(a, b)


def _stored(x: Array, array: np.ndarray | None = None) -> Array:
    """The new value of an argument or of a captured array, marked with where it goes."""
    leaf = memory_of(x).first
    is_clean = array is None or (array.flags.c_contiguous and array.flags.aligned and array.dtype == leaf.dtype)
    if not is_clean or leaf.op not in ("argument", "captured") or leaf.shape != x.shape or x.size < SMALLEST:
        return x
    return Array(build.marker("stored", x._read(), leaf, array=array))


class Writes:
    """Those of a trace that is about to end. `leaves` are what the function was given."""

    def __init__(self, outside: Outside, leaves: Sequence[Any]) -> None:
        changed = [x for x in list(outside.root.trace.shadows.values()) if x.has_changed and outside.has(x.base())]
        given = {i: x for i, x in enumerate(leaves) if type(x) is Array and not x.shared}
        self.bases: list[np.ndarray] = [x.base() for x in changed]
        self.values = [*(_stored(x.whole, x.plain) for x in changed), *map(_stored, given.values())]
        self._call = threading.local()
        self._positions = list(given)
        self._dynamic = [i for i, x in enumerate(leaves) if type(x) is Array]
        self._in_c_order = [i for i, x in given.items() if memory_of(x).in_c_order]  # which a reshape has relied on
        self._used = [x for x in outside.objects.values() if isinstance(x, np.ndarray)] if given else []

    def __bool__(self) -> bool:
        return bool(self.values)

    def verify(self, leaves: Sequence[Any], arguments: Sequence[Any]) -> None:
        """Precedes a run. The program takes each array to have memory of its own."""
        arrays = {id(x): x for x in (*leaves, *arguments) if isinstance(x, np.ndarray)}
        if any(_overlap(base, x) for base in self.bases for x in arrays.values()):
            raise error(TraceError, OVERLAP)
        for i in self._positions:
            if type(x := leaves[i]) is not np.ndarray:
                raise error(TraceError, UNREACHED)
            if i in self._in_c_order and not x.flags.c_contiguous:
                raise error(TraceError, "the function writes to an argument and reshapes it: pass it in C order")
            if any(_overlap(x, other) for other in (*leaves[:i], *leaves[i + 1 :], *self._used)):
                raise error(TraceError, OVERLAP)
        if not all(x.flags.writeable for x in (*self.bases, *(leaves[i] for i in self._positions))):
            raise error(ValueError, "assignment destination is read-only")
        self._call.arguments = dict(zip(self._dynamic, arguments))

    def store(self, leaves: Sequence[Any], values: Sequence[np.ndarray]) -> None:
        given = vars(self._call).pop("arguments")
        for base, value in zip(self.bases, values):
            if value.size:
                shadows.store(base, value)
        for i, value in zip(self._positions, values[len(self.bases) :]):
            if value.size or not np.may_share_memory(leaves[i], given[i]):  # an awkward array went in as a copy
                np.copyto(leaves[i], value if value.size else given[i])
