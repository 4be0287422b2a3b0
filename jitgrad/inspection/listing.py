"""A program as a user reads it."""

import functools
import operator
from collections.abc import Iterator

from jitgrad import backends
from jitgrad.errors import error
from jitgrad.graph.node import describe
from jitgrad.inspection.names import Names, function_name
from jitgrad.inspection.picture import Picture
from jitgrad.inspection.summaries import Outline, Summary, brief, shortened
from jitgrad.inspection.units import plural, printable
from jitgrad.limits import readable
from jitgrad.lower.program import Buffer, Check, Jump, Program, is_host_call

_MOST_LINES = 4  # of the user's, above one instruction


class Listing(Program):
    """What `f.program(*args)` returns. Print it for an overview, and ask for one instruction by its number."""

    def __init__(self, program: Program, names: Names, backend: str) -> None:
        vars(self).update(vars(program))
        self.backend, self._names = backend, names

    @functools.cached_property
    def outline(self) -> Outline:
        return Outline(self, self._names)

    @property
    def name(self) -> str:
        """Of the function."""
        return function_name(self._names.function)

    def _checked(self, number: int) -> int:
        if not -len(self.instructions) <= operator.index(number) < len(self.instructions):
            raise error(IndexError, f"there is no instruction {number}: the program has {len(self.instructions)}")
        return number % len(self.instructions)

    def details(self) -> str:
        """Every buffer, and the `steps` of every instruction."""
        return "\n".join(map(printable, super().__repr__().split("\n")))

    def steps(self, number: int) -> str:
        """One instruction in full, as every backend is given it: its strides, and each step of its kernel."""
        instruction = self.instructions[self._checked(number)]
        return "\n  ".join(map(printable, [str(instruction), *instruction.listing()]))

    def source(self, number: int) -> str:
        """The Python source that this backend has Numba compile for one instruction. It needs no GPU."""
        instruction = self.instructions[self._checked(number)]
        if self.backend == "numpy" or isinstance(instruction, Check | Jump) or is_host_call(instruction):
            return "".join(f"# {line}\n" for line in self.steps(number).splitlines())
        return backends.load(f"{self.backend}.listing").source_of(self, instruction)

    def draw(self, start: int = 0, stop: int | None = None) -> Picture:
        """A picture of the kernels and the arrays between them, or of those numbered from `start` up to `stop`."""
        return Picture(self.outline, self.name, range(len(self.instructions))[start:stop])

    def _mention(self, buffer: Buffer) -> str:
        array = self.outline.array_of(buffer)
        name = self.outline.name(array) or str(array)
        return name if array is buffer else f"{name}[step]"

    def _mentions(self, buffers: list[Buffer], shaped: bool) -> str:
        """Those of one shape are listed together. A Variable's shape is in the header."""
        groups: dict[str, list[str]] = {}
        for x in buffers:
            if not self.outline.is_optimizers(x):
                kind = f": {describe(*x.outer)}" if shaped and x.kind != "variable" else ""
                groups.setdefault(kind, []).append(self._mention(x))
        if any(map(self.outline.is_optimizers, buffers)):
            groups.setdefault("", []).append("optimizer state")
        return "; ".join(shortened(names, 12) + kind for kind, names in groups.items())

    def _entry(self, summary: Summary) -> Iterator[str]:
        yield summary.title + (f"  {summary.computes}" if summary.work else "")
        if summary.writes:
            reads = f" <- {self._mentions(summary.reads, shaped=False)}" if summary.reads else ""
            yield f"  {self._mentions(summary.writes, shaped=True)}{reads}"

    def _header(self) -> Iterator[str]:
        count, arena = plural(len(self.instructions), "instruction"), self.arena_bytes
        yield f"program `{self.name}` for {self.backend}: {count}, arena of {arena:,} bytes ({readable(arena)})"
        state = list(filter(self.outline.is_optimizers, self.buffers))
        for x in self.buffers:
            if x.kind not in ("temporary", "slice") and not self.outline.is_optimizers(x):
                yield f"  {x}: {x.kind} {describe(*x.outer)}  {self.outline.name(x)}".rstrip()
        if state:
            yield f"  optimizer state: {plural(len(state), 'Variable')}, {readable(sum(x.nbytes for x in state))}"

    def __repr__(self) -> str:
        text, width, last = [*self._header(), ""], len(str(len(self.instructions))), None
        for summary in self.outline.summaries:
            indent = "| " * len(summary.enclosing)
            margin = f"{'':{width}}  {indent}"
            if summary.lines and summary.lines != last:
                last = summary.lines
                text += [f"{margin}# {brief(line)}" for line in last[:_MOST_LINES]]
                if len(last) > _MOST_LINES:
                    text.append(f"{margin}# and {plural(len(last) - _MOST_LINES, 'more line')}")
            first, *others = self._entry(summary)
            text += [f"{summary.number:{width}}: {indent}{first}", *(margin + line for line in others)]
        return "\n".join(map(printable, text))
