"""Turns the arrays that users really have into the plain ones that kernels read."""

import collections
import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jitgrad.errors import TraceError, error
from jitgrad.trace.columns import is_table, table_array
from jitgrad.trace.nests import CATEGORIES, LEAF, Structure, take_apart

_NUMBERS = (bool, int, float, complex, np.number, np.bool_)
_ROWS_OR_NUMBERS = (list, *_NUMBERS)
DTYPES = frozenset(map(np.dtype, "fdFD?bBhHiIlLqQ"))  # that jitgrad computes in
_NATIVE = {x: np.dtype(x.str[1:]) for x in DTYPES}


def supported(dtype: Any) -> np.dtype:
    """The native form of a dtype that jitgrad computes in."""
    given = np.dtype(dtype)
    if (found := _NATIVE.get(given)) is not None:
        return found
    if given.kind not in "biu" and given.str[1:] not in ("f4", "f8", "c8", "c16"):
        advice = "use float32, float64, complex64, complex128, an integer type or bool"
        raise error(TraceError, f"dtype {given} is not supported: {advice}")
    return np.dtype(given.str[1:])


def host_array(value: Any) -> np.ndarray:
    """`value` as an ndarray, in its own memory where it has any."""
    masked = sys.modules.get("numpy.ma")
    if masked and isinstance(value, masked.MaskedArray):
        raise error(TraceError, f"masked arrays (here of {value.dtype}) are not supported: use .filled() and np.where")
    if type(value) is not np.ndarray and is_table(value):
        value = table_array(value)
    array = np.asarray(value) if hasattr(value, "__array__") or not is_array(value) else np.from_dlpack(value)
    if array.dtype.hasobject and not array.ndim and not is_array(value):
        raise error(TypeError, f"expected an array or a number, not {type(value).__name__} (dtype object)")
    supported(array.dtype)
    return array


def clean_array(value: Any) -> np.ndarray:
    """`value` as a native, aligned, C-ordered ndarray, copied only if it is not one."""
    array = host_array(value)
    dtype = supported(array.dtype)
    if not (array.flags.c_contiguous and array.flags.aligned and array.dtype == dtype):
        array = array.astype(dtype, order="C")
    return array.view(dtype)  # equal dtypes need not be one object, and the native entry compares by identity


def is_array(value: Any) -> bool:
    return not isinstance(value, type) and (hasattr(value, "__array__") or hasattr(value, "__dlpack__"))


def is_number_list(value: Any) -> bool:
    """Whether `value` is an array written as a list, and so not a container of separate arguments."""
    if type(value) is not list or not value or not isinstance(value[0], _ROWS_OR_NUMBERS):
        return False
    if type(value[0]) is list:
        return all(is_number_list(row) and len(row) == len(value[0]) for row in value)
    return all(isinstance(item, _NUMBERS) for item in value)


def _is_opaque(value: Any) -> bool:
    return hasattr(value, "__array__") or hasattr(value, "named_parameters")


def contents(record: Any) -> list[Any]:
    """The leaves that a record has as a nest. One that is an array or a Module itself, or holds itself, has none."""
    leaves: list[Any] = []
    if isinstance(record, collections.UserDict):  # as in a dict, a list of numbers is an array
        leaves += [np.asarray(x) for x in record.data.values() if is_number_list(x)]
    try:
        return [] if take_apart(record, leaves, _is_opaque, True).is_leaf() else leaves
    except RecursionError:
        return []


def flattener(is_data: Callable[[list[Any]], bool], in_order: bool) -> Callable[[Any], tuple[list[Any], Structure]]:
    """A function that gives a nest's leaves and structure. It opens the records whose contents pass `is_data`."""

    def is_leaf(value: Any) -> bool:
        return is_number_list(value) if type(value) is list else not is_data(contents(value))

    def flatten(nest: Any) -> tuple[list[Any], Structure]:
        if CATEGORIES[type(nest)] is None:
            return [nest], LEAF
        leaves: list[Any] = []
        return leaves, take_apart(nest, leaves, is_leaf, in_order)

    return flatten


def _are_numbers(leaves: list[Any]) -> bool:
    return any(map(is_array, leaves)) or (bool(leaves) and all(isinstance(x, float | complex) for x in leaves))


# The first is for matching nests with each other, and the second for where the user sees the order of the leaves.
flatten, flatten_in_order = flattener(_are_numbers, in_order=False), flattener(_are_numbers, in_order=True)


def subscripts(path: Iterable[Any]) -> str:
    """A path into a nest, as in `['w'][0]`."""
    return "".join(f"[{key!r}]" for key in path)
