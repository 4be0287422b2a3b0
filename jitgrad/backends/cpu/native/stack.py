"""Vectors that a fused kernel keeps aside: between passes, or on its stack to turn rows into lanes."""

from jitgrad.backends.cpu.native.frame import Index, Operand, combine
from jitgrad.backends.cpu.native.words import least, on_stack, word
from jitgrad.backends.native.vector import (
    Cell,
    Pointer,
    Value,
    any_lane,
    builder,
    constant,
    lane_numbers,
    loop,
    transposed,
    when,
    where,
)


class Tape:
    """Values that one pass writes, and that later ones read in the same order."""

    def __init__(self, start: Pointer) -> None:
        self._start, self._position = start, Cell(word(0))

    def rewind(self) -> None:
        self._position.set(word(0))

    def _next(self, run: Index) -> Pointer:
        position = self._position.get()
        self._position.set(position + run.lanes)
        return self._start + position

    def write(self, value: Value, run: Index) -> None:
        self._next(run).store(value.repeated(run.lanes))

    def read(self, run: Index) -> Value:
        return self._next(run).load(run.lanes)


class Lanes:
    """Hands each row of a block its lane of a vector."""

    def __init__(self, value: Value) -> None:
        self._value, self._start = value, on_stack(value.dtype, 1, value.lanes)
        self._start.store(value)

    def get(self, row: Index) -> Value:
        return self._value if self._value.lanes == 1 else (self._start + row.place).load()


def scatter_in_turn(operand: Operand, value: Value, shift: Value, *indices: Index) -> None:
    """Adds lanes that may meet in one element, in order. Those past the edge add a zero that changes nothing.

    The gradient of a window that moves, or of its flip, goes to neighbouring elements; its padding, or a run of sorted
    indices, to just one. Those need no trip through memory for each lane.
    """
    run, target = indices[-1], operand.addresses(shift, *indices)
    value = (value if run.mask is None else where(run.mask, value, -0.0)).repeated(run.lanes)
    addresses, order = target.address.repeated(run.lanes), list(range(run.lanes))
    start = Pointer(addresses.shuffled([0]), target.dtype)
    apart, steps = addresses - start.address, lane_numbers(run.lanes) * target.dtype.itemsize
    same, rising, falling = (~any_lane(apart != pattern) for pattern in (0, steps, -steps))
    with builder().if_else((same | rising | falling).ir, likely=False) as (regular, irregular):
        with regular:
            with when(same):
                start.store(sum([value.shuffled([lane]) for lane in order], start.load()))
            for holds, first, lanes in ((rising, start, order), (falling, start + (1 - run.lanes), order[::-1])):
                with when(holds):
                    first.store(first.load(run.lanes) + value.shuffled(lanes))
        with irregular:
            values, places = Lanes(value), Lanes(target.address)
            for place in loop(word(0), word(run.lanes), unroll=max(run.lanes // 2, 1)):
                lane = Index(place, place=place)
                element = Pointer(places.get(lane), target.dtype)
                element.store(element.load() + values.get(lane))


class Square:
    """A vector for each row of a block. Rows past the block's end hold zeros or earlier rows, and are never stored."""

    def __init__(self, dtype: str, lanes: int) -> None:
        self._start, self._lanes = on_stack(dtype, lanes, lanes), lanes
        for position in loop(word(0), word(lanes * lanes), lanes):
            (self._start + position).store(constant(0, dtype).repeated(lanes))

    def get(self, row: Index) -> Value:
        return (self._start + row.place * self._lanes).load(self._lanes)

    def set(self, value: Value, row: Index) -> None:
        (self._start + row.place * self._lanes).store(value.repeated(self._lanes))

    def _rows(self) -> list[Value]:
        return [(self._start + row * self._lanes).load(self._lanes) for row in range(self._lanes)]

    def totals(self, op: str) -> Value:
        """Reduces each row into its lane. Two rows share each step, and all rows add in the same order."""
        rows, halves = self._rows(), [list(range(first, 2 * self._lanes, 2)) for first in (0, 1)]
        while len(rows) > 1:
            rows = [combine(op, *(a.shuffled(half, b) for half in halves)) for a, b in zip(rows[::2], rows[1::2])]
        return rows[0]

    def _columns(self, operand: Operand, indices: tuple[Index, ...]) -> list[Pointer]:
        """Where each column starts in a crossed operand. Past the edge, the last column repeats."""
        start, stride = operand.corner(indices)
        last = indices[-1].count - 1
        return [start + least(last, column) * stride for column in range(self._lanes)]

    def load_crossed(self, operand: Operand, *indices: Index) -> None:
        columns = [start.load(self._lanes, indices[-2].mask) for start in self._columns(operand, indices)]
        for row, value in enumerate(transposed(columns)):
            (self._start + row * self._lanes).store(value)

    def store_crossed(self, operand: Operand, *indices: Index) -> None:
        # Backwards, so that the last column is written after the spare ones that share its place.
        for start, value in reversed(list(zip(self._columns(operand, indices), transposed(self._rows())))):
            start.store(value, indices[-2].mask)
