"""What the functions of `scipy.linalg` share: their way to take arguments."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.errors import TraceError, error
from jitgrad.follow.calls import follows, holds_traced, used
from jitgrad.libraries.forms import expect
from jitgrad.libraries.linalg.numpy_forms import on_zeros
from jitgrad.trace.array import as_array
from jitgrad.trace.eager import recorded
from jitgrad.trace.inputs import flatten
from jitgrad.trace.operand import Function, Operand

_HINTS = ("overwrite_", "lwork", "blocksize")  # of memory and speed, which change no result


def _require_finite(arguments: Any) -> None:
    for x in flatten(arguments)[0]:
        if isinstance(x, Operand | np.ndarray) and x.dtype.kind in "fc":
            expect(np.isfinite(as_array(x)), "array must not contain infs or NaNs")


def form_of(original: Callable[..., Any], is_empty_trivial: bool = True) -> Callable[[Function], Function]:
    """Registers a form, which gets the options that were given, by the names that SciPy has for them."""
    signature = inspect.signature(original)

    def register(function: Function) -> Function:
        names = inspect.signature(function).parameters

        @recorded
        def traced(**given: Any) -> Any:
            if given.pop("check_finite", False):
                _require_finite([x for name, x in given.items() if not name.startswith("subset_")])
            return function(**given)

        @follows(original)
        def form(_: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not holds_traced((*args, *kwargs.values())):
                return NotImplemented
            bound = signature.bind(*map(used, args), **{name: used(x) for name, x in kwargs.items()})
            if is_empty_trivial and 0 in getattr(bound.args[0], "shape", ()):
                return on_zeros(original, bound.args, bound.kwargs)
            given = {name: x for name, x in bound.arguments.items() if not name.startswith(_HINTS)}
            for name in given.keys() - {*names, "check_finite"}:
                if given.pop(name) is not signature.parameters[name].default:
                    raise unsupported(original.__name__, name)
            if "check_finite" in signature.parameters:
                given.setdefault("check_finite", signature.parameters["check_finite"].default)
            return traced(**given)

        return function

    return register


def unsupported(function: str, option: str) -> Exception:
    return error(TraceError, f"scipy.linalg.{function} does not support this {option}= on traced arrays")
