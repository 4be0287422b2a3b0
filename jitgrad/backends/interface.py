"""What a compiled function asks of a backend."""

import types
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from jitgrad.graph.node import Shape, describe
from jitgrad.limits import allocating, readable
from jitgrad.lower.program import Program
from jitgrad.trace.guards import Guard
from jitgrad.trace.nests import Structure

# Takes `args` and `kwargs`. Returns the output, or NotImplemented if the call has to go through Python.
Entry = Callable[[Any, Any], Any]

BY_VALUE = (int, str, bytes, np.dtype, types.MethodType)  # the static arguments for which an equal one is the same


class Dynamic(NamedTuple):
    """An argument whose value is read at run time."""

    kind: type  # of the array, or of the Python float or NumPy scalar
    shape: Shape
    dtype: np.dtype


class Static(NamedTuple):
    """An argument that was fixed by the trace."""

    value: Any


class Place(NamedTuple):
    """Where a size is among a call's leaves."""

    leaf: int
    axis: int | None  # None if the leaf is the int itself


class Made(NamedTuple):
    """A leaf of the output that a function makes from the next few results, such as a size that is Python's int."""

    function: Callable[[tuple[Any, ...]], Any]
    result_count: int


class Output(NamedTuple):
    """What a function returns: a nest, with a program's results in the places where `leaves` has None."""

    structure: Structure
    leaves: Sequence[Static | Made | None]

    def assemble(self, results: Sequence[Any]) -> Any:
        if any(self.leaves):
            rest = iter(results)
            results = [
                next(rest)
                if x is None
                else x.value
                if isinstance(x, Static)
                else x.function(tuple(islice(rest, x.result_count)))
                for x in self.leaves
            ]
        return self.structure.unflatten(results)


class Signature(NamedTuple):
    """The calls for which a program stands for a function while the guards hold."""

    flatten: Callable[[Any], tuple[list[Any], Structure]]  # takes `(args, kwargs)` apart into the next two
    structure: Structure
    parameters: Sequence[Dynamic | Static]
    guards: Sequence[Guard]
    output: Output
    places: Sequence[Place] = ()  # of the sizes that the program has symbols for, which may be any that it admits


class Executable:
    """A Program that is ready to run.

    Finding a call's trace takes tens of microseconds. So a backend may offer a fast path for each signature that a
    function has lately been called with, and one entry that tries them in turn.
    """

    MOST_FAST_PATHS = 4  # of an entry
    RESIZES = False  # whether it takes a program with symbols. Then `run` takes their sizes after the arguments
    IS_ASYNCHRONOUS = False  # whether `run` may return before a check has failed

    def __init__(self, program: Program) -> None:
        self.program = program
        self.nbytes = 0  # that it holds, apart from its workspace

    def run(self, *arguments: Any) -> Sequence[Any]:
        """The results, for arguments that came through the backend's `as_argument`."""
        raise NotImplementedError

    def finish(self) -> None:
        """Waits for the runs so far, and raises if a check has failed."""

    def timed(self, *arguments: Any) -> np.ndarray:
        """Runs, and returns a row for each instruction: its seconds in all, and the number of times that it ran."""
        raise NotImplementedError

    def shortcut(
        self, parameters: Sequence[Dynamic | Static], guards: Sequence[Guard], single: bool
    ) -> Callable[..., Any]:
        """For a backend that Python launches, a `run` that takes the user's own leaves. It returns NotImplemented
        unless they are what the parameters describe and the guards hold. With `single` its one result comes bare."""
        return decline

    def fast_path(self, signature: Signature) -> Any:
        """What `entry` needs for this signature, or None."""
        flatten, structure, parameters, guards, output, _ = signature
        single = output.structure.is_leaf() and output.leaves[0] is None
        shortcut = self.shortcut(parameters, guards, single)
        positional, keywords = structure.children
        is_flat = not keywords.children and all(x.is_leaf() for x in positional.children)

        def path(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            leaves, found = (args, structure) if is_flat and not kwargs else flatten((args, kwargs))
            results = shortcut(*leaves) if found is structure or found == structure else NotImplemented
            return results if single or results is NotImplemented else output.assemble(results)

        return None if shortcut is decline else path

    @staticmethod
    def entry(paths: Sequence[Any]) -> Entry:
        """A function that tries the paths in turn."""

        def enter(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            for path in paths:
                if (output := path(args, kwargs)) is not NotImplemented:
                    return output
            return NotImplemented

        return enter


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
    """An entry or a shortcut that takes no call."""
    return NotImplemented
