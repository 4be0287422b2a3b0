"""The containers that a traced function is passed. It gets copies, and the caller's are changed after each call."""

from collections.abc import Iterator
from typing import Any

from jitgrad.follow.outside import Outside
from jitgrad.trace.array import Array
from jitgrad.trace.journal import MISSING, Attribute, Contents
from jitgrad.trace.nests import CATEGORIES, SPARSE, is_record, members

Path = tuple[Any, ...]  # into `(args, kwargs)`


def part(nest: Any, path: Path) -> Any:
    for key in path:
        nest = getattr(nest, key) if is_record(nest) else nest[key]
    return nest


def _refill(container: Any, contents: Any) -> None:
    Contents(container).set(contents)


def _assign(record: Any, name: str, value: Any) -> None:
    Attribute(record, name).set(value)


class Arguments:
    """`paths` leads, by the id of each copy and each traced array, to what it stands for."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], outside: Outside) -> None:
        self.paths: dict[int, Path] = {}
        self._containers: list[tuple[Any, dict[Any, Any]]] = []  # each with what it held at first
        pending: list[tuple[Path, Any]] = [((0,), args), ((1,), kwargs)]
        for path, value in pending:
            is_nest = value is not None and CATEGORIES[type(value)] not in (None, SPARSE)
            is_copy = is_nest and id(value) not in outside.objects
            if len(path) > 1 and (isinstance(value, Array) or is_copy):
                self.paths[id(value)] = path
            if is_copy:
                self._containers.append((value, dict(members(value))))
                pending += [((*path, key), x) for key, x in members(value).items()]

    def changes(self) -> Iterator[tuple[Any, ...]]:
        """The calls that change the caller's containers as the copies have changed."""
        for container, before in self._containers[2:]:
            now = members(container)
            keys = [key for key in before | now if before.get(key, MISSING) is not now.get(key, MISSING)]
            if is_record(container):
                yield from ((_assign, container, key, now.get(key, MISSING)) for key in keys)
            elif keys or list(before) != list(now):
                yield _refill, container, Contents(container).get()
