"""Finds the objects that a trace has made, which may hold its arrays and sizes."""

import gc
import types
from typing import Any

from jitgrad.follow.outside import Outside
from jitgrad.graph.symbolic import Symbolic
from jitgrad.trace.array import Array
from jitgrad.trace.variable import Variable


def reachable(value: Any, outside: Outside) -> list[Any]:
    """The objects that the trace has made, among a value and all that it holds."""
    found, pending = {}, [value]
    for x in pending:
        if id(x) not in found and id(x) not in outside.objects and not isinstance(x, type | types.ModuleType):
            found[id(x)] = x
            if not isinstance(x, Array | Variable | Symbolic):
                pending += (
                    (*(x.__closure__ or ()), x.__defaults__) if type(x) is types.FunctionType else gc.get_referents(x)
                )
    return list(found.values())
