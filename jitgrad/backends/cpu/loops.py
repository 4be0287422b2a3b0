"""Counted loops. A row of an array is a slot whose address moves at each step, so taking it costs no kernel.

Where rows never mix, each thread takes a band of them through many steps with no wait in between, on slots of its own.
Only kept axes are cut, so the results are those of one thread.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from jitgrad.backends.cpu import blocks, loader
from jitgrad.backends.cpu.tasks import CYCLES_PER_THREAD, TASKS_PER_THREAD, Split
from jitgrad.backends.cpu.tuning import ceiling
from jitgrad.lower.bands import kernel_of
from jitgrad.lower.memory import padded
from jitgrad.lower.program import Fused, Jump, Matmul, Program
from jitgrad.trace.variable import aligned_empty

_FEWEST_ROWS = 4  # of a band: with fewer, a product spends its time fetching the weights
_AMPLE_ROWS = 48
_FEWEST_CYCLES = 400  # of a band's step: with fewer, neighbours fight over the lines at their edges
_GAP = 2048  # bytes on each side of a band's own memory, for prefetchers to run into
_SHARE_BYTES = blocks.WORD * len(blocks.Share._fields)


class Loops:
    """Writes the rows that open and close a program's counted loops."""

    def __init__(self, program: Program, kept: blocks.Words, threads: int) -> None:
        self._program, self._kept, self._threads = program, kept, threads
        ends = [i for i, x in enumerate(program.instructions) if isinstance(x, Jump) and x.counted and x.distance < 0]
        self._zero = len(program.buffers)  # a slot that stays zero; after it, each loop's has the steps still to take
        self._counters = {end: slot for slot, end in enumerate(ends, self._zero + 1)}
        numbered = reversed(list(enumerate(program.instructions))) if ends else ()
        self._first_uses = {access.buffer: i for i, x in numbered for access in x.accesses}
        self.slot_count = self._zero + 1 + len(ends)

    def _jump(self, counter: int, distance: int, cycles: float, moves: list[blocks.Move]) -> blocks.Row:
        test = blocks.Test(counter, 0, blocks.COUNTED, distance, int(cycles), 0, self._kept.block(moves), len(moves))
        return blocks.Row(0, self._kept.block(test), 0, 0, 0, 0, False)

    def _bands(self, jump: Jump, splits: Sequence[Split]) -> tuple[int, int]:
        """The numbers of threads and of bands: one thread, unless bands beat sharing out each instruction."""
        cycles = sum(x.cycles for x in splits)
        worthwhile = math.sqrt(cycles * jump.trips / CYCLES_PER_THREAD / 4)
        threads = int(min(self._threads, jump.rows // _FEWEST_ROWS, cycles / _FEWEST_CYCLES, worthwhile))
        shared = sum(x.cycles / x.threads + CYCLES_PER_THREAD * math.log2(x.threads) for x in splits)
        if threads < 2 or (cycles / threads > shared and jump.bands == 1):
            return 1, jump.bands
        bands = threads * max(1, min(TASKS_PER_THREAD, jump.rows // threads // _AMPLE_ROWS))
        return threads, ceiling(bands, jump.bands) * jump.bands

    def _band(self, end: int, jump: Jump, body: Sequence[blocks.Row], first: int, stop: int) -> blocks.Share:
        rows, instructions = [], self._program.instructions[end + jump.distance : end]
        for instruction, row in zip(instructions, body):
            assert isinstance(instruction, Fused | Matmul)
            length, *others = kernel_of(instruction).kept
            box = [length // jump.rows * first, length // jump.rows * stop, *(n for x in others for n in (0, x))]
            rows.append(row._replace(boxes=self._kept.block(box)))
        written = dict.fromkeys(x for y in instructions for x in y.written if x.kind == "temporary")
        sizes = [padded(x.nbytes // jump.rows * (stop - first)) for x in written]
        slots, *places, size = itertools.accumulate([_GAP, padded(blocks.WORD * self.slot_count), *sizes])
        memory = self._kept.data(aligned_empty((size + _GAP,), np.dtype(np.uint8)))
        privates = []
        for buffer, place in zip(written, places):
            row_bytes, carried = buffer.nbytes // jump.rows, self._first_uses[buffer] < end + jump.distance
            span = row_bytes * first, memory + place, row_bytes * (stop - first) * carried
            privates.append(blocks.Private(buffer.number, *span))
        band, block = first * jump.bands // jump.rows, self._kept.block
        leaps = [blocks.Move(x.row.number, x.row.number, band * x.leap * x.row.dtype.itemsize) for x in jump.cursors]
        return blocks.Share(memory + slots, block(rows), block(privates), len(privates), block(leaps), len(leaps))

    def close(self, rows: list[blocks.Row], splits: dict[int, Split], cycles: float) -> blocks.Row:
        """The row that ends the loop whose body, of this many cycles, is the last of `rows`. It fills in its start."""
        end = len(rows)
        jump = self._program.instructions[end]
        assert isinstance(jump, Jump)
        start, counter = end + jump.distance, self._counters[end]
        entering, stepping = [blocks.Move(counter, self._zero, jump.trips)], [blocks.Move(counter, counter, -1)]
        for row, (array, offset, _), step, _ in jump.cursors:
            assert array
            entering.append(blocks.Move(row.number, array.number, offset * row.dtype.itemsize))
            stepping.append(blocks.Move(row.number, row.number, step * row.dtype.itemsize))
        threads, bands = self._bands(jump, [splits[i] for i in range(start, end) if i in splits])
        steps = 1
        if bands > 1:  # one row, in place of the last, stands for the whole body
            steps = min(jump.trips, ceiling(blocks.POLL_CYCLES, int(cycles)))
            edges = itertools.pairwise(jump.rows * i // bands for i in range(bands + 1))
            boxes = self._kept.block(self._band(end, jump, rows[start:], *span) for span in edges)
            band = blocks.Band(counter, steps, self.slot_count, end - start, self._kept.block(stepping), len(stepping))
            code = loader.load("band")
            self._kept.object(code)
            rows[-1] = blocks.Row(code.address, self._kept.block(band), boxes, _SHARE_BYTES, bands, threads, False)
        target = end - 1 if bands > 1 else start
        rows[start - 1] = self._jump(counter, target - start + 1, 0, entering)
        return self._jump(counter, target - end, cycles * steps, [x._replace(by=x.by * steps) for x in stepping])
