"""How `jit` takes a call apart, and which calls may share a trace."""

from typing import Any

from jitgrad.backends.interface import BY_VALUE, Dynamic, Static
from jitgrad.trace.holder import Holder
from jitgrad.trace.inputs import flattener, is_array, is_number_list
from jitgrad.trace.variable import Variable

_BY_TEXT = (range, frozenset)  # equal ones may differ, as {1} and {True} do


def _is_data(leaves: list[Any]) -> bool:
    """A dataclass of arrays is data. One of settings alone, or with state in it, is an object with an identity."""
    return any(map(is_array, leaves)) and not any(isinstance(x, Variable | Holder) for x in leaves)


# A function can see the order of a dict, so that is part of a call's structure.
flatten_call = flattener(_is_data, in_order=True)
flatten_to_objects = flattener(lambda leaves: False, in_order=True)


def is_dynamic(leaf: Any) -> bool:
    if isinstance(leaf, Variable | str | bytes):
        return False
    return isinstance(leaf, float | complex) or is_array(leaf) or is_number_list(leaf)


def parameter_key(parameter: Dynamic | Static) -> tuple[Any, ...]:
    if isinstance(parameter, Dynamic):
        return parameter.kind in (float, complex), parameter.shape, parameter.dtype
    value = parameter.value
    if isinstance(value, _BY_TEXT):
        return type(value), value, repr(value)
    return type(value), value if isinstance(value, BY_VALUE) else id(value)
