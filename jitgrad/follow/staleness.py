"""Keeps code that has no hooks from reading a plain array whose values are in its shadow."""

import gc
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jitgrad.errors import TraceError, error
from jitgrad.follow.purity import is_ours
from jitgrad.follow.shadows import changed_shadow
from jitgrad.follow.twins import is_followed_class, is_library
from jitgrad.follow.walk import names_in
from jitgrad.trace.operand import Operand
from jitgrad.trace.scope import current

# Their functions hand on the containers, functions and user's objects that they are given, without looking inside.
_SHALLOW = frozenset({"builtins", "_operator", "functools", "itertools", "types", "collections", "typing"})
_SHOWING = (str, repr, format)
_CLOSED = (type, types.ModuleType, Operand, Iterator, types.FrameType, str, int, float)  # a twin's iterators have hooks


def _parts(x: Any) -> Iterable[Any]:
    if isinstance(x, np.ndarray):
        return x.flat if x.dtype == object else getattr(x, "__dict__", {}).values()
    if isinstance(x, np.void | np.flatiter):
        return [x.base]
    if type(x) is not types.FunctionType:
        return gc.get_referents(x)
    named = () if is_library(x.__globals__) else map(x.__globals__.get, names_in(x.__code__)[0])
    return x.__closure__, x.__defaults__, x.__kwdefaults__, *named


def stale_arrays(*roots: Any) -> list[np.ndarray]:
    """The plain arrays that some values lead to, and that hold traced values."""
    if not any(x.has_changed for x in list(current().trace.shadows.values())):
        return []
    pending, found = list(roots), {}
    for x in pending:
        if id(x) not in found and (type(x) is np.flatiter or not isinstance(x, _CLOSED)):
            found[id(x)] = x
            pending += _parts(x)
    return [x for x in found.values() if isinstance(x, np.ndarray) and _is_stale(x)]


def _is_stale(array: np.ndarray) -> bool:
    shadow = changed_shadow(array)
    return shadow is not None and (bool(array.dtype.names) or shadow.covers(array))


def _is_handed_on(x: Any) -> bool:
    return isinstance(x, list | tuple | dict | set) or callable(x) or is_followed_class(type(x))


def require_current(function: Any, values: list[Any]) -> None:
    """Precedes a call of an opaque function."""
    owner = getattr(function, "__self__", None)
    source = function if owner is None or isinstance(owner, types.ModuleType) else type(owner)
    package = str(getattr(source, "__module__", None) or type(source).__module__).partition(".")[0]
    name = getattr(function, "__name__", type(function).__name__)
    if package == "jitgrad" or is_ours(function) or name in ("fields", "is_dataclass"):
        return
    if package in _SHALLOW and function not in _SHOWING and type(function) is not types.FunctionType:
        roots = [x for x in (owner, *values) if not _is_handed_on(x)]
    else:
        roots = [function, *values]
    if stale := stale_arrays(*roots):
        message = f"{name} is not followed, so it cannot see the traced values in an array that it reaches"
        shadow = changed_shadow(stale[0])
        raise error(
            TraceError, f"{message}: take that array out, and use it as it is\n  filled at {shadow and shadow.line}"
        )
