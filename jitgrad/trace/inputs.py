"""Turns the arrays that users really have into the plain ones that kernels read."""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
import optree

from jitgrad.errors import error
from jitgrad.trace.records import NESTS, contents, is_record

_NUMBERS = (bool, int, float, np.number, np.bool_)
PLAIN = frozenset({np.ndarray, tuple, dict, float, int})  # a quick answer, as nests are flattened on every call


def supported(dtype: Any) -> np.dtype:
    """The native form of a dtype that jitgrad computes in."""
    given = np.dtype(dtype)
    if given.kind not in "biu" and given.str[1:] not in ("f4", "f8"):
        raise error(TypeError, f"dtype {given} is not supported: use float32, float64, an integer type or bool")
    return np.dtype(given.str[1:])


def host_array(value: Any) -> np.ndarray:
    """`value` as an ndarray, in its own memory where it has any."""
    masked = sys.modules.get("numpy.ma")
    if masked and isinstance(value, masked.MaskedArray):
        raise error(TypeError, f"masked arrays (here of {value.dtype}) are not supported: use .filled() and np.where")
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
    if type(value) is not list or not value:
        return False
    if type(value[0]) is list:
        return all(is_number_list(row) and len(row) == len(value[0]) for row in value)
    return all(isinstance(item, _NUMBERS) for item in value)


def _is_leaf(value: Any) -> bool:
    if type(value) in PLAIN:
        return False
    if not is_record(value):
        return is_number_list(value)
    leaves = contents(value)
    return not (any(map(is_array, leaves)) or (leaves and all(isinstance(x, float) for x in leaves)))


def flatten(nest: Any) -> tuple[list[Any], optree.PyTreeSpec]:
    """The leaves of nested dicts, lists, tuples and dataclasses, and the structure that rebuilds the nest."""
    return optree.tree_flatten(nest, is_leaf=_is_leaf, namespace=NESTS)


def subscripts(path: Iterable[Any]) -> str:
    """A path into a nest, as in `['w'][0]`."""
    return "".join(f"[{key!r}]" for key in path)
