"""Counted loops. A row of an array is a slot whose address moves at each step, so taking it costs no kernel.

Where rows never mix, each thread takes a band of them through many steps with no wait in between, on slots of its own.
Only kept axes are cut, so the results are those of one thread.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from jitgrad.backends.cpu import blocks, loader, target
from jitgrad.backends.cpu.tasks import CYCLES_PER_THREAD, TASKS_PER_THREAD, Kernel, Split
from jitgrad.graph.node import Shape
from jitgrad.graph.symbolic import hint, minimum
from jitgrad.lower.layout import ceiling
from jitgrad.lower.memory import padded
from jitgrad.lower.program import Access, Buffer, Fused, Jump, Matmul, Program, copy_of, kernel_of
from jitgrad.trace.storage import aligned_empty

_WORTH_SHARING = 8 * CYCLES_PER_THREAD  # for one instruction in a loop, whose data must come back for the next
_MOST_PACKED, _PACKED_BYTES, _STEPS_TO_PACK = 16, 64 << 20, 4
_MANY_STEPS, _SMALL_BYTES = 32, 64 << 10
_FEWEST_ROWS = 4  # of a band: with fewer, a product spends its time fetching the weights
_AMPLE_ROWS = 48
_FEWEST_CYCLES = 400  # of a band's step
_GAP = 2048  # bytes on each side of a band's own memory, for prefetchers to run into
_SHARE_BYTES = blocks.WORD * len(blocks.Share._fields)


class Loops:
    """Writes the rows that open and close a program's counted loops."""

    def __init__(
        self, program: Program, kept: blocks.Words, threads: int, kernel: Callable[[Fused], Kernel], clock: int
    ) -> None:
        self._clock = clock
        self._program, self._kept, self._threads, self._kernel = program, kept, threads, kernel
        ends = [i for i, x in enumerate(program.instructions) if isinstance(x, Jump) and x.closes_counted]
        self._zero = len(program.buffers)  # a slot that stays zero; after it, each loop's has the steps still to take
        self._counters = {end: slot for slot, end in enumerate(ends, self._zero + 1)}
        numbered = reversed(list(enumerate(program.instructions))) if ends else ()
        self._first_uses = {access.buffer: i for i, x in numbered for access in x.accesses}
        self._spare = self._zero + 1 + len(ends)  # the first slot for packed weights
        self.slot_count = self._spare + (_MOST_PACKED if ends else 0)

    def _jump(self, counter: int, distance: int, cycles: float, moves: list[blocks.Move]) -> blocks.Row:
        test = blocks.Test(counter, 0, blocks.COUNTED, distance, int(cycles), 0, self._kept.block(moves), len(moves))
        return blocks.Row(0, self._kept.block(test))

    def _bands(self, jump: Jump, splits: Sequence[Split]) -> tuple[int, int]:
        """The numbers of threads and of bands: one thread, unless bands beat sharing out each instruction."""
        cycles = sum(x.cycles for x in splits)
        worthwhile = math.sqrt(cycles * hint(jump.trips) / CYCLES_PER_THREAD / 4)
        threads = int(min(self._threads, hint(jump.rows) // _FEWEST_ROWS, cycles / _FEWEST_CYCLES, worthwhile))
        shared = sum(x.cycles / x.threads + CYCLES_PER_THREAD * math.log2(x.threads) for x in splits)
        if threads < 2 or (cycles / threads > shared and jump.bands == 1):
            return 1, jump.bands
        bands = threads * max(1, min(TASKS_PER_THREAD, hint(jump.rows) // threads // _AMPLE_ROWS))
        return threads, ceiling(bands, jump.bands) * jump.bands

    def _is_tight(self, start: int, jump: Jump, rows: list[blocks.Row]) -> bool:
        """Whether many small steps on one thread are better as one band, which has less to do between kernels."""
        body = self._program.instructions[start : start + len(rows)]
        plain = all(isinstance(x, Fused | Matmul) and row.threads == 1 for x, row in zip(body, rows))
        nbytes = sum(x.nbytes for y in body for x in y.written)
        return plain and hint(jump.trips) >= _MANY_STEPS and type(nbytes) is int and nbytes <= _SMALL_BYTES

    def _whole(self, kernel: Kernel, shape: Shape) -> blocks.Row:
        """A row of one task."""
        box = self._kept.block(edge for length in shape for edge in (0, length))
        return blocks.Row(kernel.code, self._kept.block(kernel.words), box, tasks=1, threads=1)

    def _panels(self, body: list[Fused | Matmul], jump: Jump, kernels: list[Kernel], room: int) -> list[Fused]:
        """Copies that lay fixed weights out in the panels that tiles read, and `kernels` changed to use those.

        Rows that lie far apart would evict each other from the caches, and packing at each step costs too much.
        """
        changing = {x for y in body for x in y.written} | {x.row for x in jump.cursors}
        copies: list[Fused] = []
        for i, x in enumerate(body):
            if not isinstance(x, Matmul) or len(x.epilogue.kept) > 2 or x.b.buffer in changing:
                continue
            size, columns, (down, across) = x.dtype.itemsize, x.epilogue.kept[-1], x.b.strides
            lanes = target.current().lanes(size)
            width = lanes * target.current().tile_vectors
            shape = ceiling(columns, width), x.depth, width
            packed = Buffer(self._spare + len(copies), "temporary", shape, x.dtype)
            if (columns > width or columns % lanes) and packed.nbytes <= room and len(copies) < _MOST_PACKED:
                room -= packed.nbytes
                whole, rest = divmod(columns, width)
                for first, panels, filled in ((0, whole, width), (whole, 1, rest)):
                    source = Access(x.b.buffer, x.b.offset + first * width * across, (width * across, down, across))
                    copy = copy_of(source, packed)
                    copy.kept = panels, x.depth, filled
                    copy.operands[1] = copy.operands[1]._replace(offset=first * x.depth * width)
                    copies += [copy] if copy.size else []
                words, count = kernels[i].words, len(blocks.Product._fields)
                b = {"b_slot": packed.number, "b_offset": 0, "b_step": width * size, "b_column": x.depth * size}
                product = blocks.Product(*words[:count])._replace(packs_b=False, **b)
                kernels[i] = kernels[i]._replace(words=[*product, *words[count:]])
        return copies

    def _share(self, start: int, body: list[Fused | Matmul], rows: list[blocks.Row], band: range) -> blocks.Share:
        """`body` and `rows` go on with the copies of `_panels`."""
        jump, block = self._program.instructions[start - 1], self._kept.block
        assert isinstance(jump, Jump)
        own, parts = list(rows), {}
        for i, instruction in enumerate(body):
            if instruction.written[0].number >= self._spare:
                parts[instruction.written[0]] = 0, instruction.written[0].nbytes
                continue
            length, *others = kernel_of(instruction).kept
            edges = length // jump.rows * band.start, length // jump.rows * band.stop
            own[i] = rows[i]._replace(boxes=block([*edges, *(edge for x in others for edge in (0, x))]))
            for x in filter(lambda x: x.kind == "temporary", instruction.written):
                parts[x] = x.nbytes // jump.rows * band.start, x.nbytes // jump.rows * len(band)
        sizes = blocks.WORD * self.slot_count, *(size for _, size in parts.values())
        slots, *places, end = itertools.accumulate(map(padded, sizes), initial=_GAP)
        room = aligned_empty((end + _GAP,), np.dtype(np.uint8))
        room[...] = 0  # tiles multiply the padding of a panel too, where subnormals would be slow
        memory = self._kept.data(room)
        privates = [
            blocks.Private(x.number, offset, memory + place, size if self._first_uses.get(x, start) < start else 0)
            for (x, (offset, size)), place in zip(parts.items(), places)
        ]
        number = band.start * jump.bands // jump.rows
        leaps = [blocks.Move(x.row.number, x.row.number, number * x.leap * x.row.dtype.itemsize) for x in jump.cursors]
        listed = block(own), block(privates), len(privates), block(leaps), len(leaps)
        return blocks.Share(memory + slots, *listed, self._clock if band.start == 0 else 0, start)

    def _in_bands(self, start: int, jump: Jump, kernels: list[Kernel], band: blocks.Band, bands: int) -> blocks.Row:
        """The one row that stands for the whole body."""
        body = [x for x in self._program.instructions[start : start - jump.distance] if isinstance(x, Fused | Matmul)]
        copies = self._panels(body, jump, kernels, _PACKED_BYTES // bands if hint(band.steps) >= _STEPS_TO_PACK else 0)
        body, kernels = [*body, *copies], [*kernels, *map(self._kernel, copies)]
        rows = [self._whole(kernel, kernel_of(x).kept) for kernel, x in zip(kernels, body)]
        edges = itertools.pairwise(jump.rows * i // bands for i in range(bands + 1))
        boxes = self._kept.block(self._share(start, body, rows, range(*span)) for span in edges)
        words = self._kept.block(band._replace(preparation_count=len(copies)))
        return blocks.Row(loader.load("band"), words, boxes, _SHARE_BYTES, tasks=bands, threads=1)

    def close(self, rows: list[blocks.Row], kernels: dict[int, Kernel], cycles: int) -> blocks.Row:
        """The row that ends the loop whose body, of this many cycles, is the last of `rows`. It fills in its start."""
        end = len(rows)
        jump = self._program.instructions[end]
        assert isinstance(jump, Jump)
        start, counter = end + jump.distance, self._counters[end]
        entering, stepping = [blocks.Move(counter, self._zero, jump.trips)], [blocks.Move(counter, counter, -1)]
        stepping += [blocks.Move(row.number, source.number, 0) for row, source in jump.handovers]
        for cursor in jump.cursors:
            slot, size = cursor.row.number, cursor.row.dtype.itemsize
            entering.append(blocks.Move(slot, cursor.start.memory.number, cursor.start.offset * size))
            stepping.append(blocks.Move(slot, slot, cursor.step * size))
        body = {i: kernels[i] for i in range(start, end) if i in kernels}
        # Once one kernel of a stencil is shared, the arrays lie among the threads, and even a light one is best there.
        is_spread = jump.handovers and any(x.split.cycles >= _WORTH_SHARING for x in body.values())
        for i, kernel in body.items():
            if kernel.split.cycles < _WORTH_SHARING and rows[i].kernel == kernel.code and not is_spread:
                rows[i] = rows[i]._replace(threads=1)
        threads, bands = self._bands(jump, [kernel.split for kernel in body.values()])
        steps, entry = 1, start
        if bands > 1 or (not jump.handovers and self._is_tight(start, jump, rows[start:])):
            steps, entry = minimum(jump.trips, ceiling(blocks.POLL_CYCLES, cycles)), end - 1
            band = blocks.Band(counter, steps, self.slot_count, len(body), 0, self._kept.block(stepping), len(stepping))
            rows[entry] = self._in_bands(start, jump, list(body.values()), band, bands)._replace(threads=threads)
        rows[start - 1] = self._jump(counter, entry - start + 1, 0, entering)
        return self._jump(counter, entry - end, cycles * hint(steps), [x._replace(by=x.by * steps) for x in stepping])
