"""Dataclasses and namespaces as nests, with no registration by the user."""

import dataclasses
import functools
import types
from collections.abc import Iterator
from typing import Any

import optree

# jitgrad's own optree namespaces, so that the user's use of optree is left as it was.
NESTS, CALLS = "jitgrad", "jitgrad.compiled"


def is_record(value: Any) -> bool:
    kind = type(value)
    return hasattr(kind, "__dataclass_fields__") or kind is types.SimpleNamespace


def _fields(record: Any) -> dict[str, Any]:
    declared = [x.name for x in dataclasses.fields(record)] if dataclasses.is_dataclass(record) else []
    return {name: getattr(record, name) for name in declared if hasattr(record, name)} | getattr(record, "__dict__", {})


def _parts(record: Any) -> tuple[list[Any], tuple[str, ...], tuple[str, ...]]:
    fields = _fields(record)
    return list(fields.values()), tuple(fields), tuple(fields)


def _rebuilt(kind: Any, names: tuple[str, ...], values: Any) -> Any:
    """`__init__` is not run: it may check or convert values, and a gradient need pass no such check."""
    record = kind.__new__(kind)
    for name, value in zip(names, values):
        object.__setattr__(record, name, value)
    return record


@functools.cache
def _register(kind: type) -> None:
    for namespace in (NESTS, CALLS):
        try:
            optree.register_pytree_node(kind, _parts, functools.partial(_rebuilt, kind), namespace=namespace)
        except ValueError:  # another thread came first
            continue


def _leaves(record: Any, within: tuple[int, ...]) -> Iterator[Any]:
    if id(record) in within:
        raise RecursionError
    values: Any = list(_fields(record).values())
    for leaf in optree.tree_leaves(values):
        yield from _leaves(leaf, (*within, id(record))) if is_record(leaf) else [leaf]


def contents(record: Any) -> list[Any]:
    """The leaves that a record has as a nest. One that is an array or a Module itself, or holds itself, has none."""
    if hasattr(record, "__array__") or hasattr(record, "named_parameters"):
        return []
    kind: Any = type(record)
    _register(kind)
    try:
        return list(_leaves(record, ()))
    except RecursionError:
        return []
