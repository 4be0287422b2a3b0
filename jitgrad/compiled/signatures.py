"""How `jit` takes a call apart, and which calls may share a trace."""

import contextlib
import functools
import types
from typing import Any

import numpy as np
import optree

from jitgrad.backends.interface import Dynamic, Static
from jitgrad.trace.holder import Holder
from jitgrad.trace.inputs import PLAIN, is_array, is_number_list
from jitgrad.trace.records import CALLS, contents, is_record
from jitgrad.trace.variable import Variable

_BY_VALUE = (int, str, bytes, np.dtype, types.MethodType)
_BY_TEXT = (range, frozenset)  # equal ones may differ, as {1} and {True} do

# A function can see the order of a dict, so calls are flattened in a namespace where optree does not sort the keys.
_ordering = contextlib.ExitStack()
_ordering.enter_context(optree.dict_insertion_ordered(True, namespace=CALLS))


def _is_leaf(value: Any) -> bool:
    """A dataclass of arrays is data. One of settings alone, or with state in it, is an object with an identity."""
    if type(value) in PLAIN:
        return False
    if not is_record(value):
        return is_number_list(value)
    leaves = contents(value)
    return not any(map(is_array, leaves)) or any(isinstance(x, Variable | Holder) for x in leaves)


flatten_call: Any = functools.partial(optree.tree_flatten, is_leaf=_is_leaf, namespace=CALLS)
flatten_to_objects: Any = functools.partial(
    optree.tree_flatten, is_leaf=lambda value: is_record(value) or is_number_list(value), namespace=CALLS
)


def is_dynamic(leaf: Any) -> bool:
    if isinstance(leaf, Variable | str | bytes):
        return False
    return isinstance(leaf, float | complex) or is_array(leaf) or is_number_list(leaf)


def key_of(parameter: Dynamic | Static) -> tuple[Any, ...]:
    if isinstance(parameter, Dynamic):
        return parameter.kind is float, parameter.shape, parameter.dtype
    value = parameter.value
    if isinstance(value, _BY_TEXT):
        return type(value), value, repr(value)
    return type(value), value if isinstance(value, _BY_VALUE) else id(value)


class _Spelled:
    """A structure that tells apart the dict keys 1, 1.0 and True, which are equal to Python."""

    def __init__(self, structure: Any) -> None:
        self._structure, self._text = structure, repr(structure)

    def __hash__(self) -> int:
        return hash(self._structure)

    def __eq__(self, other: object) -> bool:
        structure = other._structure if isinstance(other, _Spelled) else other
        return self._structure == structure and self._text == repr(structure)


def exactly(structure: Any) -> Any:
    """What is equal only to the structures that a function could not tell from this one."""
    pending = [structure]
    for part in pending:
        if part.type and issubclass(part.type, dict) and any(type(key) is not str for key in part.entries()):
            return _Spelled(structure)
        pending += part.children()
    return structure
