"""`np.errstate` in followed code. Where it says "raise", the user's own arithmetic gets run-time checks."""

import contextlib
import copy
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jitgrad.errors import in_library
from jitgrad.trace.array import Array, as_array
from jitgrad.trace.functions.numbers import raise_if
from jitgrad.trace.operand import dispatch
from jitgrad.trace.scope import active, current, setting

_WORDS = {"divide": "divide by zero", "over": "overflow", "under": "underflow", "invalid": "invalid value"}
_WITH_POLES = frozenset({np.log, np.log2, np.log10, np.log1p, np.arctanh})  # which never overflow
_VANISHING = frozenset({np.multiply, np.divide, np.reciprocal, np.square, np.power, np.exp, np.exp2})
_DIVIDING = frozenset({np.floor_divide, np.remainder, np.fmod})
# Besides the ufuncs, with the number of arrays that each takes.
_REDUCING = {**dict.fromkeys((np.sum, np.prod, np.mean, np.var, np.std, np.cumsum, np.cumprod), 1), np.dot: 2}
# The modules that only hand a call on. Any other library code may compute values that it then discards.
_HOOKS = ("access", "calls", "eager", "errstate", "operators", "purity", "reads", "table.functions")
_HANDING = frozenset({"jitgrad.trace.operand", *(f"jitgrad.follow.{name}" for name in _HOOKS)})


def _is_users_call() -> bool:
    frame: Any = sys._getframe()
    while frame.f_globals.get("__name__") in _HANDING:
        frame = frame.f_back
    return not in_library(frame)


def _faults(function: Any, operands: list[Any], y: Any) -> Iterator[tuple[str, Any]]:
    """Each kind of fault that the function can meet, and where it does."""

    def throughout(test: Callable[[Any], Any]) -> Any:
        is_elementwise = isinstance(function, np.ufunc) and function.signature is None
        return functools.reduce(operator.and_, [test(x) if is_elementwise else test(x).all() for x in operands])

    if y.dtype.kind not in "fc":
        yield from [("divide", operands[1] == 0)] if function in _DIVIDING else ()
        return
    finite, nonzero = throughout(np.isfinite), throughout(lambda x: x != 0)
    is_pole = np.True_ if function in _WITH_POLES else ~nonzero & isinstance(function, np.ufunc)
    yield "divide", np.isinf(y) & finite & is_pole
    yield "over", np.isinf(y) & finite & ~is_pole
    if function in _VANISHING:
        yield "under", (abs(y) < np.finfo(y.dtype).tiny) & finite & nonzero
    yield "invalid", np.isnan(y) & throughout(lambda x: x == x)


def _checked(kinds: set[str], function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with setting(current().trace, checked=None):
        y = dispatch(function, args, kwargs)
        is_numpys = isinstance(function, np.ufunc) and getattr(np, function.__name__, None) is function
        count = function.nin if is_numpys else _REDUCING.get(function, 0)
        if 0 < count <= len(args) and type(y) is Array and _is_users_call():
            for kind, where in _faults(function, list(map(as_array, args[:count])), y):
                if kind in kinds and np.geterr().get(kind) == "raise":
                    raise_if(where.any(), FloatingPointError, f"{_WORDS[kind]} encountered in {function.__name__}")
    return y


@contextlib.contextmanager
def _checking(state: np.errstate, kinds: set[str]) -> Iterator[None]:
    trace = current().trace
    kinds = kinds.union(trace.checked.args[0] if trace.checked else ())
    with copy.copy(state), setting(trace, checked=functools.partial(_checked, kinds)):
        yield


def errstate(state: np.errstate) -> Any:
    """The block or decorator to use in its place. Settings from outside the trace may differ in a later call."""
    own = np.errstate(all="ignore")(state(np.geterr))()
    kinds = {kind for kind, action in own.items() if action == "raise"}
    return _checking(state, kinds) if kinds and active.scope else state
