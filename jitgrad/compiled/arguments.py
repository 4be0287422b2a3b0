"""The containers that a traced function is passed."""

import warnings
from collections.abc import Callable
from typing import Any

from jitgrad.errors import TraceError, error, user_line
from jitgrad.trace.inputs import subscripts
from jitgrad.trace.nests import CATEGORIES, is_record, members


def _everything_in(nest: Any) -> dict[int, Any]:
    """The containers and leaves of a nest, by identity. The nest may hold itself."""
    found, pending = {}, [nest]
    for value in pending:
        if id(value) not in found:
            found[id(value)] = value
            pending += members(value).values() if CATEGORIES[type(value)] else ()
    return found


class Arguments:
    """A traced function gets copies of the containers that it is passed, so a change never reaches the caller."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], flatten: Callable[[Any], Any]) -> None:
        self._flatten = flatten
        self._nests = {f"argument {name!r}": x for name, x in (*enumerate(args), *kwargs.items())}
        self._before = {name: self._entries(x) for name, x in self._nests.items()}

    def _entries(self, nest: Any) -> dict[Any, Any]:
        leaves, structure = self._flatten(nest)
        return dict(zip(structure.paths(), leaves))

    def verify(self, output: Any) -> None:
        """A change is harmless if the function returns the container, or all that is in it."""
        returned = set(_everything_in(output))
        for name, nest in self._nests.items():
            before, now = self._before[name], self._entries(nest)
            changed = [path for path, x in now.items() if before.get(path) is not x]
            if not changed or id(nest) in returned or (len(now) > 1 and returned.issuperset(map(id, now.values()))):
                continue
            path = changed[0]
            place = name + subscripts(path)
            message = f"the function sets {place}, which its caller never sees: return the container, or use a Variable"
            if is_record(nest) or (path in before and not getattr(before[path], "shape", ())):
                raise error(TraceError, message)
            warnings.warn_explicit(message, RuntimeWarning, *user_line())
