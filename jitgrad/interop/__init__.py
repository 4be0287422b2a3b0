"""Other libraries' arrays, which keep their own meaning while they are traced.

`s.std()` of a pandas Series and `A * B` of two matrices are not what NumPy's arrays give. So such a value is traced as
a stand-in, which does as its library does or raises. `standin` refuses everything but conversion, and `tables`,
`matrices` and `tensors` add what they can match. `arguments` ties a compiled trace to the labels that it has used.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.errors import TraceError, error, package_of
from jitgrad.interop.arguments import MARK, Live, call
from jitgrad.interop.matrices import Matrix
from jitgrad.interop.standin import OPERATORS, StandIn, called_by_jitgrad, plain
from jitgrad.interop.tables import Table
from jitgrad.interop.tensors import Tensor
from jitgrad.trace.array import Array, lift
from jitgrad.trace.kinds import FOREIGN
from jitgrad.trace.operand import BY_OPERATOR, IN_PLACE, Operand, dispatch, implements, mixed, plain_value, replacing
from jitgrad.trace.scope import active

_STAND_INS: dict[tuple[str, str], type[StandIn]] = {
    ("pandas", "Series"): Table,
    ("pandas", "DataFrame"): Table,
    ("numpy", "matrix"): Matrix,
    ("torch", "Tensor"): Tensor,
}


def stand_in(source: Live, array: Array) -> StandIn:
    """The traced `array`, with the meaning of the foreign value that `source` reads."""
    names = ((package_of(base), base.__name__) for base in type(source.read()).__mro__)
    return next((_STAND_INS[name] for name in names if name in _STAND_INS), StandIn)._of(source, array)


def unmarked(structure: Any, leaves: list[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments for a new trace of a call that `marked` took apart, from its traced leaves."""
    call.assumptions = []
    args, kwargs = structure.unflatten(leaves)
    if MARK in kwargs:
        leaves = [stand_in(Live.argument(i), x) if i in call.leaves else x for i, x in enumerate(leaves)]
        args, kwargs = structure.unflatten(leaves)
        del kwargs[MARK]
    return args, kwargs


def like(value: Any, array: Array, without: int | None = None) -> Array:
    """The traced `array`, with the meaning of `value`, or of its slices along the axis `without`."""
    if not FOREIGN[type(value)]:
        return array
    whole = value if isinstance(value, StandIn) else stand_in(Live.constant(value), array)
    if without is not None:
        return whole._slice(array, without)
    return whole._around(array) if whole is value else whole


def require_alike(first: Any, second: Any, name: str) -> None:
    """Code that is traced once for both values has to mean the same for each."""
    if FOREIGN[type(first)] or FOREIGN[type(second)]:
        a, b = (like(x, Array(lift(x))) for x in (first, second))
        if not (isinstance(a, StandIn) and type(a) is type(b) and a._matches(b)):
            raise error(TraceError, f"{name} changes its type of array, or its labels: make it a NumPy array")


def _untraced(x: Operand) -> Any:
    return x._restored(plain_value(x)) if isinstance(x, StandIn) else plain_value(x)


@implements(mixed)
def _mixed(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if kwargs is IN_PLACE:  # NumPy calls the ufunc, and only pandas wraps what that has written
        value = _mixed(function, args, {})
        target = args[0]._replaced(value)
        return value if isinstance(value, Table) and isinstance(target, Array) else target
    by_operator = kwargs is BY_OPERATOR
    if called_by_jitgrad():
        args, kwargs = plain((args, kwargs))
        return dispatch(function, args, kwargs)
    if active.scope is None:
        args, kwargs = replacing((args, kwargs), Operand, _untraced)
        return (OPERATORS.get(function, function) if by_operator else function)(*args, **kwargs)
    if getattr(function, "__name__", "") in _CONVERTING:
        return dispatch(function, *plain((args, kwargs)))
    found: list[Any] = []

    def traced(x: Any) -> Any:
        if FOREIGN[type(x)]:
            found.append(x := x if isinstance(x, StandIn) else like(x, Array(lift(x), shared=True)))
        return x

    args, kwargs = replacing((args, kwargs), object, traced)
    if not found:  # it was given as `like=`
        return dispatch(function, args, kwargs)
    if len({type(x) for x in found}) > 1:
        raise error(TraceError, "arrays of two other libraries cannot meet while traced: make one a NumPy array")
    return found[0]._call(function, args, kwargs, by_operator)


# What reads any array-like as NumPy's own array. A stand-in indexes itself, so here it can only be the key.
_CONVERTING = {x.__name__ for x in (np.array, np.asarray, np.shape, np.ndim, np.size, np.copyto)}
_CONVERTING |= {"getitem", "setitem"}
