"""What kernels do with words, the int64 values that hold their addresses, sizes and positions."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numba.core import cgutils

from jitgrad.backends.native.vector import I64, INDEX, Pointer, Value, builder, constant, llvm_type, loop, where


def word(number: int) -> Value:
    return constant(number, INDEX)


def least(a: Value, b: Any) -> Value:
    return where(a < b, a, b)


def most(a: Value, b: Any) -> Value:
    return where(a > b, a, b)


def stretches(start: Value, stop: Value, length: Value | int) -> Iterator[tuple[Value, Value]]:
    """A loop over the bounds of equal stretches, of which the last may be shorter."""
    for first in loop(start, stop, length):
        yield first, least(first + length, stop)


def read_block(block: Any, address: Value, skipped: int = 0) -> Any:
    """The words at an address, after the first few, as a named tuple of this class."""
    return block._make((Pointer(address, INDEX) + (skipped + i)).load() for i in range(len(block._fields)))


def on_stack(dtype: np.dtype | str, count: int, lanes: int = 1) -> Pointer:
    """Room for so many vectors."""
    vector = llvm_type(np.dtype(f"u{np.dtype(dtype).itemsize}"), lanes)
    return Pointer(Value(builder().ptrtoint(cgutils.alloca_once(builder(), vector, count), I64), INDEX), dtype)
