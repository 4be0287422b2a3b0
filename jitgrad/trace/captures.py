"""Plain arrays that a trace uses, which the user's code may overwrite between one use and the next."""

import numpy as np

from jitgrad.graph.node import Node


def is_read_only(array: np.ndarray) -> bool:
    """Whether the memory itself is read-only, and not just this view of it."""
    while isinstance(array.base, np.ndarray) and not array.flags.writeable:
        array = array.base
    if array.flags.writeable:
        return False
    try:
        return array.base is None or memoryview(array.base).readonly  # type: ignore[arg-type]
    except TypeError:  # another library owns the memory
        return False


def are_identical(a: np.ndarray, b: np.ndarray) -> bool:
    if a.dtype.kind == "c":
        return are_identical(a.real, b.real) and are_identical(a.imag, b.imag)
    bits = f"u{a.itemsize}"  # which tell -0.0 from 0.0, and match NaN
    return np.array_equal(a.view(bits), b.view(bits))


class Capture:
    """An array, and a snapshot of what it held when it was used."""

    node: Node

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self.snapshot = None if is_read_only(array) else array.copy("K")

    def has_changed(self) -> bool:
        return self.snapshot is not None and not are_identical(self.array, self.snapshot)

    def detach_if_changed(self) -> bool:
        """A program reads `array` by reference, so it sees a refill. One that the function itself overwrites is
        scratch space, and each use keeps the values that it saw."""
        if self.snapshot is None or not self.has_changed():
            return False
        self.array, self.snapshot = self.snapshot, None
        return True
