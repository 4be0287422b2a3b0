"""A Variable's memory, and the loans by which eager code reads it with no copy."""

import copy
import math
import operator
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from jitgrad.graph.node import Shape
from jitgrad.limits import allocating
from jitgrad.trace.pages import in_huge_pages

ALIGNMENT = 64
SMALLEST_LENT = 4096  # elements: a shorter array is as quick to copy

# The states of a Storage. In any but the first, native code leaves the call to Python.
AT_HOME, ON_DEVICE, LENT = range(3)


def aligned_empty(shape: Shape, dtype: np.dtype, is_filled: bool = False) -> np.ndarray:
    """An array that starts on a cache line, so that no vector access straddles two. One that will not all be used keeps
    small pages, of which the system supplies only those that are touched."""
    size = int(np.prod(shape, dtype=np.int64)) * dtype.itemsize
    if is_filled and (room := in_huge_pages(size)) is not None:
        return room.view(dtype).reshape(shape)
    room = np.empty(size + ALIGNMENT, np.uint8)
    start = -room.ctypes.data % ALIGNMENT
    return room[start : start + size].view(dtype).reshape(shape)


class DeviceCopy(Protocol):
    def download(self, host: np.ndarray) -> None: ...


class Loan:
    """The value that a Storage had at one moment. It is copied only if it is needed after a change."""

    def __init__(self, storage: "Storage") -> None:
        self.storage, self.shape, self.dtype = storage, storage.host.shape, storage.host.dtype
        self.overwritten: list[tuple[Shape, Any, np.ndarray]] = []  # for each change since, where, and what was there
        self.memory = storage.host  # or else a copy from before a write to all of it, which other loans may share

    @property
    def is_current(self) -> bool:
        return self.memory is self.storage.host and not self.overwritten

    def array(self) -> np.ndarray:
        """It may be the Storage's own memory, of which no view is to be kept."""
        if self.overwritten:
            self.storage.returned(weakref.ref(self))
            old = self.memory.copy()
            for shape, key, values in reversed(self.overwritten):
                old.reshape(shape)[key] = values
            self.memory, self.overwritten = old, []
        return self.memory


class Storage:
    """A Variable's memory. It never moves, as programs hold its address; a device may hold a newer value."""

    is_lendable = True  # not if native code uses it with no Python at hand

    def __init__(self, value: np.ndarray) -> None:
        self._allocate(value.shape, value.dtype)
        self.host[...] = value

    @classmethod
    def empty(cls, shape: Shape, dtype: np.dtype) -> "Storage":
        (storage := cls.__new__(cls))._allocate(shape, dtype)
        return storage

    def _allocate(self, shape: Shape, dtype: np.dtype) -> None:
        with allocating("this Variable", math.prod(shape) * dtype.itemsize):
            self.host = aligned_empty(shape, dtype, is_filled=True)
        self.device: DeviceCopy | None = None
        self.state = np.zeros(1, np.int64)  # an array, so that native code can test it
        self._loans: set[weakref.ref[Loan]] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return Storage, (self.read(),)

    def readable(self) -> np.ndarray:
        """The value itself, to read at once."""
        if self.device and self.state[0] == ON_DEVICE:
            self.device.download(self.host)
        return self.host

    def read(self) -> np.ndarray:
        return self.readable().copy()

    def lent(self) -> Loan | np.ndarray:
        """The present value, for as long as the result is kept."""
        if self.host.size < SMALLEST_LENT or self.state[0] == ON_DEVICE or not self.is_lendable:
            return self.read()
        self._loans.add(weakref.ref(loan := Loan(self), self.returned))
        self.state[0] = LENT
        return loan

    def returned(self, reference: weakref.ref[Loan]) -> None:
        self._loans.discard(reference)
        if not self._loans and self.state[0] == LENT:
            self.state[0] = AT_HOME

    def _alive(self) -> list[Loan]:
        return [loan for reference in list(self._loans) if (loan := reference())]

    def _end_loans(self) -> None:
        if self._loans:
            memory = self.host.copy()
            for loan in self._alive():
                loan.memory = memory
            self._loans.clear()

    def writable(self) -> np.ndarray:
        """The value itself, to change in place."""
        self._end_loans()
        host, self.state[0] = self.readable(), AT_HOME
        return host

    def write(self, value: np.ndarray) -> None:
        self._end_loans()
        self.host[...] = value
        self.state[0] = AT_HOME

    def update(self, shape: Shape, key: Any, *values: Any, store: Callable[..., Any] = operator.setitem) -> None:
        """Changes a part of the value, seen in this shape, by `store(value, key, *values)`, or else nothing."""
        host = (self.writable() if self.state[0] == ON_DEVICE else self.host).reshape(shape)
        old = np.array(host[key])
        for loan in self._alive():
            loan.overwritten.append((shape, copy.deepcopy(key), old))
        try:
            store(host, key, *values)
        except BaseException:
            host[key] = old
            raise
