"""Nests for the objects that models take and return, such as the outputs and caches of `transformers`."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass
from typing import Any

from jitgrad.trace.inputs import is_array
from jitgrad.trace.nests import Structure, take_apart


@dataclasses.dataclass(init=False, repr=False, eq=False)
class Record:
    """Stands for an object that holds tensors. It has the object's attributes, with arrays, and none of its methods."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={x!r}' for name, x in vars(self).items())})"

    def __reduce__(self) -> Any:
        return _record, (_ORIGINALS[type(self)], vars(self))


class Output(Record):
    """Stands for a dataclass that is also a dict. Its fields that are not None are read by key or position too."""

    def keys(self) -> list[str]:
        return [name for name, x in vars(self).items() if x is not None]

    def values(self) -> tuple[Any, ...]:
        return tuple(x for x in vars(self).values() if x is not None)

    to_tuple = values

    def items(self) -> list[tuple[str, Any]]:
        return list(zip(self.keys(), self.values()))

    def get(self, key: str, default: Any = None) -> Any:
        return dict(self.items()).get(key, default)

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __getitem__(self, key: Any) -> Any:
        return dict(self.items())[key] if isinstance(key, str) else self.values()[key]


_ORIGINALS: dict[type, type] = {}


@functools.cache
def _stand_in(kind: type) -> type:
    made = type(kind.__name__, (Output if issubclass(kind, Mapping) else Record,), {"__module__": __name__})
    _ORIGINALS[made] = kind
    return made


def _record(kind: type, fields: dict[str, Any]) -> Record:
    record = _stand_in(kind)()
    vars(record).update(fields)
    return record


def _opened(nest: Any) -> tuple[list[Any], Structure]:
    leaves: list[Any] = []
    return leaves, take_apart(nest, leaves, lambda x: type(x) is not list, True)


def _mapped(function: Callable[[Any], Any], nest: Any) -> Any:
    leaves, structure = _opened(nest)
    return structure.unflatten(map(function, leaves))


def _with_records(x: Any, within: tuple[int, ...] = ()) -> Any:
    if is_array(x) or callable(x) or isinstance(x, Record) or id(x) in within:
        return x
    inner = functools.partial(_mapped, functools.partial(_with_records, within=(*within, id(x))))
    if isinstance(x, Mapping) and not is_dataclass(x):
        return inner(dict(x))
    declared = {field.name: getattr(x, field.name) for field in dataclasses.fields(x)} if is_dataclass(x) else {}
    fields = inner(declared | getattr(x, "__dict__", {}))
    return _record(type(x), fields) if any(isinstance(y, Record) or is_array(y) for y in _opened(fields)[0]) else x


def flatten(nest: Any) -> tuple[list[Any], Structure]:
    """The leaves and the structure, in which each object that holds arrays is a `Record`."""
    leaves: list[Any] = []
    nest = _mapped(_with_records, nest)
    return leaves, take_apart(nest, leaves, lambda x: not isinstance(x, list | Record), True)


def _original(x: Any) -> Any:
    if not isinstance(x, Record):
        return x
    kind: Any = _ORIGINALS[type(x)]
    made = kind.__new__(kind)
    for name, value in restored(vars(x)).items():
        object.__setattr__(made, name, value)
        if isinstance(x, Output) and value is not None:
            made[name] = value
    return made


def restored(nest: Any) -> Any:
    """The nest, with each `Record` as an object of the class that it stands for."""
    return _mapped(_original, nest)
