"""The commonest hooks, with a short way for eager code, which runs them on every call and collects no guards."""

from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from jitgrad.errors import PACKAGE
from jitgrad.follow import access, calls
from jitgrad.follow.table.functions import METHODS_WITH_OUT
from jitgrad.follow.twins import is_followed_class, is_library
from jitgrad.memo import Memo
from jitgrad.trace.array import Array
from jitgrad.trace.holder import Holder
from jitgrad.trace.kinds import FOREIGN
from jitgrad.trace.operand import dispatch
from jitgrad.trace.scope import active

_MOST_KEPT = 4096
_WITH_HOOKS = (np.ndarray, np.record, Array, type, super)  # whose attributes need more than Python's own look-up
_PASSIVE = calls.DIRECT | {FunctionType, staticmethod, classmethod}  # class attributes that run no code when read


def _is_library_type(kind: type) -> bool:
    """Whether its attributes run none of the user's code."""
    return not (issubclass(kind, _WITH_HOOKS) or calls.hooks_attributes(kind) or is_followed_class(kind))


_IS_LIBRARY_TYPE = Memo(_is_library_type, _MOST_KEPT)
_own_files: dict[str, bool] = {}


def _direct(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """An argument may have given a plain array a shadow since the function was looked up."""
    may_write = "out" in kwargs or (len(args) > 1 and id(getattr(function, "__func__", None)) in METHODS_WITH_OUT)
    if may_write or not calls.needs_no_hooks():
        return calls.callee(function)(*args, **kwargs)
    return function(*args, **kwargs)


def _ufunc(function: np.ufunc, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != function.nin or not calls.DIRECT.issuperset(map(type, args)):
        return calls.callee(function)(*args, **kwargs)
    return dispatch(function, args, kwargs) if type(args[0]) is Array else function(*args)


def callee(function: Any) -> Any:
    if (scope := active.scope) is not None and scope.eager and not calls.has_form(function):
        kind = type(function)
        if kind is np.ufunc:
            return partial(_ufunc, function)
        if kind is MethodType:
            inner = None if FOREIGN[type(function.__self__)] else function.__func__
        else:
            inner = function if kind is FunctionType else isinstance(function, Holder) and kind.__call__
        if type(inner) is FunctionType:
            if (is_own := _own_files.get(file := inner.__code__.co_filename)) is None:
                is_own = _own_files[file] = file.startswith(PACKAGE) and is_library(inner.__globals__)
            if is_own and not calls.has_form(inner):
                return partial(_direct, function)
    return calls.callee(function)


def attribute(owner: Any, name: str) -> Any:
    if (scope := active.scope) is not None and scope.eager:
        kind = type(owner)
        if kind is ModuleType or _IS_LIBRARY_TYPE[kind] or (kind is Array and name not in access.OF_ARRAYS):
            return getattr(owner, name)
        if (
            kind.__getattribute__ is object.__getattribute__
            and is_followed_class(kind)
            and not issubclass(kind, _WITH_HOOKS)
        ):
            for base in kind.__mro__:
                if name in (own := base.__dict__):
                    if type(own[name]) in _PASSIVE:
                        return getattr(owner, name)
                    break
            else:
                if name in getattr(owner, "__dict__", ()):
                    return getattr(owner, name)
    return access.attribute(owner, name)


def iterated(x: Any) -> Any:
    return x if type(x) in (tuple, list, range) and calls.needs_no_hooks() else access.iterated(x)


def target(owner: Any) -> Any:
    """What takes an assignment to a part of an object."""
    return owner if type(owner) is CellType and (scope := active.scope) and scope.eager else access.Target(owner)
