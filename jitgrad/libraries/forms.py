"""What the forms of a library's functions share: when they run, and how they take and check their arguments."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.errors import TraceError, error
from jitgrad.follow.calls import follows, holds_traced, used
from jitgrad.trace.advice import mismatched
from jitgrad.trace.array import as_array, carries_gradient, check, lift
from jitgrad.trace.operand import Function, Operand

Original = Callable[..., Any]  # the library's own function, which a form stands for


def form_of(*originals: Any) -> Callable[[Function], Function]:
    """Registers array code that stands for some functions whenever an argument is traced."""

    def register(function: Function) -> Function:
        @follows(*originals)
        def form(original: Original, /, *args: Any, **kwargs: Any) -> Any:
            if not holds_traced((*args, *kwargs.values())):
                return NotImplemented
            if refusal := mismatched(original, function, args, kwargs):
                raise refusal
            return function(*map(used, args), **{name: used(x) for name, x in kwargs.items()})

        return function

    return register


def data(x: Any, dtype: Any = None) -> Any:
    """A copy of any array-like. One with nothing traced in it stays plain, so that work on it is done only once."""
    copy = as_array(x).copy() if holds_traced(x) else np.array(x)
    return copy if dtype is None else copy.astype(dtype)


def inexact(x: Any) -> Any:
    """As `data`, with integers and bools as float64."""
    x = data(x)
    return x if x.dtype.kind in "fc" else x.astype(np.float64)


def is_differentiated(x: Any) -> bool:
    """Whether a gradient may be asked for through an array-like."""
    return holds_traced(x) and carries_gradient(lift(used(x)))


def ratio(a: Any, b: Any) -> Any:
    """`a / b`, but zero where `b` is, as when two knots coincide."""
    return np.where(b == 0, 0, a / np.where(b == 0, 1, b))


def expect(condition: Any, message: str) -> None:
    """Raises ValueError, now or at run time, unless the condition holds everywhere."""
    if isinstance(condition, Operand):
        check(as_array(~condition.all()), as_array(0), ValueError, message)
    elif not np.all(condition):
        raise error(ValueError, message)


def unsupported_option(function: str, **option: Any) -> TraceError:
    ((name, value),) = option.items()
    return error(TraceError, f"{function} with {name}={value!r} is not supported on traced arrays: use jg.callback")
