"""Calls: what a twin calls in place of each function.

A function in the table has a form that takes traced values. Any other Python function of the user's is followed, as are
the methods that its objects call. The rest is opaque, and is called as it is.
"""

import builtins
import collections
import functools
import sys
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jitgrad.follow import shadows
from jitgrad.follow.constructs import require_plain
from jitgrad.follow.twins import is_followed_class, is_library, twin
from jitgrad.trace.array import Array
from jitgrad.trace.assumptions import give_up
from jitgrad.trace.journal import Attribute, Contents, made, note
from jitgrad.trace.operand import Function, Operand
from jitgrad.trace.scope import active

# The types whose operators need no hook.
DIRECT = frozenset({Array, float, int, bool, str, np.float64, np.float32, np.int64, np.bool_, type(None), slice})
CONTAINERS = (list, dict, set, collections.deque)

_TABLE: dict[int, tuple[Any, Callable[..., Any]]] = {}  # by identity, so any name for a function will do
_BY_KIND: dict[type | str, Callable[..., Any]] = {}
_UNTRACED = DIRECT - {Array, slice}
# These look at the frame that calls them.
_IN_FRAME = frozenset(
    map(id, (super, locals, globals, vars, dir, eval, exec, sys._getframe, breakpoint, warnings.warn))
)
_CHANGING = {
    *("append", "appendleft", "extend", "extendleft", "insert", "remove", "pop", "popleft", "popitem", "clear", "sort"),
    *("reverse", "rotate", "add", "discard", "update", "setdefault", "move_to_end", "__setitem__", "__delitem__"),
    *("difference_update", "intersection_update", "symmetric_difference_update"),
}
_PURE = {
    *("builtins", "math", "cmath", "operator", "_operator", "itertools", "functools", "_functools", "collections"),
    *("copy", "numpy", "scipy", "jitgrad", "types", "typing", "numbers", "statistics", "dataclasses", "_bisect"),
}
_IMPURE = frozenset(map(id, (print, open, input, builtins.__import__)))


def follows(*originals: Any) -> Callable[[Function], Function]:
    """Registers the form of some functions that twins call, as `form(original, *args, **kwargs)`.

    It returns NotImplemented to have the original called.
    """

    def register(form: Function) -> Function:
        _TABLE.update({id(x): (x, form) for x in originals})
        return form

    return register


def follows_kind(*kinds: type | str) -> Callable[[Function], Function]:
    """As `follows`, for all opaque functions of some types. A string stands for the types of the module so named."""

    def register(form: Function) -> Function:
        _BY_KIND.update(dict.fromkeys(kinds, form))
        return form

    return register


def holds_traced(x: Any) -> bool:
    """Whether a value is traced, or is a list or tuple with a traced value at any depth."""
    if isinstance(x, list | tuple):
        return not _UNTRACED.issuperset(map(type, x)) and any(map(holds_traced, x))
    if type(x) is slice:
        return holds_traced((x.start, x.stop, x.step))
    return isinstance(shadows.present(x), Operand)


def used(x: Any, deeply: bool = True) -> Any:
    """What to hand, for a value, to code that has no hooks. Unless `deeply`, that code only takes items out of it."""
    scope = active.scope
    if scope is None or type(x) in DIRECT:
        return x
    if type(x) is np.ndarray:
        return shadows.present(x)
    if growth := scope.trace.growing.get(id(x)):
        give_up(growth.site, "a list that a loop on traced values appends to can only be indexed from its end")
    if scope.site is not None and isinstance(x, Iterator) and id(x) not in scope.made:
        require_plain("An iterator from outside")
    if deeply and type(x) in (list, tuple) and (scope.trace.shadows or scope.trace.growing):
        items = list(map(used, x))
        return x if all(a is b for a, b in zip(x, items)) else type(x)(items)
    return x


def special(x: Any, name: str, followed_only: bool = True) -> Callable[..., Any] | None:
    """The special method that Python would call, ready to call. By default, only if it is the user's."""
    kind = type(x)
    if followed_only and not is_followed_class(kind):
        return None
    method = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)
    if method is None or (followed_only and not isinstance(method, types.FunctionType)):
        return None
    return callee(method.__get__(x, kind) if hasattr(method, "__get__") else method)


