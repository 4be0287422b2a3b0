"""The entry of a function whose traces have effects. The output of such a trace is an outcome: see `Recording`."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from jitgrad.backends.interface import Entry, Executable
from jitgrad.compiled.inputs import KEYWORD, Input, read


def applied(outcome: Any, is_on_host: bool, call: Any, leaves: Sequence[Any] = ()) -> Any:
    """The function's own output, after its effects."""
    effects, output, results = outcome
    effects.apply(results if is_on_host else [np.asarray(x)[()] for x in results], call, leaves)
    return output


def _with_effects(enter: Entry, inputs: Sequence[Input], is_on_host: bool) -> Entry:
    def entry(args: Any, kwargs: Any) -> Any:
        if inputs:
            if (values := read(inputs)) is None:
                return NotImplemented
            kwargs = {**kwargs, KEYWORD: tuple(values)}
        outcome = enter(args, kwargs)
        return outcome if outcome is NotImplemented else applied(outcome, is_on_host, (args, kwargs))

    return entry


def entry(executable: Executable, paths: Sequence[tuple[Sequence[Input] | None, Any]]) -> Entry:
    """Each path comes after its inputs, or after None if it has no effects. The same inputs share an entry."""
    groups: dict[Hashable, tuple[Sequence[Input] | None, list[Any]]] = {}
    for inputs, path in paths:
        groups.setdefault(None if inputs is None else tuple(x.key for x in inputs), (inputs, []))[1].append(path)
    entries = [
        executable.entry(own)
        if inputs is None
        else _with_effects(executable.entry(own), inputs, not executable.IS_ASYNCHRONOUS)
        for inputs, own in groups.values()
    ]
    return Executable.entry(entries) if entries[1:] else entries[0]
