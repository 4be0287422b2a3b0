"""Time, arithmetic and memory traffic by instruction."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike

from jitgrad.backends.interface import Executable
from jitgrad.errors import Line
from jitgrad.inspection.costs import flops, moved_bytes
from jitgrad.inspection.listing import Listing
from jitgrad.inspection.state import saved
from jitgrad.inspection.summaries import brief
from jitgrad.inspection.units import duration, plural, printable
from jitgrad.lower.program import is_host_call
from jitgrad.trace import stream

SECONDS = 0.3  # of calls, unless the fewest take longer
FEWEST_CALLS, MOST_CALLS = 3, 200


class Timing(NamedTuple):
    """One instruction in one call. Its time, operations and bytes are totals over all of its runs."""

    number: int
    instruction: str
    phase: str
    computes: str
    lines: tuple[Line, ...]
    runs: int
    seconds: float
    flops: int
    bytes: int
    gflops_per_second: float
    gigabytes_per_second: float


class Profile(Sequence[Timing]):
    """What `f.profile(*args)` returns: a `Timing` for each instruction, which prints as a table."""

    def __init__(self, name: str, backend: str, calls: int, timings: Sequence[Timing]) -> None:
        self.name, self.backend, self.calls, self._timings = name, backend, calls, timings
        self.seconds = sum(x.seconds for x in timings)

    def __getitem__(self, index: Any) -> Any:
        return self._timings[index]

    def __len__(self) -> int:
        return len(self._timings)

    def slowest(self, count: int = 10) -> "Profile":
        """The instructions that take longest, in that order. Their shares are still of the whole call."""
        part = Profile(self.name, self.backend, self.calls, sorted(self, key=lambda x: -x.seconds)[:count])
        part.seconds = self.seconds
        return part

    def _rows(self) -> Iterator[list[str]]:
        yield ["#", "time", "share", "GFLOP/s", "GB/s", "runs", "instruction", "computes", "line"]
        for x in self:
            rates = [f"{rate:.1f}" if rate else "" for rate in (x.gflops_per_second, x.gigabytes_per_second)]
            figures = [duration(x.seconds), f"{x.seconds / (self.seconds or 1):.1%}", *rates, f"{x.runs:,}"]
            texts = x.instruction, x.computes, brief(x.lines[0]) if x.lines else ""
            yield [str(x.number), *figures, *map(_cut, map(printable, texts), (44, 56, 72))]

    def __repr__(self) -> str:
        rows = list(self._rows())
        widths = [max(map(len, column)) for column in zip(*rows)]
        heading = f"profile of `{printable(self.name)}` on {self.backend}: {duration(self.seconds)} a call"
        table = ("  ".join(map("{:{}{}}".format, row, ">>>>>><<<", widths)).rstrip() for row in rows)
        return "\n".join([f"{heading}, by the medians of {plural(self.calls, 'call')}", *table])


def _cut(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."


def _samples(executable: Executable, arguments: Sequence[ArrayLike]) -> list[np.ndarray]:
    """Every call starts from the same state, so each takes the same branches and draws the same numbers."""
    buffers = {x for y in executable.program.instructions for x in y.written}
    written = {x.origin for x in buffers if x.kind == "variable"}
    plain = [
        arguments[x.number] if x.kind == "argument" else x.origin for x in buffers if x.kind in ("argument", "captured")
    ]
    copies = [(x, np.array(x)) for x in plain]
    with stream.turn() if stream.COUNTER in written else contextlib.nullcontext():
        restore = saved(written)

        def call() -> np.ndarray:
            try:
                return executable.timed(*arguments)
            finally:
                restore()
                for array, values in copies:
                    np.copyto(cast(np.ndarray, array), values)

        call()  # it pays for pages, threads and graphs
        # A call to the host may wait for other processes, which have to make as many.
        alone = not any(map(is_host_call, executable.program.instructions))
        samples: list[np.ndarray] = []
        end = time.perf_counter() + (SECONDS if alone else 0)
        while len(samples) < FEWEST_CALLS or (len(samples) < MOST_CALLS and time.perf_counter() < end):
            samples.append(call())
    return samples


def profile(listing: Listing, executable: Executable, arguments: Sequence[ArrayLike]) -> Profile:
    """Times the program on these arguments, and leaves every Variable as it was."""
    samples, timings = _samples(executable, arguments), []
    for x, instruction, (seconds, runs) in zip(listing.outline.summaries, listing.instructions, np.median(samples, 0)):
        seconds, runs = float(seconds), int(runs)
        totals = runs * flops(instruction), runs * moved_bytes(instruction)
        rates = (total / seconds / 1e9 if seconds else 0.0 for total in totals)
        timings.append(Timing(x.number, x.title, x.phase, x.computes, tuple(x.lines), runs, seconds, *totals, *rates))
    return Profile(listing.name, listing.backend, len(samples), timings)
