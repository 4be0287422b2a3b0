"""The entry of a function whose traces have effects. The output of such a trace is an outcome: see `Recording`."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from jitgrad.backends.interface import Entry, Executable
from jitgrad.compiled.inputs import KEYWORD, read
from jitgrad.compiled.recording import Recording

_LEAVES = frozenset({np.ndarray, float, int, bool, np.float64, np.float32})  # a call of these alone is flat already


def applied(outcome: Any, is_on_host: bool, call: Any, leaves: Sequence[Any], arguments: Sequence[Any] = ()) -> Any:
    """The function's own output, after its effects."""
    effects, output, results = outcome
    effects.apply(results if is_on_host else [np.asarray(x)[()] for x in results], call, leaves, arguments)
    return output


def _with_effects(enter: Entry, found: Recording, is_on_host: bool, flatten: Callable[[Any], Any]) -> Entry:
    inputs, writes = found.inputs, (found.effects and found.effects.writes) or None

    def entry(args: Any, kwargs: Any) -> Any:
        values: Any = ()
        if inputs and (values := read(inputs)) is None:
            return NotImplemented
        leaves = args
        if writes is not None:
            if kwargs or not _LEAVES.issuperset(map(type, args)):
                leaves = flatten((args, kwargs))[0]
            if not writes.admits(leaves, values):
                return NotImplemented
        outcome = enter(args, {**kwargs, KEYWORD: tuple(values)} if inputs else kwargs)
        return outcome if outcome is NotImplemented else applied(outcome, is_on_host, (args, kwargs), leaves)

    return entry


def entry(executable: Executable, paths: Sequence[tuple[Recording, Any]], flatten: Callable[[Any], Any]) -> Entry:
    """Each path comes after its recording. Those whose calls need the same work beforehand share an entry."""
    groups: dict[Hashable, tuple[Recording, list[Any]]] = {}
    for found, path in paths:
        key = found.effects and (found.effects.writes or None, *(x.key for x in found.inputs))
        groups.setdefault(key, (found, []))[1].append(path)
    entries = [
        _with_effects(executable.entry(own), found, not executable.IS_ASYNCHRONOUS, flatten)
        if found.effects
        else executable.entry(own)
        for found, own in groups.values()
    ]
    return Executable.entry(entries) if entries[1:] else entries[0]