def applied(function: Callable[..., Any], args: Any, kwargs: dict[str, Any], deeply: bool = True) -> Any:
    """Calls an opaque function. A result that nothing else refers to is new."""
    for x in args:
        if type(x) not in DIRECT:
            args = [used(x, deeply) for x in args]
            break
    if kwargs:
        kwargs = {name: used(x, deeply) for name, x in kwargs.items()}
    result, alone = function(*args, **kwargs), object()
    if type(result) in DIRECT or (scope := active.scope) is None or scope.journal is None:
        return result
    if sys.getrefcount(result) == sys.getrefcount(alone):
        if type(result) is not np.ndarray:
            made(result)
        elif scope.site is not None:
            base = result.base
            if base is None or sys.getrefcount(base) == sys.getrefcount(alone) + 1:
                made(shadows.base_of(result))
    return result


def _is_pure(function: Any, owner: Any) -> bool:
    """Whether a call changes nothing that the hooks do not see."""
    if isinstance(function, type) and issubclass(function, BaseException):
        return True
    source = function if owner is None or isinstance(owner, types.ModuleType) else type(owner)
    source = getattr(function, "__objclass__", source)  # the class that has a special method written in C
    module = str(getattr(source, "__module__", None) or type(source).__module__)
    return module.partition(".")[0] in _PURE and "random" not in module and id(function) not in _IMPURE


def _call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    entry, kind = _TABLE.get(id(function)), type(function)
    form = entry[1] if entry else _BY_KIND.get(kind) or _BY_KIND.get(kind.__module__)
    if form and (result := form(function, *args, **kwargs)) is not NotImplemented:
        return result
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
    if isinstance(owner, CONTAINERS):
        if name in _CHANGING:
            note(Contents(owner))
        if name not in ("append", "extend"):
            used(owner, deeply=False)
        if name in ("append", "appendleft", "insert", "setdefault"):  # which keep the object itself
            return function(*args, **kwargs)
        return applied(function, args, kwargs, deeply=False)
    if name in ("__setattr__", "__delattr__") and type(function) in (
        types.MethodWrapperType,
        types.WrapperDescriptorType,
    ):
        note(Attribute(*(args if owner is None else (owner, *args))[:2]))
        return function(*args, **kwargs)
    if owner is not None and (present := used(owner)) is not owner:
        function = getattr(present, name)
    if (scope := active.scope) and scope.site is not None and not _is_pure(function, owner):
        require_plain(f"A call of {name or type(function).__name__}")
    return applied(function, args, kwargs)


def construct(kind: type, /, *args: Any, **kwargs: Any) -> Any:
    new: Any = kind.__new__
    instance = made(new(kind)) if new is object.__new__ else callee(new)(kind, *args, **kwargs)
    if (
        isinstance(instance, kind)
        and (result := callee(type(instance).__init__)(instance, *args, **kwargs)) is not None
    ):
        raise TypeError(f"__init__() should return None, not {type(result).__name__!r}")
    return instance


def _without_source(function: types.FunctionType) -> Callable[..., Any]:
    """The methods that `dataclass` and `namedtuple` write only store their arguments."""
    if function.__code__.co_name in ("__init__", "<lambda>") and function.__code__.co_filename == "<string>":
        return function
    return functools.partial(_call, function)


def callee(function: Any) -> Any:
    """What to call in place of a function."""
    kind = type(function)
    if id(function) in _TABLE:
        return functools.partial(_call, function)
    if kind is types.FunctionType and not is_library(function.__globals__):
        return twin(function) or _without_source(function)
    if kind is types.MethodType and type(inner := callee(function.__func__)) is types.FunctionType:
        return types.MethodType(inner, function.__self__)
    if kind is types.MethodType and id(function.__func__) in _TABLE:
        return functools.partial(_call, function.__func__, function.__self__)
    if kind is functools.partial:
        return functools.partial(callee(function.func), *function.args, **function.keywords)
    if isinstance(function, type) and is_followed_class(function) and kind.__call__ is type.__call__:
        if isinstance(function.__init__, types.FunctionType):  # type: ignore[misc]
            return functools.partial(construct, function)
    elif method := special(function, "__call__"):
        return method
    if id(function) in _IN_FRAME or not callable(function):
        if function is not super:
            require_plain(f"A call of {getattr(function, '__name__', function)}")
        return function
    return functools.partial(_call, function)
