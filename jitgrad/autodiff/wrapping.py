"""What the transforms of functions share."""

import functools
import types
from collections.abc import Callable
from typing import Any

from jitgrad.errors import error
from jitgrad.trace.operand import Function


class Transformed:
    """A transform of a Module or another object. A copy transforms a copy of that, where a closure would share it."""

    def __init__(self, call: Callable[..., Any], recipe: tuple[Any, ...]) -> None:
        functools.update_wrapper(self, recipe[1][0], updated=())
        self.call, self._recipe = call, recipe

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _remade, self._recipe


def _remade(transform: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return transform(*args, **options)


def require_function(function: Any, name: str) -> None:
    if not callable(function):
        advice = f"write jg.{name}(f)(x), not jg.{name}(f(x))"
        raise error(TypeError, f"{name} takes a function, not {type(function).__name__}: {advice}")


def transform(make: Function) -> Function:
    """Marks a function that takes a function first, and returns another."""

    @functools.wraps(make)
    def apply(function: Any, *args: Any, **options: Any) -> Any:
        require_function(function, make.__name__)
        call = make(function, *args, **options)
        return call if type(function) is types.FunctionType else Transformed(call, (apply, (function, *args), options))

    return apply  # type: ignore[return-value]
