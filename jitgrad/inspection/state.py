"""Puts Variables back after a run that was only a trial."""

from collections.abc import Callable, Iterable

from jitgrad.trace.variable import Variable


def saved(variables: Iterable[Variable]) -> Callable[[], None]:
    """A function that gives the Variables the values that they have now."""
    copies = [(x._storage, x._storage.read()) for x in variables]

    def restore() -> None:
        for storage, value in copies:
            storage.write(value)

    return restore
