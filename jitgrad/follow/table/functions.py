"""Any function or method of NumPy's, given what its own protocols would miss.

Those are lists that hold traced values, traced values where NumPy does not look for them, and plain arrays that are
written to. A function that has no traced form is followed, if it is written in Python.
"""

import collections
import contextlib
import functools
import inspect
import types
from typing import Any

import numpy as np

from jitgrad.errors import TraceError, package_of
from jitgrad.follow import shadows
from jitgrad.follow.access import iterated, store_item
from jitgrad.follow.calls import (
    DIRECT,
    applied,
    callee,
    construct,
    follows,
    follows_kind,
    follows_special,
    holds_traced,
    on_subclasses,
    used,
)
from jitgrad.follow.errstate import errstate
from jitgrad.follow.operators import IN_PLACE
from jitgrad.follow.reads import reached
from jitgrad.follow.table import assertions, tables
from jitgrad.follow.twins import is_library, twin
from jitgrad.trace.advice import is_explained, unsupported
from jitgrad.trace.array import Array, as_array, carries_gradient
from jitgrad.trace.kinds import is_subclassed
from jitgrad.trace.libraries import load_forms
from jitgrad.trace.operand import CHANGING, FUNCTIONS, Operand, dispatch
from jitgrad.trace.scope import active

_DISPATCHER = type(np.sum)
_ABSENT = inspect.signature(np.sum).parameters["keepdims"].default  # which NumPy's own functions pass to each other
_CHANGING_METHODS = frozenset({"fill", "sort", "put", "partition", "resize", "setfield", "__setitem__"})
_CHANGING_METHODS |= {f"__i{name}__" for name in IN_PLACE}
# Their first argument is a list of arrays, and not an array written as a list.
_JOINING = frozenset(
    {np.concatenate, np.stack, np.hstack, np.vstack, np.dstack, np.column_stack, np.block, np.select, np.lexsort}
    | {np.linalg.multi_dot}
)
# A traced integer is data to these. To others that NumPy does not hand over, it is a size or an axis.
_OF_INTEGERS = frozenset({np.take, np.full, np.full_like})
# Their first argument is a shape.
_SHAPED: Any = frozenset([np.zeros, np.ones, np.empty, np.full, np.indices, np.broadcast_shapes])
# The methods that are the function of the same name, with the array first.
_AS_FUNCTIONS = frozenset(
    {"all", "any", "argmax", "argmin", "choose", "clip", "cumprod", "cumsum", "dot", "max", "mean", "min", "prod"}
    | {"put", "repeat", "round", "searchsorted", "std", "sum", "take", "trace", "var"}
)
_DECORATED = (np.errstate()(id).__code__, contextlib.ContextDecorator()(id).__code__)
METHODS_WITH_OUT = {id(method): name for name, method in vars(Operand).items() if name in _AS_FUNCTIONS}


def _are_sizes(x: Any) -> bool:
    """Whether all that is traced in a value is single integers."""
    if isinstance(x, list | tuple):
        return all(map(_are_sizes, x))
    return not isinstance(x, Operand) or (not x.shape and x.dtype.kind in "iu")


def _stacked(x: Any) -> Any:
    return callee(np.array)(x) if isinstance(x, list | tuple | np.ndarray) and holds_traced(x) else x


@functools.cache
def _position_of_out(function: Any) -> int:
    if isinstance(function, np.ufunc):
        return function.nin
    if function is np.dot:
        return 2
    try:
        parameter = (parameters := inspect.signature(function).parameters).get("out")
    except ValueError:
        return -1
    return list(parameters).index("out") if parameter and parameter.kind is parameter.POSITIONAL_OR_KEYWORD else -1


