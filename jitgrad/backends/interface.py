"""What a compiled function asks of a backend."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from jitgrad.graph.node import Shape, describe
from jitgrad.limits import allocating, readable
from jitgrad.lower.program import Program
from jitgrad.trace.guards import Guard


class Dynamic(NamedTuple):
    """An argument whose value is read at run time."""

    kind: type  # of the array, or of the Python float or NumPy scalar
    shape: Shape
    dtype: np.dtype


class Static(NamedTuple):
    """An argument that was fixed by the trace."""

    value: Any


class Executable:
    """A Program that is ready to run."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.nbytes = 0  # that it holds, apart from its workspace

    def run(self, *arguments: Any) -> Sequence[Any]:
        """The results, for arguments that came through the backend's `as_argument`."""
        raise NotImplementedError

    def timed(self, *arguments: Any) -> np.ndarray:
        """Runs, and returns a row for each instruction: its seconds in all, and the number of times that it ran."""
        raise NotImplementedError

    def shortcut(
        self, parameters: Sequence[Dynamic | Static], guards: Sequence[Guard], single: bool
    ) -> Callable[..., Any]:
        """A faster `run`, which takes the user's own leaves. It returns NotImplemented unless they are what the
        parameters describe and the guards hold. With `single` it returns its one result bare."""
        return decline


def memory_for(program: Program, more: int = 0, reused: int = 0) -> AbstractContextManager[None]:
    """Refuses a program if the host has no room for its arena, its results and `more` bytes."""

    def largest() -> str:
        made = [(x, y.line) for y in program.instructions for x in y.written if x.kind in ("temporary", "result")]
        if not made:
            return ""
        buffer, line = max(made, key=lambda pair: pair[0].nbytes)
        size = f"{describe(buffer.shape, buffer.dtype)}, {readable(buffer.nbytes)}"
        source = f", from {line}" if line else ""
        return f": use smaller batches, or jg.checkpoint\n  its largest array is {size}{source}"

    results = sum(buffer.nbytes for buffer in program.of_kind("result"))
    return allocating("this program", program.arena_bytes + results + more, reused, largest)


def decline(*leaves: Any) -> Any:
    """The shortcut of an executable that has none."""
    return NotImplemented
