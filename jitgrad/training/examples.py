"""The user's data, as arrays with one example a row."""

import mmap
import zlib
from typing import Any

import numpy as np

from jitgrad.errors import error
from jitgrad.trace.inputs import host_array, supported

_CHUNK_BYTES = 1 << 20


def is_mapped(array: Any) -> bool:
    """Whether an array lies in a file."""
    while isinstance(array, np.ndarray | memoryview):
        array = array.base if isinstance(array, np.ndarray) else array.obj
    return isinstance(array, mmap.mmap)


def is_clean(array: np.ndarray) -> bool:
    """Whether kernels can read an array where it lies."""
    return array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative


def _array(value: Any, name: str, backend: str) -> Any:
    if backend == "cuda" and hasattr(value, "__cuda_array_interface__"):
        return value
    try:
        array = host_array(value)
    except ValueError:
        advice = "give several arrays as a tuple (x, y), and pad sequences to one length"
        raise error(ValueError, f"the rows of {name} differ in shape: {advice}") from None
    except TypeError as failure:
        raise TypeError(f"{name} must be an array or a tuple of arrays: {failure}") from None
    # A row of a column-major table, such as a DataFrame, is slow to gather. Other views can be far larger than the
    # memory behind them, as sliding windows are, so they are never copied whole.
    if array.flags.f_contiguous and not is_mapped(array):
        array = array.astype(supported(array.dtype), order="C", copy=False)
    return array.view(supported(array.dtype)) if array.dtype.isnative else array


def fingerprints(arrays: tuple[Any, ...], name: str) -> list[str]:
    """Claims that tell ranks whether they have the same data, by its shapes and all its values on the host."""
    claims = [f"has {name} of shapes {[tuple(x.shape) for x in arrays]}"]
    checksum = 0
    for x in (x for x in arrays if isinstance(x, np.ndarray)):
        rows = max(1, _CHUNK_BYTES * len(x) // max(x.nbytes, 1))
        for start in range(0, len(x), rows):
            checksum = zlib.crc32(np.ascontiguousarray(x[start : start + rows], supported(x.dtype)).tobytes(), checksum)
    return [*claims, f"has {name} with checksum {checksum:08x} (give every rank all of it, and fit shares it out)"]


def arrays_of(data: Any, name: str, backend: str) -> tuple[Any, ...]:
    """The arrays of a tuple, or the one array, checked to have the same rows, and at least one."""
    arrays = tuple(_array(x, name, backend) for x in (data if isinstance(data, tuple) else (data,)))
    shapes = [tuple(x.shape) for x in arrays]
    lengths = {shape[:1] for shape in shapes}
    if len(lengths) != 1 or lengths & {(), (0,)}:
        raise error(ValueError, f"the arrays of {name} need the same number of rows, one or more, not shapes {shapes}")
    return arrays