def _into(function: Any, out: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    given = out if isinstance(out, tuple) else (out,)
    is_traced = holds_traced((*args, *kwargs.values(), *given))
    targets = [shadows.writable(x, is_traced) if isinstance(x, np.ndarray) else x for x in given]
    if not any(isinstance(x, Operand) for x in targets):
        return applied(function, args, {**kwargs, "out": out})
    where = kwargs.pop("where", True) if isinstance(function, np.ufunc) else True
    results = callee(function)(*args, **kwargs)
    results = list(results) if len(given) > 1 else [results]
    for i, target in enumerate(targets):
        if target is not None:
            np.copyto(target, used(results[i]), where=used(where))
            results[i] = given[i]
    return tuple(results) if len(given) > 1 else results[0]


def _followed(original: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs NumPy's own Python. What that cannot do with traced values is none of the user's business."""
    if type(function) is not types.FunctionType or is_explained(original) or not (found := twin(function)):
        return NotImplemented
    try:
        return found(*args, **kwargs)
    except (TraceError, AttributeError) as failure:
        if (module := str(getattr(original, "__module__", ""))).startswith("numpy.polynomial") or "._" not in module:
            raise unsupported(original) from failure
        raise


@follows_kind(_DISPATCHER, np.ufunc)
def numpy_function(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if active.scope is None:
        return NotImplemented
    if 0 <= (position := _position_of_out(function)) < len(args):
        if not isinstance(function, np.ufunc):
            kwargs |= dict(zip(list(inspect.signature(function).parameters)[position:], args[position:]))
        else:
            kwargs["out"] = (*args[position:], None)[: function.nout]
        args = args[:position]
    if kwargs:
        kwargs = {name: x for name, x in kwargs.items() if x is not _ABSENT}
    if args and type(args[0]) is collections.deque:
        args = list(iterated(args[0])), *args[1:]
    if kwargs and (out := kwargs.pop("out", None)) is not None:
        return _into(function, out, args, kwargs)
    if function in CHANGING or function.__name__ == "at":
        if args and isinstance(args[0], np.ndarray):
            args = shadows.writable(args[0], holds_traced((*args, *kwargs.values()))), *args[1:]
        if args and isinstance(args[0], Operand) and function in FUNCTIONS:
            return applied(function, args, kwargs)
    elif type(function) is np.ufunc and not kwargs and DIRECT.issuperset(map(type, args)):
        return function(*args)
    if not holds_traced(args) and not (kwargs and holds_traced(list(kwargs.values()))):
        return applied(function, args, kwargs)
    if any(map(is_subclassed, args)):
        return on_subclasses(function, args, kwargs)
    return _traced(function, list(map(used, args)), {name: used(x) for name, x in kwargs.items()})


def _traced(function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    kwargs.pop("casting", None)  # which can only forbid a call
    load_forms(getattr(function, "__module__", None))
    if isinstance(getattr(function, "__self__", function), np.ufunc):
        return function(*map(_stacked, args), **kwargs)
    if args and function not in _JOINING and function not in _SHAPED:
        args = [x if i and (function is np.choose or _are_sizes(x)) else _stacked(x) for i, x in enumerate(args)]
    if function in _JOINING and function in FUNCTIONS and args and not any(isinstance(x, Operand) for x in args[0]):
        return dispatch(function, tuple(args), kwargs)
    if function not in FUNCTIONS:
        if (result := _followed(function, inspect.unwrap(function), *args, **kwargs)) is not NotImplemented:
            return result
    elif not (args and (isinstance(args[0], Operand) or function in _JOINING)):
        data = (*args[function in _SHAPED :], *kwargs.values())
        if not _are_sizes(data) or (function in _OF_INTEGERS and holds_traced(data)):
            kwargs.pop("like", None)
            args[:1] = [np.asarray(x) if type(x) is list and function not in _SHAPED else x for x in args[:1]]
            return dispatch(function, tuple(args), kwargs)
    return applied(function, args, kwargs)


@follows(np.nan_to_num)
def _without_nan(original: Any, x: Any, copy: bool = True, *args: Any, **kwargs: Any) -> Any:
    result = numpy_function(original, x, True, *args, **kwargs)
    if copy or not (isinstance(x, np.ndarray | Array) and x.shape):
        return result
    store_item(x, ..., result)
    return x


def _wraps_users(function: types.FunctionType) -> bool:
    """Whether it is what `np.errstate`, or another context manager, makes of a function that it decorates."""
    return function.__code__ in _DECORATED and not is_library(getattr(function.__wrapped__, "__globals__", {}))  # type: ignore[attr-defined]


@follows_kind(types.FunctionType)
def _python_function(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if assertions.is_assertion(function):
        return assertions.checked(function, *args, **kwargs)
    if package_of(function) == "pandas":
        return tables.called(function, *args, **kwargs)
    if _wraps_users(function):
        if isinstance(state := inspect.getclosurevars(function).nonlocals.get("self"), np.errstate):
            return errstate(state)(callee(reached(function, function.__wrapped__)))(*args, **kwargs)
        return (twin(function) or function)(*args, **kwargs)
    if package_of(function) != "numpy" or _are_sizes((used(args), used(list(kwargs.values())))):
        return numpy_function(function, *args, **kwargs) if function is np.full else NotImplemented
    if function in FUNCTIONS:
        return numpy_function(function, *args, **kwargs)
    return _followed(function, function, *args, **kwargs)


@follows_kind(types.BuiltinMethodType, types.MethodWrapperType)
def _plain_method(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    owner, name = method.__self__, method.__name__
    if type(owner) is np.ufunc:
        return numpy_function(method, *args, **kwargs)
    if type(owner) is list and name == "sort":
        return callee(list.sort)(owner, *args, **kwargs)
    if not isinstance(owner, np.ndarray | np.generic):
        return NotImplemented
    if name == "view":
        return method(*args, **kwargs)
    if name in _AS_FUNCTIONS and (name == "put" or "out" in kwargs or len(args) > 1 or holds_traced(args)):
        return _as_function(name, np.asarray(owner) if name == "put" else owner, args, kwargs)
    if name in _CHANGING_METHODS and isinstance(owner, np.ndarray):
        target = shadows.writable(owner, holds_traced(args))
        result = applied(method if target is owner else getattr(target, name), args, kwargs)
        return owner if result is target else result
    if is_subclassed(owner) and holds_traced((owner, *args)):
        return on_subclasses(getattr(np.ndarray, name), (owner, *args), kwargs)
    if type(method) is types.MethodWrapperType and holds_traced(args) and hasattr(Operand, name):
        return getattr(shadows.promoted(np.asarray(owner)), name)(*map(used, args))
    return NotImplemented


def _as_function(name: str, owner: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if name == "clip":
        kwargs, args = dict(zip(("min", "max", "out"), args)) | kwargs, ()
        args = kwargs.pop("min", None), kwargs.pop("max", None)
    return numpy_function(getattr(np, name), owner, *args, **kwargs)


@follows_kind(types.MethodType)
def _python_method(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    owner, function = method.__self__, method.__func__
    if type(owner) is Array:
        if ("out" in kwargs or len(args) > 1) and (name := METHODS_WITH_OUT.get(id(function))):
            return _as_function(name, owner, args, kwargs)
    elif package_of(function) == "pandas":
        return tables.called(method, *args, **kwargs)
    elif package_of(function) == "numpy" and holds_traced(
        (*args, *kwargs.values(), *getattr(owner, "__dict__", {}).values())
    ):
        return _followed(type(owner), function, owner, *args, **kwargs)
    return NotImplemented


_SERIES = tuple(getattr(np.polynomial, x) for x in ("Polynomial", "Chebyshev", "Legendre", "Hermite", "HermiteE"))
_POLYNOMIALS = (np.poly1d, np.polynomial.Laguerre, *_SERIES)


@follows(*_POLYNOMIALS)
def _polynomial(original: type, *args: Any, **kwargs: Any) -> Any:
    if not holds_traced((*args, *kwargs.values())):
        return NotImplemented
    if original is np.poly1d:
        return _poly1d(*args, **kwargs)
    return construct(original, *args, **kwargs)


def _poly1d(c_or_r: Any, r: bool = False, variable: Any = None) -> Any:
    """NumPy would drop leading zeros, and with them their gradients."""
    c = as_array(used(c_or_r))
    if r or c.ndim > 1 or not carries_gradient(c.node):
        return construct(np.poly1d, c_or_r, r, variable)
    result = construct(np.poly1d, [1], r, variable)
    result._coeffs = np.atleast_1d(c)
    return result


@follows_kind(*_POLYNOMIALS)
def _evaluated(polynomial: Any, x: Any) -> Any:
    return callee(polynomial.__call__)(x)


@follows_kind(types.MethodDescriptorType, types.WrapperDescriptorType)
def _unbound_method(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    if method.__objclass__ is not np.ndarray or not args:
        return NotImplemented
    owner = args[0] if is_subclassed(args[0]) else used(args[0])
    bound = getattr(owner, method.__name__) if isinstance(owner, Operand) else method.__get__(owner)
    return callee(bound)(*args[1:], **kwargs)


follows_special(type(np.r_).__base__, "__getitem__")(lambda joiner, key: callee(joiner.__getitem__)(key))  # type: ignore[arg-type]
