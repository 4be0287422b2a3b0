"""The user's data: arrays with one example a row, or batches that come ready made."""

import inspect
import mmap
import operator
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jitgrad.errors import error
from jitgrad.trace.inputs import flatten_in_order, host_array, is_array, is_number_list, subscripts, supported
from jitgrad.trace.nests import CATEGORIES, Structure, members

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
        raise TypeError(f"{name} must be an array of numbers: {failure}") from None
    # A row of a column-major table, such as a DataFrame, is slow to gather. Other views can be far larger than the
    # memory behind them, as sliding windows are, so they are never copied whole.
    if array.flags.f_contiguous and not is_mapped(array):
        array = array.astype(supported(array.dtype), order="C", copy=False)
    return array.view(supported(array.dtype)) if array.dtype.isnative else array


def _arrays(value: Any, name: str, backend: str) -> Any:
    if isinstance(value, Mapping):
        return {key: _arrays(x, f"{name}[{key!r}]", backend) for key, x in value.items()}
    return _array(value, name, backend)


class Examples:
    """The arrays of a tuple, of a dict or of a tuple with dicts, or one array. All have the same rows, one or more."""

    def __init__(self, data: Any, name: str, backend: str) -> None:
        named = [(x, f"{name}[{i}]") for i, x in enumerate(data)] if isinstance(data, tuple) else [(data, name)]
        arrays, structure = flatten_in_order(tuple(_arrays(*part, backend) for part in named))
        self.name, self.arrays = name, tuple(arrays)
        self.structure: Structure = structure  # of the loss's arguments
        self._shapes = [tuple(x.shape) for x in arrays]
        lengths = {shape[:1] for shape in self._shapes}
        if len(lengths) != 1 or lengths & {(), (0,)}:
            need = f"the arrays of {name} need the same number of rows, one or more"
            raise error(ValueError, f"{need}, not shapes {self._shapes}")
        self.count: int = self._shapes[0][0]

    def fingerprints(self) -> list[str]:
        """Claims that tell ranks whether they have the same data, by its shapes and all its values on the host."""
        checksum = 0
        for x in (x for x in self.arrays if isinstance(x, np.ndarray)):
            rows = max(1, _CHUNK_BYTES * len(x) // max(x.nbytes, 1))
            for start in range(0, len(x), rows):
                chunk = np.ascontiguousarray(x[start : start + rows], supported(x.dtype))
                checksum = zlib.crc32(chunk.tobytes(), checksum)
        values = f"has {self.name} with checksum {checksum:08x} (give every rank all of it, and fit shares it out)"
        return [f"has {self.name} of shapes {self._shapes}", values]


def rows_in(batch: Any) -> Any:
    """The length of the first array in a nest, or None if it has no array with axes."""
    if shape := getattr(batch, "shape", ()):
        return shape[0]
    parts = members(batch).values() if CATEGORIES[type(batch)] else ()
    return next((rows for rows in map(rows_in, parts) if rows is not None), None)


def _batch(batch: Any, name: str, backend: str) -> tuple[Any, ...]:
    """The arguments of the loss. Text or an object among them would select a trace of its own for every batch."""
    is_several = isinstance(batch, tuple | list) and not is_number_list(batch)
    parts = batch if is_several else [batch]
    leaves, structure = flatten_in_order(tuple(dict(x) if isinstance(x, Mapping) else x for x in parts))
    for i, x in enumerate(leaves):
        if not (isinstance(x, int | float) or (type(x) is np.ndarray and x.dtype.kind in "biufc")):
            place = subscripts(structure.paths()[i][0 if is_several else 1 :])
            leaves[i] = _array(x, f"batch{place} of {name}", backend)
    arguments = structure.unflatten(leaves)
    if not rows_in(arguments):
        raise error(ValueError, f"a batch of {name} needs an array with one row or more, but is {batch!r:.60}")
    return arguments


class Batches:
    """An iterable of batches, or a function that makes one from the number of the epoch."""

    def __init__(self, source: Iterable[Any] | Callable[[int], Iterable[Any]], name: str, backend: str) -> None:
        self.name, self._source, self._backend = name, source, backend
        self.is_used_up = isinstance(source, Iterator)  # by one epoch

    def fingerprints(self) -> list[str]:
        """Each rank has batches of its own."""
        return [f"has {self.name} in batches"]

    def of_epoch(self, epoch: int) -> tuple[Iterator[tuple[Any, ...]], int | None]:
        """The arguments of the loss for each batch, and their number if that is known."""
        batches = self._source if isinstance(self._source, Iterable) else self._source(epoch)
        if not isinstance(batches, Iterable):
            raise error(TypeError, f"{self.name}({epoch}) must return batches, not {type(batches).__name__}")
        return self._converted(batches, epoch), operator.length_hint(batches) or None

    def _converted(self, batches: Iterable[Any], epoch: int) -> Iterator[tuple[Any, ...]]:
        is_empty = True
        for batch in batches:
            is_empty = False
            yield _batch(batch, self.name, self._backend)
        if is_empty:
            raise error(ValueError, f"{self.name} has no batches in epoch {epoch + 1}")


def _is_batch(item: Any) -> bool:
    """Whether an item of a list is a dict or a sequence of arrays, and so is no row of one array."""
    if isinstance(item, tuple | list):
        return bool(item) and all(getattr(x, "shape", ()) or _is_batch(x) for x in item)
    return isinstance(item, Mapping)


def _takes(loss: Callable[..., Any], item: Any) -> bool:
    try:
        inspect.signature(loss).bind(*([item] if isinstance(item, Mapping) else item))
    except TypeError:
        return False
    return True


def data_of(data: Any, name: str, loss: Callable[..., Any], backend: str) -> Examples | Batches:
    """What `fit` was given. A list holds rows, unless its items are batches that `loss` takes."""
    if isinstance(data, Sequence) and not isinstance(data, tuple):
        is_batched = bool(data) and _is_batch(data[0]) and _takes(loss, data[0])
    else:
        is_whole = is_array(data) or hasattr(data, "shape") or isinstance(data, Mapping | tuple)
        is_batched = not is_whole and (isinstance(data, Iterable) or callable(data))
        if not (is_whole or is_batched) and isinstance(
            data, getattr(sys.modules.get("torch.utils.data"), "Dataset", ())
        ):
            raise error(TypeError, f"{name} is a Dataset of single examples: pass a DataLoader of it")
    return (Batches if is_batched else Examples)(data, name, backend)
