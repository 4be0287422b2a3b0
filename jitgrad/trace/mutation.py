"""Views, and changes in place."""

import operator
import weakref
from typing import Any

import numpy as np

from jitgrad.errors import TraceError, error
from jitgrad.graph import build
from jitgrad.graph.node import Node, describe
from jitgrad.trace.array import Array
from jitgrad.trace.operand import implements


def view(x: Any, node: Node) -> Array:
    """A result that NumPy would give as a view of `x`."""
    if not isinstance(x, Array):
        return Array(node, shared=True)
    result = Array(node, shared=x.shared)
    result.aliases = x.aliases = x.aliases or [weakref.ref(x)]
    result.aliases.append(weakref.ref(result))
    return result


@implements(operator.iadd)
def replaced(x: Array, value: Any) -> Any:
    """Stores the result of any in-place operator."""
    if not x.shape:  # NumPy's scalars are immutable
        return value
    if x.shared or any(alias() is not None and alias() is not x for alias in x.aliases):
        message = "an argument, a view or an array with views cannot change in place: write a = a + b for a += b"
        raise error(TraceError, message)
    if value.shape != x.shape or not np.can_cast(value.dtype, x.dtype, "same_kind"):
        given, held = describe(value.shape, value.dtype), describe(x.shape, x.dtype)
        raise error(ValueError, f"an in-place operator cannot store {given} in {held}")
    x.node = Array(build.cast(value.node, x.dtype)).node
    return x
