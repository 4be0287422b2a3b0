"""Arranges a kernel's steps into passes over the reduced axes. The CPU and CUDA generators both follow this."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from jitgrad.graph.elementwise import REDUCTIONS
from jitgrad.graph.primitive import PRIMITIVES
from jitgrad.lower.program import STORES, Step


class Pass(NamedTuple):
    """Step numbers. Values that vary along a row are computed again in each pass that needs them, unless saved."""

    before: list[int]  # once for the row
    loop: list[int]  # at each position along it; the stores come last
    reductions: list[int]  # accumulated by the loop


def _inner_inputs(steps: tuple[Step, ...], roots: Iterable[int], known: set[int]) -> list[int]:
    needed = {arg for root in roots for arg in steps[root].args}
    for i in reversed(range(len(steps))):
        if i in needed and steps[i].inner and i not in known:
            needed.update(steps[i].args)
    return sorted(i for i in needed if steps[i].inner)


def plan_passes(steps: tuple[Step, ...], saved: Collection[int] = ()) -> list[Pass]:
    """Stores wait for the last loop and the end, so that a kernel may overwrite what it reads.

    A saved step is listed without its inputs in each loop after the first that needs it.
    """
    ready: list[int] = []  # the number of passes that each step must wait for
    for step in steps:
        ready.append(max((ready[arg] for arg in step.args), default=0) + (step.op in REDUCTIONS))
    stores = [i for i, step in enumerate(steps) if step.op in STORES]
    inner_stores = [i for i in stores if steps[i].inner]
    loops = max(ready[i] + steps[i].inner for i in stores)
    passes: list[Pass] = []
    for number in range(loops + 1):
        now = [i for i, step in enumerate(steps) if ready[i] == number and not step.inner]
        before = [i for i in now if steps[i].op not in REDUCTIONS and steps[i].op not in STORES]
        reductions = [i for i, step in enumerate(steps) if step.op in REDUCTIONS and ready[i] == number + 1]
        written = inner_stores if number == loops - 1 else []
        if number == loops:
            before += [i for i in stores if not steps[i].inner]
        known = {i for earlier in passes for i in earlier.loop if i in saved}
        passes.append(Pass(before, _inner_inputs(steps, reductions + written, known) + written, reductions))
    return passes


def expression(op: str, *operands: str) -> str:
    """The source of an elementwise primitive, or of combining two partial results of a reduction."""
    return PRIMITIVES[REDUCTIONS.get(op, op)].expression.format(*operands)


class Writer:
    """Collects indented lines of Python."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._depth = 0

    def __call__(self, *lines: str) -> None:
        self._lines += ["    " * self._depth + line for line in lines]

    @contextmanager
    def block(self, *headers: str) -> Iterator[None]:
        """Nests what is written inside under each header in turn."""
        for header in headers:
            self(f"{header}:")
            self._depth += 1
        yield
        self._depth -= len(headers)

    def __str__(self) -> str:
        return "\n".join(self._lines) + "\n"
