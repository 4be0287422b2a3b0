"""Warns once of a function that is traced again and again for one reason."""

import collections
import itertools
import reprlib
import warnings
from typing import Any, NamedTuple

from jitgrad.backends.interface import Dynamic, Static
from jitgrad.errors import Line, user_line
from jitgrad.graph.node import describe
from jitgrad.inspection.names import Names, argument_name, function_name
from jitgrad.inspection.units import printable

# Full and short batches of training, validation and test sets, each in two modes, stay under this for any one cause.
MOST_RETRACES = 8

Key = tuple[Any, ...]  # the structure of the arguments, and then what selects a trace for each leaf


class _Cause(NamedTuple):
    subject: str
    change: str
    advice: str


def _shown(parameter: Dynamic | Static) -> str:
    if isinstance(parameter, Static):
        return reprlib.repr(parameter.value)
    return "a Python float" if parameter.kind is float else describe(parameter.shape, parameter.dtype)


def _advice(parameter: Dynamic | Static, needed_at: Line | None) -> str:
    because = f"Python needs the size as a plain number at {needed_at}, so " if needed_at else ""
    if isinstance(parameter, Dynamic):
        return f"{because}pad it to a few fixed shapes, and keep one dtype"
    if type(parameter.value) is int:
        return f"{because}pass a NumPy scalar such as np.int64(n), unless it sets a shape"
    return "such an argument selects a trace, so reuse one object, and pass what changes as arrays"


def _by_arguments(old_key: Key, old: Names, key: Key, new: Names, needed_at: Line | None) -> list[_Cause]:
    if old_key[0] == key[0]:
        pairs = enumerate(zip(old.parameters, new.parameters))
        return [
            _Cause(f"the argument `{new.leaf(i)}`", f"changed from {_shown(a)} to {_shown(b)}", _advice(b, needed_at))
            for i, (a, b) in pairs
            if old_key[i + 1] != key[i + 1]
        ]
    odd = min({*old.structure.paths()} ^ {*new.structure.paths()}, key=repr, default=None)
    subject = f"the argument `{argument_name(new.function, odd[:2])}`" if odd else "an argument"
    return [_Cause(subject, "changed its structure", "keep the same keys and lengths, or stack a list into one array")]


def _by_guards(old: Names) -> list[_Cause]:
    failed = itertools.islice((x for x in old.guards if not x.holds()), 3)
    advice = "pass it as an argument, or keep it in a Variable"
    return [
        _Cause(f"`{name}`, which it reads from outside,", "changed", advice)
        for name in dict.fromkeys(map(old.guard, failed))
    ]


class Retracing:
    """Counts one function's traces by what set each apart from the most similar of the recent ones."""

    def __init__(self) -> None:
        self._counts: collections.Counter[str] = collections.Counter()
        self._recent: collections.deque[tuple[Key, Names]] = collections.deque(maxlen=4)
        self._warned = False

    def note(self, key: Key, names: Names, spoiled: Names | None, needed_at: Line | None) -> None:
        """Takes note of a new trace. `spoiled` is the last for the same arguments, whose guards no longer hold."""
        if self._warned:
            return
        if spoiled:
            causes = _by_guards(spoiled)
        else:
            causes = min(
                (_by_arguments(*x, key, names, needed_at) for x in reversed(self._recent)), key=len, default=[]
            )
            self._recent.append((key, names))
        self._count(names, causes)

    def _count(self, names: Names, causes: list[_Cause]) -> None:
        self._counts.update(cause.subject for cause in causes)
        if often := [x for x in causes if self._counts[x.subject] >= MOST_RETRACES][:3]:
            self._warned = True
            self._recent.clear()
            changes = ", and ".join(f"{x.subject} {x.change}" for x in often)
            count = f"`{function_name(names.function)}` has been traced again {MOST_RETRACES} times"
            message = printable(f"{count}, now as {changes}: {often[0].advice}")
            warnings.warn_explicit(message, RuntimeWarning, *user_line())
