"""Follows the Python inside SciPy, from a call that has a traced value.

Its twins have hooks of their own. These take SciPy's modules to be constant, so they add no guards for names, and they
follow the calls that a user's twin would leave to SciPy.
"""

import functools
import types
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from scipy._lib import _array_api

from jitgrad.follow import calls, hooks, reads
from jitgrad.follow.calls import follows, follows_special, holds_traced, used
from jitgrad.follow.twins import is_followed_class, twin
from jitgrad.follow.walk import Depth
from jitgrad.libraries.forms import Original
from jitgrad.trace.journal import made
from jitgrad.trace.libraries import load_forms
from jitgrad.trace.operand import Function, Operand

# The derivative of a solver's steps is not that of its solution.
_SOLVERS = ("scipy.optimize._optimize", "scipy.optimize._min", "scipy.sparse", "scipy.integrate._ivp")

_REPLACEMENTS: dict[int, Callable[..., Any]] = {}
_ENTRIES: set[int] = set()
OWN_HOOKS: dict[tuple[str, ...], types.ModuleType] = {}  # for the functions whose full names start so


def replaces(*originals: Any) -> Callable[[Function], Function]:
    """Registers what SciPy's code calls in place of some functions, as `form(original, *args, **kwargs)`.

    None stands for a function that this version of SciPy lacks.
    """

    def register(form: Function) -> Function:
        _REPLACEMENTS.update({id(x): functools.partial(form, x) for x in originals if x is not None})
        return form

    return register


def _module(x: Any) -> str:
    return str(getattr(x, "__module__", ""))


def _is_of_scipy(x: Any) -> bool:
    return _module(x).startswith("scipy.") and not _module(x).startswith(_SOLVERS)


def as_written(function: Any) -> Callable[..., Any]:
    """The twin of one of SciPy's functions, whether it has a replacement or not."""
    name = f"{function.__module__}.{function.__qualname__}"
    return twin(function, next((x for starts, x in OWN_HOOKS.items() if name.startswith(starts)), _HOOKS)) or function


def _construct(kind: type, /, *args: Any, **kwargs: Any) -> Any:
    new: Any = kind.__new__
    instance = made(new(kind) if new is object.__new__ else callee(new)(kind, *args, **kwargs))
    callee(type(instance).__init__)(instance, *args, **kwargs)
    return instance


def _written(function: Any) -> Callable[..., Any] | None:
    """What follows one of SciPy's functions, or the constructor of a class."""
    if type(function) is types.FunctionType:
        return as_written(function)
    if not issubclass(function, tuple) and _is_of_scipy(function.__init__):
        return functools.partial(_construct, function)
    return None


