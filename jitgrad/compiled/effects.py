"""What a function did while it was traced, besides recording: a program would not do it again."""

import collections
import gc
import operator
import types
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.errors import TraceError, error, user_line
from jitgrad.trace.array import Array
from jitgrad.trace.guards import VALUES, Guard, Reach
from jitgrad.trace.inputs import contents, subscripts
from jitgrad.trace.nests import CATEGORIES, Structure, is_record, members, take_apart

_MODES = ("training", "trainable")  # jitgrad reads these on the user's behalf
_MOST_SEARCHED = 10_000


def _flatten(value: Any) -> tuple[list[Any], Structure]:
    """Opens lists of numbers too, and no record."""
    leaves: list[Any] = []
    return leaves, take_apart(value, leaves, is_record, False)


def _everything_in(nest: Any) -> dict[int, Any]:
    """The containers and leaves of a nest, by identity. The nest may hold itself."""
    found, pending = {}, [nest]
    for value in pending:
        if id(value) not in found:
            found[id(value)] = value
            pending += members(value).values() if CATEGORIES[type(value)] else ()
    return found


def _as_data(value: Any) -> Any:
    """A form that compares by value, or None unless the value is made of numbers, strings and plain arrays."""
    try:
        leaves, structure = _flatten(value)
    except RecursionError:
        return None
    if not all(isinstance(x, (*VALUES, np.ndarray)) for x in leaves):
        return None
    return structure, [(x.shape, x.dtype, x.tobytes()) if isinstance(x, np.ndarray) else repr(x) for x in leaves]


def _state_of(value: Any) -> Any:
    """`_as_data` of a value, or else of an object's attributes."""
    if is_record(value):
        return _as_data(contents(value))
    return _as_data(value) or _as_data(getattr(value, "__dict__", None) or value)


def _matters(guard: Guard, reach: Reach) -> bool:
    """Whether a guard that no longer holds is of data that the next call could read."""
    owner = guard.owner
    if guard.kind == "bytes":
        return True
    if guard.kind == "length":
        items = list(owner.items() if isinstance(owner, dict) else enumerate(owner))[guard.expected :]
        if reach.is_attributes(owner):
            items = [(name, x) for name, x in items if reach.names(str(name))]
        return len(owner) < guard.expected or any(_as_data(x) for _, x in items)
    if guard.kind == "attribute" and type(owner).__module__.startswith("jitgrad.") and guard.key not in _MODES:
        return False
    try:
        now = (getattr if guard.kind == "attribute" else operator.getitem)(owner, guard.key)
    except (AttributeError, LookupError, ValueError):
        return True
    before, after = _state_of(guard.expected), _state_of(now)
    if before and after:
        return before != after
    return reach.reaches(now)  # as when two buffers change places; what is new may hold this trace's own arrays


def changed_data(start: Reach) -> str | None:
    """The name of outside data that has changed since the walk, and that the code uses."""
    changed = (x for x in start.without_logs(start.guards) if not x.holds() and _matters(x, start))
    return next(map(start.label, changed), None)


def keeps_traced(before: list[Guard], after: list[Guard]) -> bool:
    """Whether the function left a traced array in place of an outside value, as `self.state = self.state + x` does.

    If it reads the array on a second trace, that is an error, where the program would restart from the first value.
    """
    same = {(id(x.owner), x.key): x.holds() for x in before if x.kind in ("attribute", "item")}
    return any(
        isinstance(leaf, Array)
        for guard in after
        if not same.get((id(guard.owner), guard.key), guard.kind != "attribute")  # a new item is only a log
        for leaf in _flatten(guard.expected)[0]
    )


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


def require_no_hidden_arrays(outputs: list[Any], start: Reach) -> None:
    """An object that the function made is returned as it is, so a traced array in it would never get a value."""
    for output in outputs:
        pending = collections.deque([] if isinstance(output, Array) else [output])
        seen: set[int] = set()
        while pending and len(seen) < _MOST_SEARCHED:
            value = pending.popleft()
            if isinstance(value, Array) and not value.scope.eager:
                message = f"the function returns a {type(output).__name__} that holds a traced array"
                advice = "return arrays in a dict, list, tuple or dataclass"
                raise error(TraceError, f"{message}: {advice}\n  made at {value.node.line}")
            if id(value) in seen or start.reaches(value) or isinstance(value, type | types.ModuleType | Array):
                continue
            seen.add(id(value))
            pending += value.__closure__ or () if isinstance(value, types.FunctionType) else gc.get_referents(value)
