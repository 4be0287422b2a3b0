"""What the transforms of functions share."""

import contextlib
import functools
import inspect
import pkgutil
import threading
import types
from collections.abc import Callable
from typing import Any

from jitgrad.errors import error
from jitgrad.trace.operand import Function

_sending = threading.local()


class Wrapper:
    """A function made from another. It is copied or pickled as its `_recipe`, the call that makes it again."""

    _recipe: tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]
    __qualname__: str

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)  # type: ignore[arg-type]

    def __reduce__(self) -> tuple[Any, ...]:
        if _named(self.__module__, getattr(self, "__qualname__", "")) is not self:
            return _remade, self._recipe
        _sending.carrier = None  # a function that names itself comes here again, while its first carrier is half sent
        return _restored, (self._carrier,)

    @property
    def _carrier(self) -> Any:
        """A decorator takes the name by which pickle would find the inner function, and cloudpickle cannot send a
        script's objects by name. Both can send this function: the one by its name, and the other with the recipe."""
        carrier = getattr(_sending, "carrier", None)
        if carrier is None or carrier.recipe is not self._recipe:
            carrier = _sending.carrier = lambda: None
            carrier.__module__, carrier.__qualname__ = self.__module__, f"{getattr(self, '__qualname__', '')}._carrier"
            vars(carrier)["recipe"] = self._recipe
        return carrier


def _remade(make: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return make(*args, **options)


def _named(module: str, name: str) -> Any:
    with contextlib.suppress(AttributeError, ImportError, ValueError):
        return pkgutil.resolve_name(f"{module}:{name}")


def _restored(carrier: Any) -> Any:
    wrapper = _named(carrier.__module__, carrier.__qualname__.removesuffix("._carrier"))
    return wrapper if getattr(wrapper, "_recipe", None) is carrier.recipe else _remade(*carrier.recipe)


class Transformed(Wrapper, functools.partial[Any]):
    """What a transform returns. A copy transforms a copy of a Module, where a closure would share it."""

    __wrapped__: Any

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        is_method = isinstance(inspect.unwrap(self), types.FunctionType)
        return super().__get__(instance if is_method else None)

    def __repr__(self) -> str:
        return f"<{self._recipe[0].__name__} of {self.__wrapped__!r}>"


def require_function(function: Any, name: str) -> None:
    if not callable(function):
        advice = f"write jg.{name}(f)(x), not jg.{name}(f(x))"
        raise error(TypeError, f"{name} takes a function, not {type(function).__name__}: {advice}")


def transform(make: Function) -> Function:
    """Marks a function that takes a function first, and returns another."""

    @functools.wraps(make)
    def apply(function: Any, *args: Any, **options: Any) -> Any:
        require_function(function, make.__name__)
        transformed = Transformed(make(function, *args, **options))  # as a `partial`, it adds no frame to a call
        transformed._recipe = apply, (function, *args), options
        return functools.update_wrapper(transformed, function, updated=())

    return apply  # type: ignore[return-value]
