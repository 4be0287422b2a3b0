"""Functions and classes that Numba compiles, which are followed through their Python source."""

import functools
import sys
from typing import Any

import numpy as np

from jitgrad.follow.calls import DIRECT, callee, follows, follows_kind, holds_traced
from jitgrad.follow.reads import reached
from jitgrad.follow.sequences import MAKERS
from jitgrad.follow.table.functions import numpy_function
from jitgrad.trace.journal import made
from jitgrad.trace.scope import active

_SCALAR_TYPES = "numba.core.types.scalars"


def _numpy_type(x: Any) -> Any:
    return np.dtype(x.name).type if type(x).__module__ == _SCALAR_TYPES else x


def _with_numpy_types(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    return numpy_function(original, *map(_numpy_type, args), **{name: _numpy_type(x) for name, x in kwargs.items()})


@functools.cache
def _learn_names() -> None:
    """Numba's own names are known only once the user has imported it."""
    numba = sys.modules["numba"]
    MAKERS[id(numba.prange)] = MAKERS[id(range)]
    follows(numba.prange)(lambda original, *bounds: range(*bounds))
    follows(numba.typed.List)(lambda original, *items: callee(list)(*items))
    follows(numba.typed.List.empty_list.__func__)(lambda original, *types, **options: made([]))
    follows(numba.typed.Dict, numba.typed.Dict.empty.__func__)(lambda original, *types, **options: made({}))
    follows(np.zeros, np.ones, np.empty, np.full, np.eye, np.zeros_like, np.ones_like, np.empty_like)(_with_numpy_types)


def _followed(function: Any) -> Any:
    _learn_names()
    return callee(function)


def _is_value(x: Any) -> bool:
    return type(x) in DIRECT or isinstance(x, np.generic)


@follows_kind(_SCALAR_TYPES)
def _cast(kind: Any, /, *args: Any) -> Any:
    """A type that is called on types makes a signature."""
    return callee(_numpy_type(kind))(*args) if len(args) == 1 and _is_value(args[0]) else NotImplemented


@follows_kind("numba.core.registry")
def _compiled(dispatcher: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Eager code has no guards to keep exact, so on plain values it runs the compiled form."""
    scope = active.scope
    if scope is None or not hasattr(dispatcher, "py_func"):
        return NotImplemented
    are_plain = not (kwargs or holds_traced(args)) and all(_is_value(x) or type(x) is np.ndarray for x in args)
    if scope.eager and are_plain and not scope.trace.shadows:
        return dispatcher(*args)
    return _followed(reached(dispatcher, dispatcher.py_func))(*args, **kwargs)


@follows_kind("numba.np.ufunc.dufunc")
def _elementwise(ufunc: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = _followed(np.vectorize(reached(ufunc, ufunc._dispatcher.py_func)))(*args, **kwargs)
    return result if np.ndim(result) else result[()]


@functools.cache
def _python_class(compiled: Any) -> type:
    kind = compiled.class_type
    members = kind.methods | {name: staticmethod(x.py_func) for name, x in kind.jit_static_methods.items()}
    for name, accessors in kind.jit_props.items():
        members[name] = property(*(accessors[x].py_func for x in ("get", "set") if x in accessors))
    return type(compiled.__name__, (), {**members, "__module__": compiled.__module__})


@follows_kind("numba.experimental.jitclass.base")
def _instance(compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
    if active.scope is None or not hasattr(compiled, "class_type"):
        return NotImplemented
    return _followed(_python_class(compiled))(*args, **kwargs)