def _if_traced(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    form = _written(function) if _is_traced((args, kwargs)) else None
    return (form or hooks.callee(function))(*args, **kwargs)


def _of_numpy(function: Any, /, *args: Any, device: Any = None, **kwargs: Any) -> Any:
    return hooks.callee(function)(*args, **kwargs)


def callee(function: Any) -> Any:
    """What SciPy's code calls in place of a function."""
    if replacement := _REPLACEMENTS.get(id(function)):
        return replacement
    if type(function) is types.MethodType and function.__name__.startswith("_parse_args"):
        return function  # SciPy writes these as text, and they only name their arguments
    if type(function) is types.MethodType and _is_of_scipy(function.__func__):
        return functools.partial(callee(function.__func__), function.__self__)
    if type(function) is functools.partial:
        return functools.partial(callee(function.func), *function.args, **function.keywords)
    if type(function) is np.vectorize:
        function = np.vectorize(callee(function.pyfunc), function.otypes, excluded=function.excluded)
    elif _module(function) == "numpy" and not isinstance(function, type):
        return functools.partial(_of_numpy, function)
    elif _module(function).startswith("scipy.") and (
        type(function) is types.FunctionType or isinstance(function, type)
    ):
        load_forms(_module(function))
        if _module(function).startswith("scipy.stats.") and (form := _written(function)):
            return form  # a formula may fill an array that it has made from plain values
        if id(function) in _ENTRIES or (_is_of_scipy(function) and not calls.has_form(function)):
            return functools.partial(_if_traced, function)
    return hooks.callee(function)


def attribute(owner: Any, name: str) -> Any:
    if type(owner) is types.ModuleType:
        return getattr(owner, name)
    if name == "setflags" and isinstance(owner, Operand):  # SciPy protects the arrays that its objects keep
        return lambda write: None
    if _is_of_scipy(type(owner)) and not is_followed_class(type(owner)):
        shared = getattr(type(owner), name, None)
        if type(shared) is property:
            return callee(shared.fget)(owner)
        if type(shared) is functools.cached_property:
            return callee(shared.func)(owner)
        if type(shared) is types.FunctionType and name not in getattr(owner, "__dict__", ()):
            return getattr(owner, name)
    return hooks.attribute(owner, name)


def item(owner: Any, key: Any) -> Any:
    method = getattr(type(owner), "__getitem__", None)
    if type(method) is types.FunctionType and _is_of_scipy(method) and not calls.library_form(owner, "__getitem__"):
        return callee(method)(owner, key)
    return hooks.item(owner, key)


def with_hooks(**own: Any) -> types.ModuleType:
    """The hooks for SciPy's code, with some replaced."""
    module = types.ModuleType(hooks.__name__)
    vars(module).update(vars(hooks), callee=callee, attribute=attribute, item=item, named=lambda name: None)
    vars(module).update(own)
    return module


_HOOKS = with_hooks()


def _is_traced(x: Any, depth: int = 3) -> bool:
    """Whether a value is traced, or is one of SciPy's objects with traced parameters."""
    if type(x) in (tuple, dict) or (type(x) is list and x and _is_of_scipy(type(x[0]))):
        return any(_is_traced(y, depth) for y in (x.values() if type(x) is dict else x))
    if depth and any(map(_is_of_scipy, type(x).__mro__)):
        methods = [y for kind in filter(is_followed_class, type(x).__mro__) for y in vars(kind).values()]
        cells = [z for y in methods if type(y) is types.FunctionType for z in y.__closure__ or ()]
        slots = [getattr(x, name, None) for name in getattr(x, "__slots__", ())]
        held = *getattr(x, "__dict__", {}).values(), *slots, *(y.cell_contents for y in cells if y != types.CellType())
        return _is_traced(held, depth - 1)
    return holds_traced(x)


def _entered(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    if not _is_traced((args, kwargs)):
        return NotImplemented
    with np.errstate(all="ignore"):  # plain arrays have elements here that SciPy would have left out
        form = _REPLACEMENTS.get(id(original)) or _written(original)
        return used(form(*args, **kwargs)) if form else NotImplemented


def follow(functions: Iterable[Any]) -> None:
    """Has the user's calls of some functions followed, if they have a traced value."""
    functions = [x for x in functions if x is not None]
    _ENTRIES.update(map(id, functions))
    follows(*functions, hooked=True)(_entered)


def follow_names(package: types.ModuleType, names: str) -> None:
    """As `follow`, for those of the functions so named that this version of SciPy has."""
    follow(getattr(package, name, None) for name in names.split())


def follow_methods(kind: type, names: Iterable[str]) -> None:
    """As `follow`, for those of the methods so named that a class defines."""
    methods = {x: getattr(kind, x) for x in names if type(vars(kind).get(x)) in (types.FunctionType, staticmethod)}
    follow(methods.values())
    for name in filter(lambda name: name.startswith("__"), methods):
        follows_special(kind, name)(functools.partial(_special, name))


def _special(name: str, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    return calls.callee(getattr(x, name))(*args, **kwargs)


def array(x: Any) -> Any:
    """`np.asarray(x)`. If that is plain its values are guarded, as the caller has no hooks and may compute on it."""
    x = used(hooks.callee(np.asarray)(x))
    reads.walk(x, Depth.DATA)
    return x[()] if type(x) is np.ndarray and not x.shape else x  # a scalar becomes a constant, which can be folded


@replaces(_array_api.array_namespace)
def _namespace(original: Original, *arrays: Any) -> Any:
    return np


@replaces(_array_api.np_compat.asarray)
def _as_array(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    return _of_numpy(np.asarray, *args, **kwargs)


@replaces(warnings.warn)
def _silent(original: Original, /, *args: Any, **kwargs: Any) -> None:
    """A warning under a traced test would keep its branch from being merged."""
