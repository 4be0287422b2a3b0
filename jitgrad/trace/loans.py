"""Large plain arrays that eager code reads by reference, because a copy would cost more than the gradient does."""

import contextlib

import numpy as np

from jitgrad.errors import TraceError, error

_SAMPLES = 256


def _sample(array: np.ndarray) -> bytes:
    return array.flat[:: array.size // _SAMPLES or 1].tobytes()


class Loans:
    """The arrays are read-only until they are given back. A sample shows a write through a view made earlier."""

    def __init__(self) -> None:
        self._samples: dict[int, tuple[np.ndarray, bytes]] = {}
        self._locked: list[np.ndarray] = []

    def borrow(self, array: np.ndarray) -> np.ndarray:
        self._samples.setdefault(id(array), (array, _sample(array)))
        owner: object = array
        while isinstance(owner, np.ndarray):
            if owner.flags.writeable:
                owner.flags.writeable = False
                self._locked.append(owner)
            owner = owner.base
        return array

    def owned(self, value: np.ndarray) -> np.ndarray:
        """The value, in memory that stays as it is after the arrays are given back."""
        for array, _ in self._samples.values():
            if np.may_share_memory(value, array):
                return value.copy()
        return value

    def verify(self) -> None:
        for array, sample in self._samples.values():
            if _sample(array) != sample:
                message = f"an array of shape {array.shape} changed between its use and its gradient: use a .copy()"
                raise error(TraceError, message)

    def give_back(self) -> None:
        if not self._locked:
            return
        for array in sorted(self._locked, key=lambda x: isinstance(x.base, np.ndarray)):  # a base before its views
            with contextlib.suppress(ValueError):
                array.flags.writeable = True
        self._locked.clear()

    __del__ = give_back  # tapes share their loans, which end when the last of them lets go
