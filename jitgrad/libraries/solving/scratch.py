"""What the function given to a solver changes outside itself.

It is traced once, while Python would run it at every evaluation, so it can keep nothing from one to the next. It may
use outside arrays and attributes as scratch space. What it leaves there is made unusable, and it is traced again on
that: a traced value ends with its scope, and the elements that it has written become NaN.
"""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

from jitgrad.errors import TraceError, error
from jitgrad.graph import build
from jitgrad.graph.node import Node
from jitgrad.trace.array import Array
from jitgrad.trace.journal import Contents, Place, changes
from jitgrad.trace.mutation import Elements
from jitgrad.trace.scope import Scope, current

Result = TypeVar("Result")


def _spoiled(new: Node, old: Node) -> Node:
    """The old version of an array, with NaN wherever the new one has been written."""
    windows = []
    while new is not old and new.op == "place":
        windows.append((new.attributes["window"], new.inputs[1].shape))
        new = new.inputs[0]
    if new is not old:
        return build.constant(np.nan, old.dtype, old.shape)
    for window, shape in windows:
        old = build.place(old, build.constant(np.nan, old.dtype, shape), window)
    return old


def _is_scratch(place: Place, new: Any, old: Any) -> bool:
    if isinstance(place, Elements):
        return new.dtype.kind in "fc"
    if not isinstance(place, Contents):
        return isinstance(new, Array) or (type(new) is type(old) in (int, float, str) and new == old)
    pairs = zip(new.values(), old.values()) if isinstance(new, dict) else zip(new, old)
    return len(new) == len(old) and all(a is b or isinstance(a, Array) for a, b in pairs)


def without_state(name: str, trace: Callable[[Callable[[], None]], Result]) -> Result:
    """`trace(begin)` traces the function in a scope of its own, in which it first calls `begin`."""
    scopes: list[Scope] = []

    def begin() -> None:
        scopes.append(current())
        current().journal = {}

    def attempt(earlier: dict[Hashable, Any]) -> tuple[Result, dict[Hashable, Any]]:
        result, changed = trace(begin), changes(scopes[-1])
        for key, (place, new) in changed.items():
            old = scopes[-1].journal[key][1]
            # Only a place that both attempts change is sure to be older than the function.
            if (key in earlier or isinstance(place, Elements)) and not _is_scratch(place, new, old):
                raise error(TraceError, f"the function given to {name} cannot count, record or keep values outside it")
            if isinstance(place, Elements):
                place.set(_spoiled(new, old))
        return result, changed

    result, changed = attempt({})
    return attempt(changed)[0] if changed else result
