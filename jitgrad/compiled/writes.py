"""The caller's arrays that a compiled function writes to: its arguments, and arrays from outside.

Its program gives their new values as results, which are copied into them once the call has succeeded. Where only a
small part changes, it may write that in place and give an empty result.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jitgrad.errors import TraceError
from jitgrad.follow import shadows
from jitgrad.follow.outside import Outside
from jitgrad.graph import build
from jitgrad.lower.in_place import SMALLEST
from jitgrad.trace.array import Array
from jitgrad.trace.mutation import OVERLAP, UNREACHED, memory_of

_READ_ONLY = ValueError, "assignment destination is read-only"


def _overlaps(a: np.ndarray, others: Sequence[Any]) -> bool:
    return any(isinstance(b, np.ndarray) and np.may_share_memory(a, b) and np.shares_memory(a, b) for b in others)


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
        self._dtypes = {i: x.dtype for i, x in given.items()}  # by position
        self._count, self._dynamic = len(leaves), [i for i, x in enumerate(leaves) if type(x) is Array]
        self._in_c_order = [i for i, x in given.items() if memory_of(x).in_c_order]  # which a reshape has relied on
        self._used = [x for x in outside.objects.values() if isinstance(x, np.ndarray)] if given else []

    def __bool__(self) -> bool:
        return bool(self.values)

    def fault(self, leaves: Sequence[Any], arguments: Sequence[Any]) -> tuple[type[Exception], str] | None:
        """Why a call cannot run. The program takes each array to have memory of its own."""
        for base in self.bases:
            if _overlaps(base, leaves) or _overlaps(base, arguments):
                return TraceError, OVERLAP
            if not base.flags.writeable:
                return _READ_ONLY
        for i in self._dtypes:
            if type(x := leaves[i]) is not np.ndarray:
                return TraceError, UNREACHED
            if i in self._in_c_order and not x.flags.c_contiguous:
                return TraceError, "the function writes to an argument and reshapes it: pass it in C order"
            if _overlaps(x, (*leaves[:i], *leaves[i + 1 :], *self._used)):
                return TraceError, OVERLAP
            if not x.flags.writeable:
                return _READ_ONLY
        return None

    def admits(self, leaves: Sequence[Any], inputs: Sequence[Any]) -> bool:
        """Whether a call may go straight to an entry, which then has to write to the caller's very arrays."""
        if len(leaves) != self._count:
            return False
        for i, dtype in self._dtypes.items():
            if type(x := leaves[i]) is not np.ndarray or x.dtype is not dtype or not x.flags.carray:
                return False
        for i in self._dynamic if self.bases else ():  # any other object may hide an array
            if not isinstance(leaves[i], (np.ndarray, np.generic, float, complex)):
                return False
        return not self.fault(leaves, inputs)

    def store(self, leaves: Sequence[Any], arguments: Sequence[Any], values: Sequence[np.ndarray]) -> None:
        """`arguments` are those that the program took, unless they are the leaves themselves."""
        for base, value in zip(self.bases, values):
            if value.size:
                shadows.store(base, value)
        for i, value in zip(self._dtypes, values[len(self.bases) :]):
            if value.size:
                leaves[i][...] = value
            elif arguments and not np.may_share_memory(leaves[i], given := arguments[self._dynamic.index(i)]):
                leaves[i][...] = given  # an awkward array went in as a copy
