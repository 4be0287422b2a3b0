"""What a compiled function asks of a backend."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jitgrad.graph.node import Shape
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

    def run(self, *arguments: Any) -> Sequence[Any]:
        """The results, for arguments that came through the backend's `as_argument`."""
        raise NotImplementedError

    def shortcut(
        self, parameters: Sequence[Dynamic | Static], guards: Sequence[Guard], single: bool
    ) -> Callable[..., Any]:
        """A faster `run`, which takes the user's own leaves. It returns NotImplemented unless they are what the
        parameters describe and the guards hold. With `single` it returns its one result bare."""
        return decline


def decline(*leaves: Any) -> Any:
    return NotImplemented
