"""A traced array that stands for another library's. It can be converted, and its subclasses can do more."""

import math
import operator
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NoReturn, Self

import numpy as np

from jitgrad.errors import TraceError, error, in_library, package_of
from jitgrad.interop.arguments import Live
from jitgrad.trace.advice import name_of
from jitgrad.trace.array import Array
from jitgrad.trace.inputs import host_array
from jitgrad.trace.kinds import FOREIGN
from jitgrad.trace.operand import Operand, replacing
from jitgrad.trace.scope import active

# The operators that some library does not take as the ufunc.
OPERATORS: dict[Any, Callable[..., Any]] = {np.multiply: operator.mul, np.power: operator.pow}

_SHARED = frozenset({"shape", "dtype", "ndim"})  # what every library means alike
_VIEWS = frozenset(
    {"values", "to_numpy", "numpy", "A", "A1", "T", "H", "mT", "real", "iloc", "loc", "reshape", "ravel"}
)
_VIEWS |= {"squeeze", "swapaxes", "transpose", "diagonal", "flatten"}
_ALIASES = (np.linalg.matmul, np.linalg.vecdot)
_RELAYS = ("jitgrad.interop", "jitgrad.trace.operand")
_ARRAY_CODE = ("jitgrad.nn", "jitgrad.optim", "jitgrad.linalg", "jitgrad.random", "jitgrad.trace")


def called_by_jitgrad() -> bool:
    """Whether the code at work is a layer, a loss or the like, which reads any input as NumPy's array."""
    frame: FrameType | None = sys._getframe(1)
    while frame and in_library(frame):
        module = frame.f_globals["__name__"]
        if module.startswith("jitgrad.") and not module.startswith(_RELAYS):
            return module.startswith(_ARRAY_CODE)
        frame = frame.f_back
    return False


def plain(nest: Any) -> Any:
    """The nest, with NumPy's meaning for each of its arrays."""

    def convert(x: Any) -> Any:
        return x._values() if isinstance(x, StandIn) else host_array(x) if FOREIGN[type(x)] else x

    return replacing(nest, object, convert)


def is_elementwise(function: Any) -> bool:
    return isinstance(function, np.ufunc) and function.signature is None


def of_ufunc(function: Any) -> bool:
    """Whether it is a ufunc, or a method or an alias of one, and so leaves the type of its result to its operands."""
    return isinstance(getattr(function, "__self__", function), np.ufunc) or function in _ALIASES


class StandIn(Array):
    """The public attributes of NumPy's arrays are replaced by those that `_attribute` gives."""

    __slots__ = ("_kind", "_viewed")
    _kind: type
    _viewed: bool  # whether another array may share its memory
    _CONVERSION = "np.asarray"

    def __init_subclass__(cls) -> None:
        FOREIGN[cls] = True

    @classmethod
    def _of(cls, source: Live, array: Array) -> Self:
        return cls._new(type(source.read()), array)

    @classmethod
    def _new(cls, kind: type, array: Array) -> Self:
        self = cls(array._read(), shared=array.shared)
        self._kind, self._viewed = kind, False
        return self

    def _around(self, values: Any) -> Any:
        """Other values of the same type. After a tape's block they are plain, and the result is the library's own."""
        return self._new(self._kind, values) if isinstance(values, Array) else self._restored(values)

    def _slice(self, array: Array, axis: int) -> Array:
        """What `scan` or `vmap` gives to its function."""
        return StandIn._new(self._kind, array)

    def _restored(self, values: np.ndarray) -> Any:
        self._refuse("use after a tape's block")

    def _matches(self, other: Any) -> bool:
        return True

    def _values(self) -> Any:
        """The same numbers with NumPy's meaning. A write to them would not reach this, so they refuse one."""
        return Array(self._read(), shared=True) if active.scope else self._concrete("A result", "", exact=False)

    def _refuse(self, use: str, reason: str = "is not supported") -> NoReturn:
        name = f"{package_of(self._kind)}.{self._kind.__name__}"
        advice = f"convert it first with {self._CONVERSION}, and write it as for a NumPy array"
        raise error(TraceError, f"{use} {reason} on a traced {name}: {advice}")

    def _call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], by_operator: bool) -> Any:
        """The result of a NumPy function or an operator that has this among its operands."""
        self._refuse(name_of(function))

    def _attribute(self, name: str) -> Any:
        if name == "size":
            return math.prod(self.shape)
        if not hasattr(self._kind, name):
            raise error(AttributeError, f"{self._kind.__name__} has no `{name}`")
        if callable(getattr(self._kind, name)):  # `hasattr` may ask for it
            return lambda *args, **kwargs: self._refuse(f".{name}()")
        self._refuse(f".{name}")

    def _item(self, key: Any) -> Any:
        self._refuse("indexing")

    def _items(self) -> Iterator[Any]:
        return map(self._item, range(len(self)))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._viewed |= name in _VIEWS
        return getattr(self._values(), name) if called_by_jitgrad() else self._attribute(name)

    def __getitem__(self, key: Any) -> Any:
        self._viewed = True
        return self._values()[key] if called_by_jitgrad() else self._item(key)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._values()) if called_by_jitgrad() else self._items()

    def __setitem__(self, key: Any, value: Any) -> None:
        self._refuse("assignment")

    def __copy__(self, memo: Any = None) -> Any:
        return self._around(self._values().copy())

    __deepcopy__ = __copy__

    def _replaced(self, value: Any) -> Any:
        if self._viewed:
            self._refuse("a change in place, after a part of it was taken,")
        return super()._replaced(value)


def _redirected(name: str) -> property:
    return property(lambda self: self.__getattr__(name))


FOREIGN[StandIn] = True
for _name in dir(Operand):
    if not _name.startswith("_") and _name not in _SHARED and _name not in Array.__slots__:
        setattr(StandIn, _name, _redirected(_name))
