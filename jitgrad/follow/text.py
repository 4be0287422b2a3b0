"""Text that shows traced values, which is not made until it is needed.

If it is only printed or stored, it is made after each call, from that call's values. Any other use takes the values at
hand, and the trace holds only for those.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jitgrad.errors import TraceError, error
from jitgrad.follow import reads, shadows
from jitgrad.follow.outside import outside
from jitgrad.follow.snapshots import require_one_type
from jitgrad.follow.twins import is_followed_class
from jitgrad.trace.array import Array, lift
from jitgrad.trace.assumptions import pinned
from jitgrad.trace.operand import Operand
from jitgrad.trace.scope import current

_NESTS = (list, tuple, dict)
_CONVERSIONS: dict[int, Callable[[Any], str]] = {ord("s"): str, ord("r"): repr, ord("a"): ascii}


class Deferred(NamedTuple):
    """A call to make once its arguments have values."""

    function: Callable[..., Any]
    args: tuple[Any, ...]


class Shown(NamedTuple):
    """An object's text, as it was at some moment."""

    informal: str
    formal: str

    def __str__(self) -> str:
        return self.informal

    def __repr__(self) -> str:
        return self.formal

    def __format__(self, specification: str) -> str:
        return format(self.informal, specification)


def _value(x: Any) -> Any:
    if type(x) is Deferred:
        return x.function(*map(_value, x.args))
    if type(x) in _NESTS:
        return dict(map(_value, x.items())) if type(x) is dict else type(x)(map(_value, x))
    if not isinstance(x, Array) or (value := pinned(x._read(), may_vary=True)) is None:
        return x
    return value.item() if x.weak else value[()]


class Text:
    """Stands for a str. The hooks hand the str itself to all code but that of output."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self.call = Deferred(function, frozen(args))
        current().trace.outside.notes[Text] = True

    def __str__(self) -> str:
        return str(_value(self.call))

    __class__: Any = property(lambda self: str)

    def __getattr__(self, name: str) -> Any:
        return getattr(str(self), name)

    def __add__(self, other: Any) -> Any:
        return Text(operator.add, self, other) if isinstance(other, str) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        return Text(operator.add, other, self) if isinstance(other, str) else NotImplemented


def _forced(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(str(self), name)(*map(made_now, args))


for _name in ("repr", "format", "hash", "eq", "ne", "lt", "le", "gt", "ge", "len", "iter", "getitem", "contains"):
    setattr(Text, f"__{_name}__", _forced(f"__{_name}__"))


def made_now(x: Any) -> Any:
    return str(x) if type(x) is Text else x


def is_pending(x: Any, above: tuple[int, ...] = ()) -> bool:
    """Whether a value's text depends on traced values."""
    if type(x) in _NESTS:
        return id(x) not in above and any(
            is_pending(y, (*above, id(x))) for y in (x.values() if type(x) is dict else x)
        )
    return type(x) is Text or isinstance(shadows.present(x), Operand)


def frozen(x: Any) -> Any:
    """What shows, after a call, as a value does at this moment."""
    kind = type(x)
    if kind is Text:
        return x.call
    if kind in _NESTS:
        reads.items(x)
        return {key: frozen(item) for key, item in x.items()} if kind is dict else kind(map(frozen, x))
    if isinstance(present := shadows.present(x), Operand):
        require_one_type(present)
        return Array(lift(present), present.weak)
    reads.walk(x)
    if is_followed_class(kind) and not isinstance(x, int | float | str | type | Warning):
        return Shown(str(x), repr(x))
    return x.copy() if isinstance(x, np.ndarray | set) else x


def require_values(x: Any) -> None:
    """The body of a `scan`, a `cond` or a `vmap` has none to show after the call."""
    scope = current()
    while scope.parent and scope.site is not None:
        scope = scope.parent
    if scope.parent and is_pending(x):
        message = (
            "the body of jg.scan, jg.cond or vmap has no values to show: return them, or use Python's loop or `if`"
        )
        raise error(TraceError, message)


def exists() -> bool:
    """Whether the trace has made any."""
    return bool((found := outside()) and Text in found.notes)


def _formatted(value: Any, conversion: int, specification: str) -> str:
    return format(_CONVERSIONS[conversion](value) if conversion in _CONVERSIONS else value, specification)


def formatted(value: Any, conversion: int, specification: Any) -> Any:
    """A field of an f-string."""
    if (text := deferred(_formatted, value, conversion, specification)) is not NotImplemented:
        return text
    reads.walk(value)
    return _formatted(shadows.present(value), conversion, specification)


def _joined(*parts: str) -> str:
    return "".join(parts)


def joined(*parts: Any) -> Any:
    """An f-string."""
    return Text(_joined, *parts) if Text in map(type, parts) else "".join(parts)


def of_method(method: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`deferred`, for a call that may be of `str.format` or `str.join`."""
    if type(getattr(method, "__self__", None)) is not str or method.__name__ not in ("format", "join"):
        return NotImplemented
    return deferred(_with_keywords, method.__self__, method.__name__, args, kwargs)


def _with_keywords(owner: str, name: str, args: Any, kwargs: dict[str, Any]) -> str:
    return str(getattr(owner, name)(*args, **kwargs))


def deferred(function: Callable[..., str], *args: Any) -> Any:
    """The text that a function makes, or NotImplemented if it can be made at once."""
    return Text(function, *args) if outside() and is_pending(args) else NotImplemented
