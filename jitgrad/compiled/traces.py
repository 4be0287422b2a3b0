"""What a compiled function keeps: traces, the programs lowered from each, and those programs bound to a backend.

A trace of fixed sizes has one program and one binding. A trace with symbols has a program for each class of sizes that
lowering treats alike, and likewise bindings. Each admits only the sizes for which plain ints would have given the same,
so a result never depends on the sizes that came earlier.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from jitgrad.backends.interface import Executable, Place
from jitgrad.compiled import outcomes
from jitgrad.compiled.entries import entries
from jitgrad.compiled.families import Parameters
from jitgrad.compiled.recording import Recording
from jitgrad.compiled.rollback import Rollback
from jitgrad.graph.resizing import Substitution, evaluator, reopened
from jitgrad.graph.symbolic import Symbols
from jitgrad.inspection.names import Names
from jitgrad.interop.arguments import LabelTest
from jitgrad.lower import lower
from jitgrad.lower.program import Check, Program
from jitgrad.trace import stream
from jitgrad.trace.assumptions import Assumption

MOST_CLASSES = 32  # of one trace's programs, and of its bindings

Sizes = tuple[int, ...]
T = TypeVar("T")


class Class(NamedTuple):
    """The sizes for which something holds, and the symbols that stand for them in it."""

    admits: Callable[..., object]
    symbols: Symbols | None = None

    @staticmethod
    def of(symbols: Symbols | None) -> "Class":
        return Class(evaluator(symbols), symbols) if symbols else Class(lambda: True)

    def fixed(self, work: Any, sizes: Sizes) -> Any:
        """The work at these sizes."""
        return Substitution(self.symbols, sizes)(work) if self.symbols else work

    def narrowed(self, work: Any, sizes: Sizes, stage: Callable[[Any, Any], T], is_general: bool) -> tuple[T, "Class"]:
        """The next stage of the work, with the class around these sizes for which it holds."""
        if self.symbols and is_general:
            symbols, copy = reopened(self.symbols, sizes)
            with contextlib.suppress(TypeError):  # NumPy has refused an expression
                return stage(copy(work), symbols), Class.of(symbols)
        return stage(self.fixed(work, sizes), None), Class(lambda *others: others == sizes)


def _recalled(kept: list[Any], is_wanted: Callable[[Any], object]) -> Any:
    """The first that is wanted, which moves to the front."""
    for i, x in enumerate(kept):
        if is_wanted(x):
            kept.insert(0, kept.pop(i))
            return x
    return None


@dataclass(eq=False)
class Trace:
    parameters: Parameters  # keeps static objects alive, so that no other takes the id in a key
    recording: Recording
    names: Names
    reason: str | None  # why the call after it has to be traced too
    places: Sequence[Place]  # of its symbols
    sizes: Class
    programs: list[tuple[Program, Class]] = field(default_factory=list)  # the last used is first, here and below
    bindings: list["Binding"] = field(default_factory=list)
    listing: Any = None

    @property
    def draws(self) -> bool:
        return stream.COUNTER in self.recording.graph.writes

    def suits(self) -> bool:
        """Whether all outside is as it has to be."""
        return all(x.fits() for x in self.recording.inputs) and all(x.holds() for x in self.recording.guards)

    def lowered(self, sizes: Sizes, backend: Any) -> tuple[Program, Class]:
        if (found := _recalled(self.programs, lambda x: x[1].admits(*sizes))) is None:
            found = self.sizes.narrowed(self.recording.graph, sizes, lambda x, _: lower(x, backend.TUNING), True)
            self.programs = [found, *self.programs[: MOST_CLASSES - 1]]
        return found

    def binding(self, sizes: Sizes) -> "Binding | None":
        return _recalled(self.bindings, lambda x: x.version is entries.version and x.sizes.admits(*sizes))

    def bind(self, sizes: Sizes, backend: Any, workspace: Any, rollback: Rollback) -> "Binding":
        """Compiles the program's kernels, and plans their work."""

        def bound(program: Program, symbols: Symbols | None) -> Executable:
            return backend.Executable(replace(program, symbols=symbols) if symbols else program, workspace)

        version, (program, wider) = entries.version, self.lowered(sizes, backend)
        executable, admitted = wider.narrowed(program, sizes, bound, backend.Executable.RESIZES)
        run = rollback.around(executable.run, [executable])
        binding = Binding(self, executable, stream.exclusive(run) if self.draws else run, admitted, version)
        self.bindings = [binding, *(x for x in self.bindings if x.version is version)][:MOST_CLASSES]
        return binding


@dataclass(eq=False)
class Binding:
    trace: Trace
    executable: Executable
    run: Callable[..., Sequence[Any]]  # with symbols, it takes their sizes after the arguments
    sizes: Class
    version: object  # of the settings that it was made under
    fast_paths: dict[tuple[type, ...], Any] = field(default_factory=dict)  # by the types of the leaves

    @functools.cached_property
    def must_wait(self) -> bool:
        """Whether a call has to see its program's checks pass before it returns."""
        checks = [x for x in self.executable.program.instructions if isinstance(x, Check)]
        return any(self.trace.recording.effects is not None or isinstance(x.failure, Assumption) for x in checks)

    @functools.cached_property
    def is_enterable(self) -> bool:
        """An entry cannot tell a table's labels, undo a write to an argument, or return NotImplemented as a result."""
        found = self.trace.recording
        declines = any(getattr(x, "value", None) is NotImplemented for x in found.output.leaves)
        waits = self.must_wait or self.executable.program.undo
        if waits and self.executable.IS_ASYNCHRONOUS:
            return False
        if found.effects and found.effects.writes and (self.executable.program.undo or self.executable.IS_ASYNCHRONOUS):
            return False
        return not declines and not any(isinstance(guard.owner, LabelTest) for guard in found.guards)

    def finished(self, results: Sequence[Any], call: Any, leaves: Sequence[Any], arguments: Sequence[Any]) -> Any:
        """The function's output, after its effects."""
        found, is_on_host = self.trace.recording, not self.executable.IS_ASYNCHRONOUS
        output = found.output.assemble(results)
        return output if found.effects is None else outcomes.applied(output, is_on_host, call, leaves, arguments)
