"""Calls: what a twin calls in place of each function.

A function in the table has a form that takes traced values. Any other Python function of the user's is followed, as are
the methods that its objects call. The rest is opaque, and is called as it is.
"""

import contextlib
import functools
import operator
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jitgrad.errors import package_of
from jitgrad.follow import output, purity, reads, shadows, symbolic, text
from jitgrad.follow.constructs import GROWING, require_plain
from jitgrad.follow.identity import has_copied_objects, require_originals
from jitgrad.follow.outside import outside
from jitgrad.follow.staleness import require_current
from jitgrad.follow.twins import is_followed_class, is_library, twin
from jitgrad.follow.walk import CONTAINERS, Depth, by_class
from jitgrad.trace.array import Array
from jitgrad.trace.assumptions import give_up
from jitgrad.trace.guards import Guard
from jitgrad.trace.journal import MISSING, Attribute, Contents, made, note
from jitgrad.trace.kinds import is_subclassed
from jitgrad.trace.libraries import load_forms
from jitgrad.trace.operand import FUNCTIONS, Function, Operand
from jitgrad.trace.scope import active
from jitgrad.trace.sized import holds_symbolic, pinned_sizes

# The types whose operators need no hook.
DIRECT = frozenset({Array, float, int, bool, str, np.float64, np.float32, np.int64, np.bool_, type(None), slice})

TABLE: dict[int, tuple[Any, Callable[..., Any]]] = {}  # by identity, so any name for a function will do
_HOOKED: set[Callable[..., Any]] = set()  # the forms that guard what they read
_BY_KIND: dict[type | str, Callable[..., Any]] = {}
_SPECIAL: dict[type | str, dict[str, Callable[..., Any]]] = {}
_NESTS = (list, tuple, dict)
_MOST_RESULTS = 64  # of one call, in a tuple or list
_UNTRACED = DIRECT - {Array, slice}
# These look at the frame that calls them.
_IN_FRAME = frozenset(map(id, (super, locals, globals, vars, dir, eval, exec, sys._getframe, breakpoint)))
_KEEPING = frozenset({"append", "appendleft", "insert", "setdefault"})  # which keep the object itself
_ADDING = frozenset({"append", "appendleft", "add", "extend"})
_COMPARING = frozenset({"index", "count", "remove", "sort"})
_CONTEXT_MANAGER = contextlib.contextmanager(iter).__code__


def follows(*originals: Any, hooked: bool = False) -> Callable[[Function], Function]:
    """Registers the form of some functions that twins call, as `form(original, *args, **kwargs)`.

    It returns NotImplemented to have the original called. A code object stands for every function that has it.
    All data in the arguments is guarded first, unless the form is `hooked`, and reads them as a twin does.
    """

    def register(form: Function) -> Function:
        TABLE.update({id(x): (x, form) for x in originals})
        _HOOKED.update([form] if hooked else ())
        return form

    return register


def follows_kind(*kinds: type | str) -> Callable[[Function], Function]:
    """As `follows`, for all opaque functions of some types. A string stands for the types of the module so named."""

    def register(form: Function) -> Function:
        _BY_KIND.update(dict.fromkeys(kinds, form))
        return form

    return register


def follows_special(kind: type | str, name: str) -> Callable[[Function], Function]:
    """Registers the form of a method of a library's class, which may be named as "package.Class".

    The name "attribute" stands for reading any attribute. Its form returns NotImplemented to leave that to the class.
    """

    def register(form: Function) -> Function:
        _SPECIAL.setdefault(kind, {})[name] = form
        return form

    return register


@by_class
def _special_forms(kind: Any) -> dict[str, Callable[..., Any]]:
    for x in kind.__mro__:
        load_forms(x.__module__)
    keys = [key for x in kind.__mro__[::-1] for key in (x, f"{package_of(x)}.{x.__name__}")]
    return {name: form for key in keys for name, form in _SPECIAL.get(key, {}).items()}


def hooks_attributes(kind: type) -> bool:
    return "attribute" in _special_forms(kind)


def library_form(x: Any, name: str) -> Callable[..., Any] | None:
    """The form of a method, ready to call, if a library's class has one."""
    form = _special_forms(type(x)).get(name)
    return functools.partial(form, x) if form and not is_followed_class(type(x)) else None


