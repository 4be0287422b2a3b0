"""Any function or method of NumPy's, given what its own protocols would miss.

Those are lists that hold traced values, traced values where NumPy does not look for them, and plain arrays that are
written to. A function that has no traced form is followed, if it is written in Python.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.errors import TraceError
from jitgrad.follow import shadows
from jitgrad.follow.calls import DIRECT, applied, callee, construct, follows, follows_kind, holds_traced, used
from jitgrad.follow.twins import twin
from jitgrad.trace.advice import is_explained, unsupported
from jitgrad.trace.array import Array
from jitgrad.trace.operand import FUNCTIONS, Operand, dispatch
from jitgrad.trace.scope import active

_DISPATCHER = type(np.sum)
# These change their first argument.
_CHANGING = frozenset({np.copyto, np.put, np.put_along_axis, np.fill_diagonal, np.place, np.putmask})
_CHANGING_METHODS = frozenset({"fill", "sort", "put", "partition", "resize", "setfield"})
# Their first argument is a list of arrays, and not an array written as a list.
_JOINING = frozenset(
    {np.concatenate, np.stack, np.hstack, np.vstack, np.dstack, np.column_stack, np.block, np.select, np.lexsort}
    | {np.linalg.multi_dot}
)
# A traced integer is data to these. To others that NumPy does not hand over, it is a size or an axis.
_OF_INTEGERS = frozenset({np.take, np.full, np.full_like})
_SHAPED = frozenset({np.zeros, np.ones, np.empty, np.full, np.indices, np.broadcast_shapes})  # by their first argument
# The methods that are the function of the same name, with the array first.
_AS_FUNCTIONS = frozenset(
    {"all", "any", "argmax", "argmin", "choose", "clip", "cumprod", "cumsum", "dot", "max", "mean", "min", "prod"}
    | {"put", "repeat", "round", "searchsorted", "std", "sum", "take", "trace", "var"}
)
_METHOD_NAMES = {id(method): name for name, method in vars(Operand).items() if name in _AS_FUNCTIONS}


def _are_sizes(x: Any) -> bool:
    """Whether all that is traced in a value is single integers."""
    if isinstance(x, list | tuple):
        return all(map(_are_sizes, x))
    return not isinstance(x, Operand) or (not x.shape and x.dtype.kind in "iu")


def _stacked(x: Any) -> Any:
    return dispatch(np.array, (x,), {}) if isinstance(x, list | tuple) and holds_traced(x) else x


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
    targets = [shadows.writable(x, is_traced) if type(x) is np.ndarray else x for x in given]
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
def _function(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if active.scope is None:
        return NotImplemented
    if 0 <= (position := _position_of_out(function)) < len(args):
        if not isinstance(function, np.ufunc):
            kwargs |= dict(zip(list(inspect.signature(function).parameters)[position:], args[position:]))
        kwargs["out"] = args[position:] if len(args) - position > 1 and type(function) is np.ufunc else args[position]
        args = args[:position]
    if kwargs and (out := kwargs.pop("out", None)) is not None:
        return _into(function, out, args, kwargs)
    if function in _CHANGING or function.__name__ == "at":
        if args and type(args[0]) is np.ndarray:
            args = shadows.writable(args[0], holds_traced((*args, *kwargs.values()))), *args[1:]
        if args and isinstance(args[0], Operand) and function in FUNCTIONS:
            return applied(function, args, kwargs)
    elif type(function) is np.ufunc and not kwargs and DIRECT.issuperset(map(type, args)):
        return function(*args)
    if not holds_traced(args) and not (kwargs and holds_traced(list(kwargs.values()))):
        return applied(function, args, kwargs)
    return _traced(function, list(map(used, args)), {name: used(x) for name, x in kwargs.items()})


def _traced(function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if isinstance(getattr(function, "__self__", function), np.ufunc):
        return function(*map(_stacked, args), **kwargs)
    if args and function not in _JOINING and function not in _SHAPED:
        args[0] = _stacked(args[0])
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


def _is_numpys(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).partition(".")[0] == "numpy"


@follows_kind(types.FunctionType)
def _python_function(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not _is_numpys(function) or _are_sizes((used(args), used(list(kwargs.values())))):
        return _function(function, *args, **kwargs) if function is np.full else NotImplemented
    if function in FUNCTIONS:
        return _function(function, *args, **kwargs)
    return _followed(function, function, *args, **kwargs)


@follows_kind(types.BuiltinMethodType)
def _plain_method(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    owner, name = method.__self__, method.__name__
    if type(owner) is np.ufunc:
        return _function(method, *args, **kwargs)
    if type(owner) is not np.ndarray and not isinstance(owner, np.generic):
        return NotImplemented
    if name in _AS_FUNCTIONS:
        return _as_function(name, owner, args, kwargs)
    if name in _CHANGING_METHODS and type(owner) is np.ndarray:
        return applied(getattr(shadows.writable(owner, holds_traced(args)), name), args, kwargs)
    return NotImplemented


def _as_function(name: str, owner: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if name == "clip":
        kwargs, args = dict(zip(("min", "max", "out"), args)) | kwargs, ()
        args = kwargs.pop("min", None), kwargs.pop("max", None)
    return _function(getattr(np, name), owner, *args, **kwargs)


@follows_kind(types.MethodType)
def _python_method(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    owner, function = method.__self__, method.__func__
    if type(owner) is Array:
        if "out" in kwargs and (name := _METHOD_NAMES.get(id(function))):
            return _as_function(name, owner, args, kwargs)
    elif _is_numpys(function) and holds_traced((*args, *kwargs.values(), *getattr(owner, "__dict__", {}).values())):
        return _followed(type(owner), function, owner, *args, **kwargs)
    return NotImplemented


_SERIES = tuple(getattr(np.polynomial, x) for x in ("Polynomial", "Chebyshev", "Legendre", "Hermite", "HermiteE"))
_POLYNOMIALS = (np.poly1d, np.polynomial.Laguerre, *_SERIES)


@follows(*_POLYNOMIALS)
def _polynomial(original: type, *args: Any, **kwargs: Any) -> Any:
    if not holds_traced((*args, *kwargs.values())):
        return NotImplemented
    return construct(original, *args, **kwargs)


@follows_kind(*_POLYNOMIALS)
def _evaluated(polynomial: Any, x: Any) -> Any:
    return callee(polynomial.__call__)(x)


def _unbound(name: str) -> Callable[..., Any]:
    return lambda original, owner, *args: callee(getattr(owner, name))(*args)


for _name in _AS_FUNCTIONS | _CHANGING_METHODS:
    follows(getattr(np.ndarray, _name))(_unbound(_name))
