"""The foreign arguments of a compiled call.

Their types select a trace, but their labels do not: a trace notes what it has asked about them, and serves any call
that gives the same answers. So the batches of one table share a trace, although each has its own index.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from jitgrad.trace.kinds import FOREIGN

MARK = "<foreign types>"  # a keyword that is added to the call, and that the function never sees


class _Call(threading.local):
    def __init__(self) -> None:
        self.leaves: dict[int, weakref.ref[Any]] = {}  # the foreign ones, by position
        self.assumptions: list[LabelTest] = []  # of the trace in progress


call = _Call()


class LabelTest:
    """Something about the arguments' labels that a trace needs to be true."""

    __slots__ = ("_test",)
    __name__ = "table"  # a warning of many traces says that `table.labels` changed

    def __init__(self, test: Callable[[], bool]) -> None:
        self._test = test

    @property
    def labels(self) -> bool:
        """Whether it is true of the call in progress."""
        return bool(self._test())


class Live(NamedTuple):
    """A foreign value, or its labels. If it comes from an argument, each call reads its own."""

    read: Callable[[], Any]
    varies: bool

    @classmethod
    def constant(cls, value: Any) -> "Live":
        return cls(lambda: value, False)

    @classmethod
    def argument(cls, position: int) -> "Live":
        return cls(lambda: call.leaves[position](), True)

    def then(self, function: Callable[[Any], Any]) -> "Live":
        return Live(lambda: function(self.read()), True) if self.varies else Live.constant(function(self.read()))

    def fixed(self) -> Any:
        """The labels, which later calls must then have too."""
        labels = self.read()
        self.equals(Live.constant(labels))
        return labels

    def equals(self, other: "Live") -> bool:
        if self is other:
            return True
        answer = self.read().equals(other.read())
        if self.varies or other.varies:
            call.assumptions.append(LabelTest(lambda: self.read().equals(other.read()) == answer))
        return answer


def marked(flatten: Callable[[Any], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], Any]:
    """A call's leaves and structure. If some are foreign, one more leaf at the end names their types."""
    leaves, structure = flatten((args, kwargs))
    foreign = {i: x for i, x in enumerate(leaves) if FOREIGN[type(x)]}
    if not foreign:
        return leaves, structure
    call.leaves = {i: _reference(x) for i, x in foreign.items()}
    types = ", ".join(f"{i}: {type(x).__module__}.{type(x).__qualname__}" for i, x in foreign.items())
    return flatten((args, {**kwargs, MARK: types}))


def _reference(value: Any) -> Any:
    """The caller keeps its arguments alive for as long as they are read."""
    return weakref.ref(value) if type(value).__weakrefoffset__ else lambda: value
