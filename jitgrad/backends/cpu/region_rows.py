"""Puts a region into a table, and tells a profile where its time went."""

import contextlib
from collections.abc import Hashable, Iterator, Mapping

import numpy as np

from jitgrad.backends.cpu import blocks, loader
from jitgrad.backends.cpu.heap import Heap
from jitgrad.backends.cpu.region_source import Called, HeapOf, RegionSource
from jitgrad.backends.cpu.unrolled.costs import cycles_in_region
from jitgrad.lower.program import Program


class Region:
    """`rows` has those of the kernels that it calls. `entries` replace the rows at which it may be entered."""

    def __init__(
        self,
        program: Program,
        source: RegionSource,
        rows: list[blocks.Row],
        heaps: Mapping[Hashable, Heap],
        kept: blocks.Words,
    ) -> None:
        self._program, self._called, self.span = program, source.called, (span := source.span)
        self._labels, self._runs = source.labels, np.zeros(len(span), np.int64)
        words = [
            kept.block(rows[x.number]) if isinstance(x, Called) else heaps[x.heap].block if isinstance(x, HeapOf) else x
            for x in source.words
        ]
        saved = kept.block([0] * source.saved_words)
        block = kept.block(blocks.Region(0, span.start, kept.block(words), saved, kept.data(self._runs)))
        code = loader.load("region", str(source))
        self.entries = {span[i]: blocks.Row(code, block, boxes=i, jumps=True) for i in source.entries}

    @contextlib.contextmanager
    def counting(self, rows: np.ndarray) -> Iterator[None]:
        """A block in which these rows enter a form of the region that counts the runs of its instructions."""
        code = loader.load("region", str(RegionSource(self._program, self.span, self._called, counts=True)))
        self._runs[...], rows[list(self.entries), 0] = 0, code
        try:
            yield
        finally:
            rows[list(self.entries)] = list(self.entries.values())

    def share(self, timings: np.ndarray) -> None:
        """Shares the region's time among its instructions, by their runs and rough costs."""
        own = timings[self.span.start : self.span.stop]
        own[:, 1] = np.repeat(self._runs[self._labels], np.diff([*self._labels, len(self.span)]))
        costs = own[:, 1] * [cycles_in_region(self._program.instructions[i]) + 1 for i in self.span]
        own[:, 0] = own[:, 0].sum() * costs / max(costs.sum(), 1)
