"""The kernels of sparse products. Their indices belong to the program, and were checked when it was traced.

The words are the width of the dense operand; the addresses of the three arrays of `Groups`; and for each operand its
slot, its offset in bytes, and the elements of one item of the batch.
"""

from collections.abc import Callable, Iterator

import numpy as np

from jitgrad.backends.cpu.native.intrinsics import staged
from jitgrad.backends.cpu.native.tiles import prefetch
from jitgrad.backends.cpu.native.words import least, word
from jitgrad.backends.native.vector import INDEX, Cell, Pointer, Value, cast, constant, first_lanes, fma, loop, when

_LINE = 64  # bytes of the cache
_AHEAD = 12  # terms. Rows are read in an order that the processor cannot foresee


class _Task:
    def __init__(self, block: Value, slots: Value, box: Value, dtype: np.dtype, index: np.dtype) -> None:
        words = [(Pointer(block, INDEX) + i).load() for i in range(13)]
        self.dtype, self.width = dtype, words[0]
        self._starts, self._first, self._second = (Pointer(x, index) for x in words[1:4])
        self._box = [(Pointer(box, INDEX) + i).load() for i in range(4)]
        self._end = cast((self._starts + self._box[3]).load(), INDEX)
        self._operands = [
            (Pointer((Pointer(slots, INDEX) + slot).load() + offset, dtype), step)
            for slot, offset, step in (words[i : i + 3] for i in (4, 7, 10))
        ]

    def groups(self) -> Iterator[tuple[Value, Pointer, Pointer, Pointer]]:
        """A loop over the groups of each item, with the two inputs and the output of that item."""
        for item in loop(self._box[0], self._box[1]):
            first, second, result = (start + item * step for start, step in self._operands)
            for group in loop(self._box[2], self._box[3]):
                yield group, first, second, result

    def terms(self, group: Value) -> Iterator[tuple[Value, Value, Value]]:
        """A loop over the terms of a group, with the number of each and its other two indices."""
        start, stop = (cast((self._starts + group + i).load(), INDEX) for i in (0, 1))
        for term in loop(start, stop):
            yield term, cast((self._first + term).load(), INDEX), cast((self._second + term).load(), INDEX)

    def column_after(self, term: Value) -> Value:
        return cast((self._second + least(term + _AHEAD, self._end - 1)).load(), INDEX)


def _sparse_product(task: _Task, lanes: int, vectors: int, is_in_order: int) -> None:
    """A row's last vector is moved back to end with the row, so it needs no mask. A single sum runs in float64."""
    is_single = lanes == vectors == 1
    width = word(1) if is_single else task.width
    wide = np.dtype(np.float64) if is_single and task.dtype.kind == "f" else task.dtype
    for row, values, x, y in task.groups():
        for start in loop(word(0), width, lanes * vectors):
            offsets = [least(start + i * lanes, width - lanes) for i in range(vectors)]
            totals = [Cell(constant(0, wide).repeated(lanes)) for _ in offsets]
            for term, place, column in task.terms(row):
                value = cast((values + (term if is_in_order else place)).load(), wide)
                if (span := lanes * vectors * wide.itemsize) > _LINE:
                    later = x + task.column_after(term) * width + start
                    for line in range(0, span, _LINE):
                        prefetch(later.address + line)
                for total, offset in zip(totals, offsets):
                    part = cast((x + column * width + offset).load(lanes), wide)
                    # An addition alone waits less for the one before it.
                    is_fused = wide.kind == "f" and not is_single
                    total.set(fma(value, part, total.get()) if is_fused else value * part + total.get())
            for total, offset in zip(totals, offsets):
                (y + row * width + offset).store(total.get())


def _sampled_product(task: _Task, lanes: int) -> None:
    width = task.width if lanes > 1 else word(1)
    whole = width & -lanes
    for place, y, x, values in task.groups():
        total = Cell(constant(0, task.dtype).repeated(lanes))
        for _, row, column in task.terms(place):
            a, b = y + row * width, x + column * width
            for i in loop(word(0), whole, lanes):
                total.set(fma((a + i).load(lanes), (b + i).load(lanes), total.get()))
            if lanes > 1:
                with when(whole < width):
                    mask = first_lanes(width - whole, lanes)
                    total.set(fma((a + whole).load(lanes, mask), (b + whole).load(lanes, mask), total.get()))
        sums = total.get()
        while half := sums.lanes // 2:
            sums = sums.shuffled(list(range(half))) + sums.shuffled(list(range(half, 2 * half)))
        (values + place).store(sums)


_KERNELS: dict[str, Callable[..., None]] = {"sparse_product": _sparse_product, "sampled_product": _sampled_product}


def sparse_kernel(name: str, dtype: str, index: str, *variant: str) -> Callable[[int, int, int, int], int]:
    """The kernel that works out the groups in its box."""

    def emit(block: Value, slots: Value, box: Value) -> None:
        _KERNELS[name](_Task(block, slots, box, np.dtype(dtype), np.dtype(index)), *map(int, variant))

    body = staged(emit)

    def kernel(block: int, slots: int, box: int, scratch: int) -> int:
        body(block, slots, box)
        return 0

    return kernel
