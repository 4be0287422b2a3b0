"""Tells a call of a solver on traced values from one on plain values, and makes the objects that solvers return."""

import dataclasses
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, NoReturn

from jitgrad.errors import TraceError, error
from jitgrad.errors.refusals import refused
from jitgrad.follow import followed, reads
from jitgrad.follow.calls import callee, follows, holds_traced
from jitgrad.libraries.forms import Original
from jitgrad.trace.operand import Function
from jitgrad.trace.scope import active, current

Arguments = dict[str, Any]  # of a call, by name, without the defaults

_MOST_MESSAGES = 4096


class _IsTraced(BaseException):
    """Ends SciPy's own run, once a function of the user's has used a traced value."""


def _is_function(x: Any) -> bool:
    return callable(x) and not isinstance(x, type)


def _holds_traced(x: Any) -> bool:
    if isinstance(x, dict | list | tuple):
        return any(map(_holds_traced, x.values() if isinstance(x, dict) else x))
    return holds_traced(x)


def _watched(x: Any) -> Any:
    """Only running a function tells whether it reads a traced value."""
    if type(x) in (list, tuple) and x and all(map(_is_function, x)):
        return list(map(_watched, callee(list)(x)))
    if not _is_function(x):
        reads.walk(x)
        return x
    reads.walk(getattr(x, "__dict__", None) if inspect.isfunction(x) else None)  # an event's options

    @functools.wraps(x, (*functools.WRAPPER_ASSIGNMENTS, "terminal", "direction"))
    def call(*args: Any, **kwargs: Any) -> Any:
        trace = current().trace
        effects, result = trace.effects, followed(x)(*args, **kwargs)
        if _holds_traced(result) or trace.effects != effects:  # eager code may only have branched on one
            raise _IsTraced
        return result

    return call


def solver(*originals: Any) -> Callable[[Function], Function]:
    """Registers `form(original, arguments)` for the calls of some solvers that involve traced values."""

    def register(form: Function) -> Function:
        def call(original: Original, /, *args: Any, **kwargs: Any) -> Any:
            if active.scope is None:
                return NotImplemented
            signature = inspect.signature(original)
            given = signature.bind(*args, **kwargs).arguments
            rest = next((name for name, x in signature.parameters.items() if x.kind is x.VAR_KEYWORD), "")
            given = given.pop(rest, {}) | given
            if not _holds_traced(given):
                try:
                    return original(**{name: x if name == "args" else _watched(x) for name, x in given.items()})
                except _IsTraced:
                    pass
            reads.walk([x for name, x in given.items() if name != "args" and not _is_function(x)])
            return form(original, given)

        follows(*originals, hooked=True)(call)
        return form

    return register


def extra_arguments(given: Arguments) -> tuple[Any, ...]:
    """Takes out `args`, which the closures then hold."""
    args = given.pop("args", ())
    return () if args is None else args if isinstance(args, tuple) else (args,)


def refuse(name: str, what: str, advice: str = "") -> NoReturn:
    raise error(TraceError, f"{name} with {what} is not supported on traced arrays" + (advice and f": {advice}"))


_messages: dict[str, int] = {"": 0}


def number_of(message: Any) -> int:
    """What a `Message` holds in place of a text."""
    return _messages.setdefault(str(message), len(_messages)) if len(_messages) < _MOST_MESSAGES else 0


@dataclasses.dataclass(eq=False, repr=False)
class Message:
    """What a solver says of its run. The text is known only once the program has run."""

    number: Any

    def __str__(self) -> str:
        return list(_messages)[int(self.number)]

    def __repr__(self) -> str:
        return repr(str(self))

    def __format__(self, specification: str) -> str:
        return format(str(self), specification)

    def __eq__(self, other: object) -> bool:
        return str(self) == other

    def __contains__(self, part: str) -> bool:
        return part in str(self)

    def __radd__(self, start: str) -> str:
        return start + str(self)

    def __add__(self, end: str) -> str:
        return str(self) + end


@dataclasses.dataclass(init=False, eq=False, repr=False)
class Result(types.SimpleNamespace):
    """Stands for one of SciPy's result objects. As a record it is a nest, so a compiled function may return it."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        failure = error(AttributeError, f"a traced result has no `{name}`, but only {', '.join(vars(self))}")
        refused(failure)
        raise failure

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)