def on_subclasses(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A call of NumPy's on traced values, with arrays of the user's subclasses among its arguments."""
    return FUNCTIONS[on_subclasses](function, args, kwargs)


def holds_traced(x: Any) -> bool:
    """Whether a value is traced, or is a list or tuple with a traced value at any depth."""
    if isinstance(x, list | tuple):
        return not _UNTRACED.issuperset(map(type, x)) and any(map(holds_traced, x))
    if type(x) is slice:
        return holds_traced((x.start, x.stop, x.step))
    if type(x) is np.flatiter or (type(x) is np.ndarray and x.dtype == object):
        return holds_traced(x.base if type(x) is np.flatiter else x.ravel().tolist())
    return isinstance(shadows.present(x) if isinstance(x, np.ndarray) else _tabled(x), Operand)


def _tabled(x: Any) -> Any:
    """What stands for a plain table that has taken traced values."""
    scope = active.scope
    return form(x) if scope and scope.trace.tables and (form := _special_forms(type(x)).get("traced")) else x


def used(x: Any, deeply: bool = True, is_read: bool = True) -> Any:
    """What to hand, for a value, to code that has no hooks. Unless `deeply`, that code only takes items out of it."""
    scope = active.scope
    if scope is None or type(x) in DIRECT:
        return x
    if isinstance(x, np.ndarray):
        return shadows.present(x)
    if type(x) is np.flatiter and holds_traced(x):
        return shadows.present(x.base).ravel()
    if type(x) is text.Text:
        return str(x)
    if is_read and scope.trace.outside:
        reads.items(x)
    if growth := scope.trace.growing.get(id(x)):
        give_up(growth.site, GROWING)
    if overrun := scope.trace.overrun.get(id(x)):
        give_up(overrun[1], "where `any` or `all` leaves this iterator depends on traced values: make a list of it")
    if scope.site is not None and isinstance(x, Iterator) and id(x) not in scope.made:
        require_plain("An iterator from outside")
    if (
        deeply
        and (scope.trace.shadows or scope.trace.tables or scope.trace.growing or text.exists())
        and (type(x) in _NESTS or hasattr(type(x), "_make"))
    ):
        parts = x.values() if type(x) is dict else x
        if not DIRECT.issuperset(map(type, parts)) and any(
            map(operator.is_not, parts, items := list(map(used, parts)))
        ):
            return dict(zip(x, items)) if type(x) is dict else getattr(type(x), "_make", type(x))(items)
    return _tabled(x) if deeply else x


def inherited(kind: type, name: str, after: type | None = None) -> Any:
    """What a class defines or inherits under a name, or MISSING. As for `super`, the search may start `after` one."""
    found, bases = outside(), kind.__mro__
    if found and is_followed_class(kind):
        found.add(Guard("field", kind, "__mro__", bases))
    for base in bases[bases.index(after) + 1 :] if after else bases:
        value = (
            found.read(Attribute(base, name)) if found and is_followed_class(base) else vars(base).get(name, MISSING)
        )
        if value is not MISSING:
            return value
    return MISSING


def special(x: Any, name: str, followed_only: bool = True) -> Callable[..., Any] | None:
    """The special method that Python would call, ready to call. By default, only if it is the user's."""
    kind = type(x)
    if followed_only and not is_followed_class(kind):
        return library_form(x, name)
    method = inherited(kind, name)
    if method is None or method is MISSING or (followed_only and not isinstance(method, types.FunctionType)):
        return None
    if x is None:  # which `__get__` takes for no instance
        return callee(getattr(x, name))
    return callee(method.__get__(x, kind) if hasattr(method, "__get__") else method)


def _note_new(values: Any) -> None:
    """Notes those of the values that nothing else refers to."""
    probe = [object()]
    alone = sys.getrefcount(probe[0])
    for i in range(len(values)):
        if type(values[i]) not in DIRECT and sys.getrefcount(values[i]) == alone:
            if not isinstance(x := values[i], np.ndarray):
                made(x)
                _note_new(x if isinstance(x, tuple | list) and len(x) <= _MOST_RESULTS else ())
            elif x.base is None or (
                x.base is shadows.base_of(x) and x.base.base is None and sys.getrefcount(x.base) == alone
            ):
                shadows.note_new(x)


def applied(function: Callable[..., Any], args: Any, kwargs: dict[str, Any], deeply: bool = True) -> Any:
    """Calls an opaque function. A result that nothing else refers to is new."""
    for x in args:
        if type(x) not in DIRECT:
            is_operator = type(function) is types.BuiltinFunctionType and function.__module__ == "_operator"
            if is_operator and any(map(is_subclassed, args)) and holds_traced(args):
                return on_subclasses(function, args, kwargs)
            require_originals(*args if deeply else ())
            args = [used(x, deeply) for x in args]
            break
    if kwargs:
        kwargs = {name: used(x, deeply) for name, x in kwargs.items()}
    if (scope := active.scope) and scope.trace.ragged and id(function) in symbolic.SHAPED:
        args = symbolic.with_sizes(args)
    if scope and scope.trace.symbols and holds_symbolic((*args, *kwargs.values())):
        if (result := symbolic.called(function, args, kwargs)) is not NotImplemented:
            return result
        if not symbolic.takes_sizes(function, args):
            args, kwargs = pinned_sizes(list(args)), {name: pinned_sizes(x) for name, x in kwargs.items()}
    if scope and scope.trace.shadows:
        require_current(function, [*args, *kwargs.values()])
    is_watched = scope and (scope.trace.outside or scope.trace.repeats)
    results = [reads.opaque(function, args, kwargs, deeply) if is_watched else function(*args, **kwargs)]
    if type(results[0]) not in DIRECT and scope and not scope.eager:
        _note_new(results)
        if isinstance(function, type) and isinstance(results[0], set | frozenset | dict) and has_copied_objects():
            require_originals(*results[0])  # an iterator may have given the keys
    return results[0]


def _container_method(function: Any, owner: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Reads and changes as little of an outside container as the method does."""
    found, part = outside(), None
    if name in _COMPARING or isinstance(owner, dict | set):
        require_originals(*args[:1], owner if name in _COMPARING else None)
    is_adding = name in _ADDING and len(args) == 1 and not isinstance(args[0], Iterator)
    if found and is_adding and found.is_unread(place := Contents(owner)):
        method = found.notes.setdefault((id(owner), name), owner.append if name == "extend" else function)
        for x in callee(list)(args[0]) if name == "extend" else args:
            found.update(place, method, x)
        return None
    if (
        isinstance(owner, dict)
        and name == "update"
        and all(type(x) is dict for x in args)
        and found
        and found.has(owner)
    ):
        for key, x in dict(*map(used, args), **kwargs).items():
            note(Contents(owner), reads.item(owner, key))
            function({key: x})
        return None
    if isinstance(owner, dict) and name in ("get", "setdefault", "__contains__") and args:
        args = text.made_now(args[0]), *args[1:]
        part = reads.read_item(owner, args[0])
    elif name not in ("append", "extend"):
        used(owner, deeply=False)
    if name not in _KEEPING and name not in ("add", "get"):
        reads.walk([x for x in args if not isinstance(x, (*CONTAINERS, tuple, Iterator))])
    if name in _COMPARING:
        reads.walk([owner, *args, *kwargs.values()])
    if name in purity.CHANGING_METHODS and not (part and part.get() is not MISSING):
        note(Contents(owner), part, len(owner) if name in _ADDING else 0)
    if name in _KEEPING or part:
        return function(*args, **kwargs)
    return applied(function, args, kwargs, deeply=False)


def _keeps_text(function: Any) -> bool:
    return function is str or function is setattr or isinstance(getattr(function, "__self__", None), CONTAINERS)


def _call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    kind = type(function)
    entry = TABLE.get(id(function)) or (kind is types.FunctionType and TABLE.get(id(function.__code__)))
    form = entry[1] if entry else _BY_KIND.get(kind) or _BY_KIND.get(kind.__module__)
    if (
        (scope := active.scope)
        and (found := scope.trace.outside)
        and not (kind is np.ufunc and DIRECT.issuperset(map(type, args)) and not kwargs)
    ):
        if output.is_output(found, function):
            return output.emit(found, function, *args, **kwargs)
        if (result := text.of_method(function, args, kwargs)) is not NotImplemented:
            return result
        args = reads.for_layer(function, args if _keeps_text(function) else tuple(map(text.made_now, args)))
        if form and form not in _HOOKED:
            reads.before_form(function, args, kwargs)
    if form and (result := form(function, *args, **kwargs)) is not NotImplemented:
        return result
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
    if owner is not None and not name.startswith("_") and (method := library_form(owner, name)):
        return method(*args, **kwargs)
    if args and getattr(function, "__objclass__", None) in CONTAINERS and owner is None:  # as in `list.append(x, 1)`
        return _call(function.__get__(args[0]), *args[1:], **kwargs)
    if isinstance(owner, CONTAINERS) and kind is not types.MethodType:
        return _container_method(function, owner, name, args, kwargs)
    is_slot = kind in (types.MethodWrapperType, types.WrapperDescriptorType)
    if is_slot and name == "__getattribute__":
        reads.stored(*(args if owner is None else (owner, *args)))
        return function(*args)
    if is_slot and name in ("__setattr__", "__delattr__"):
        note(Attribute(*(args if owner is None else (owner, *args))[:2]))
        return function(*args, **kwargs)
    if owner is not None and (present := used(owner)) is not owner:
        function = getattr(present, name)
    if scope and scope.site is not None:
        return purity.undoable(function, args, kwargs, functools.partial(applied, function, args, kwargs))
    return applied(function, args, kwargs)


def construct(kind: type, /, *args: Any, **kwargs: Any) -> Any:
    inherited(kind, "__new__")
    new: Any = kind.__new__
    instance = made(new(kind)) if new is object.__new__ else callee(new)(kind, *args, **kwargs)
    if (
        isinstance(instance, kind)
        and (initialise := inherited(type(instance), "__init__")) is not object.__init__
        and (result := callee(initialise)(instance, *args, **kwargs)) is not None
    ):
        raise TypeError(f"__init__() should return None, not {type(result).__name__!r}")
    return instance


def _initialized(function: Any, instance: Any, /, *args: Any, **kwargs: Any) -> None:
    """Runs the `__init__` that `dataclass` has written on a blank object, so that what it does can be followed."""
    later: list[Any] = []
    blank = type("Blank", (), {"__post_init__": lambda self, *given: later.append(given)})()
    factories = [x.default_factory for x in getattr(instance, "__dataclass_fields__", {}).values()]
    reads.walk([x for x in factories if callable(x) and x not in CONTAINERS], Depth.NAMED)
    function(blank, *args, **kwargs)
    parameters = getattr(instance, "__dataclass_params__", None)
    for name, value in vars(blank).items():
        callee(object.__setattr__ if parameters and parameters.frozen else setattr)(instance, name, value)
    for given in later:
        callee(callee(getattr)(instance, "__post_init__"))(*given)


def _without_source(function: types.FunctionType) -> Callable[..., Any]:
    """The constructors that `dataclass` and `namedtuple` write only store their arguments."""
    code = function.__code__
    if code.co_filename == "<string>" and str(function.__globals__.get("__name__")).startswith("namedtuple_"):
        return function
    if code.co_filename == "<string>" and code.co_qualname.startswith("__create_fn__") and code.co_name == "__init__":
        return functools.partial(_initialized, function)
    return functools.partial(_call, function)


def has_form(function: Any) -> bool:
    return id(function) in TABLE


def needs_no_hooks() -> bool:
    """Whether this is eager code in which every plain array holds its own values, so that nothing is to be noted."""
    scope = active.scope
    return scope is not None and scope.eager and not scope.trace.shadows


def callee(function: Any) -> Any:
    """What to call in place of a function."""
    kind = type(function)
    if id(function) in TABLE:
        return functools.partial(_call, function)
    if kind is types.FunctionType and not is_library(function.__globals__):
        if (scope := active.scope) and scope.trace.outside:
            scope.trace.outside.function(function)
        return twin(function) or _without_source(function)
    if load_forms(function.__module__ if isinstance(function, types.FunctionType | type) else kind.__module__):
        return callee(function)
    if kind is types.FunctionType and function.__code__ is _CONTEXT_MANAGER:
        return contextlib.contextmanager(callee(reads.reached(function, function.__wrapped__)))
    if kind is types.MethodType and type(inner := callee(function.__func__)) is types.FunctionType:
        return types.MethodType(inner, function.__self__)
    if kind is types.MethodType and getattr(inner, "func", None) is _initialized:
        return functools.partial(inner, function.__self__)
    if kind is types.MethodType and id(function.__func__) in TABLE:
        return functools.partial(_call, function.__func__, function.__self__)
    if kind is functools.partial:
        reads.items(function.keywords)
        return functools.partial(callee(function.func), *function.args, **function.keywords)
    if isinstance(function, type) and is_followed_class(function) and kind.__call__ is type.__call__:
        if types.FunctionType in (type(function.__init__), type(function.__new__)):  # type: ignore[misc]
            return functools.partial(construct, function)
    elif method := special(function, "__call__"):
        return method
    if id(function) in _IN_FRAME and outside() and function in (vars, dir, eval, exec):
        require_plain(f"A call of {function.__name__}")
        return functools.partial(reads.in_frame, function)
    if id(function) in _IN_FRAME or not callable(function):
        if function is not super:
            require_plain(f"A call of {getattr(function, '__name__', function)}")
        return function
    return functools.partial(_call, function)
