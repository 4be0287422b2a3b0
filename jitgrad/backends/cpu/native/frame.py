"""What the source of a fused kernel is written in: its operands, loops and running totals."""

import contextlib
import functools
import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jitgrad.backends.cpu.blocks import TAPES_BYTES
from jitgrad.backends.cpu.form import STRIDES, Spacing
from jitgrad.backends.cpu.native.functions import FUNCTIONS
from jitgrad.backends.cpu.native.words import least, stretches, word
from jitgrad.backends.native.vector import (
    INDEX,
    Cell,
    Pointer,
    Value,
    any_lane,
    cast,
    constant,
    constants,
    first_lanes,
    joined,
    lane_numbers,
    loop,
    transposed,
    when,
    where,
)
from jitgrad.backends.passes import expression
from jitgrad.graph.elementwise import neutral
from jitgrad.lower.layout import positions

Bounds = tuple[Value, Value]
_RUN = 16  # the terms of a long float32 sum that are added before they are widened

_WIDEST_CHUNK = 8


class Index(NamedTuple):
    """A position on one axis, or on the vector axis a run of them."""

    first: Value
    lanes: int = 1
    mask: Value | None = None
    count: Any = None  # of a block, its number of positions
    place: Any = None  # of a block's member or an unrolled position, its number there
    shape: tuple[int, ...] = ()  # of a pack, its rows and the axes that each row has


def each(bounds: Bounds) -> Iterator[Index]:
    """A native loop over single positions."""
    for position in loop(*bounds):
        yield Index(position)


def nested(first: Bounds, *others: Bounds) -> Iterator[tuple[Index, ...]]:
    """Several loops, one inside another, in one `for` statement."""
    for index in each(first):
        for inner in nested(*others) if others else [()]:
            yield index, *inner


def unrolled(length: int) -> Iterator[Index]:
    """Yields for each position, so the body is emitted once for each."""
    return (Index(word(position), place=position) for position in range(length))


def first() -> Index:
    return Index(word(0))


def vectors(bounds: Bounds, lanes: int, extent: str = "any", together: int = 1) -> Iterator[Index]:
    """Yields for a loop over whole vectors, several together, and again for a masked loop over what is left.

    So the body is emitted twice, unless the extent is known: `one` vector, `part` of one, or `whole` vectors. With
    either of the first two, that is the last of those that go together, and there is no loop.
    """
    start, stop = bounds
    if extent in ("one", "part"):
        if together == 3:  # the lanes of a value are a power of two
            yield Index(start, 2 * lanes)
            start, together = start + 2 * lanes, 1
        last = start + (together - 1) * lanes
        masks = [*[constants([True] * lanes, bool)] * (together - 1), first_lanes(stop - last, lanes)]
        yield Index(start, together * lanes, joined(masks) if extent == "part" else None)
        return
    end = stop - ((stop - start) & (together * lanes - 1))
    for position in loop(start, end, together * lanes):
        yield Index(position, together * lanes)
    if extent == "any" and together > 1:
        yield from blocks((end, stop), lanes)
    elif extent == "any":
        with when(end < stop):
            yield Index(end, lanes, first_lanes(stop - end, lanes))


def packs(bounds: Bounds, lanes: int, row: tuple[int, ...]) -> Iterator[Index]:
    """As `vectors`, for rows of this shape, which are so narrow that a vector holds several."""
    (start, stop), size = bounds, math.prod(row)
    shape = (lanes // size, *row)
    end = Cell(start)
    for position in loop(start, stop - (shape[0] - 1), shape[0]):
        yield Index(position, lanes, shape=shape)
        end.set(position + shape[0])
    with when(end.get() < stop):
        yield Index(end.get(), lanes, first_lanes((stop - end.get()) * size, lanes), shape=shape)


def blocks(bounds: Bounds, lanes: int) -> Iterator[Index]:
    """Runs of positions that are always masked, so the body is emitted once."""
    start, stop = bounds
    for position in loop(start, stop, lanes):
        count = least(stop - position, lanes)
        yield Index(position, lanes, first_lanes(count, lanes), count)


def members(block: Index) -> Iterator[Index]:
    """A loop over the positions of a block."""
    for place in loop(word(0), block.count):
        yield Index(block.first + place, place=place)


def part(bounds: Bounds, number: Index, chunk: Value) -> Bounds:
    """The bounds of one part of a split reduction."""
    start, stop = number.first * chunk, (number.first + 1) * chunk
    return least(start, bounds[1]), least(stop, bounds[1])


def _picked(vectors: list[Value], picks: list[int]) -> Value:
    """The chosen lanes of several vectors, which are numbered as one."""
    found, lanes = vectors[0], vectors[0].lanes
    places = [pick % lanes for pick in picks]
    for number, vector in enumerate(vectors[1:], 1):
        found = found.shuffled([x + lanes if y // lanes == number else x for x, y in zip(places, picks)], vector)
        places = [pick % lanes if pick // lanes > number else i for i, pick in enumerate(picks)]
    return found


def _chunks(length: int, lanes: int) -> Iterator[tuple[int, int]]:
    """The start and the width of each vector that covers a record. They may overlap, and so need no masks."""
    done = 0
    while done < length:
        width = min(1 << (length - done - 1).bit_length(), 1 << (length.bit_length() - 1), lanes, _WIDEST_CHUNK)
        yield min(done, length - width), width
        done += width


class Operand:
    """A strided array. A step outside the inner loops gives only the kept indices."""

    def __init__(self, start: Pointer, offset: Value, strides: list[Value], spacing: Spacing) -> None:
        self._start, self._offset, self._strides, self._spacing = start, offset, strides, spacing

    @property
    def _known(self) -> tuple[int, ...]:
        spacing = self._spacing
        return (STRIDES[spacing],) if spacing in STRIDES else () if isinstance(spacing, str) else spacing

    @contextlib.contextmanager
    def spaced(self, spacing: Spacing) -> Iterator[None]:
        """A context in which vectors run along another axis, on which it has this spacing."""
        usual, self._spacing = self._spacing, spacing
        yield
        self._spacing = usual

    def alongside(self, other: "Operand") -> "Operand":
        """With the strides of another, which are the same. The compiler then finds one position for both."""
        return Operand(self._start + self._offset, word(0), other._strides, self._spacing)

    def _places(self, run: Index) -> list[int]:
        """How far each lane's element is from the first's. The spare lanes of a pack repeat its last."""
        places = positions(run.shape or (run.lanes,), self._known).ravel().tolist()
        return places + places[-1:] * (run.lanes - len(places))

    def _locate(self, indices: tuple[Index, ...], every_lane: bool = False) -> tuple[Value, Index]:
        """The position of the first lane, or where need be of each; and the index that has the lanes."""
        position, run = self._offset, Index(self._offset)
        for index, stride in zip(indices, self._strides):
            if index.lanes > 1:
                run, stride = index, constant(self._known[0], INDEX) if self._known else stride
                across = constants(self._places(run)) if self._known else lane_numbers(run.lanes) * stride
            position = position + index.first * stride
        if run.lanes > 1 and (self._spacing == "spread" or (every_lane and self._spacing != "repeated")):
            position = position + across
        return position, run

    def _span(self, start: Pointer, run: Index, gaps: bool = False) -> tuple[Pointer, list[int], list[int], Any]:
        """For a run that takes a shuffle: the lowest address, each lane's place from there, each place's lane, and
        the places that may be touched. If its mask has `gaps`, the first lane at a place cannot speak for the rest."""
        places = self._places(run)
        lowest = min(places)
        places = [place - lowest for place in places]
        spanned = range(1 << max(1, *places).bit_length())  # a shuffle needs a vector
        sharers = [[lane for lane, own in enumerate(places) if own == place] or [0] for place in spanned]
        turns = [[x[turn % len(x)] for x in sharers] for turn in range(max(map(len, sharers)) if gaps else 1)]
        masks = [functools.reduce(operator.or_, map(run.mask.shuffled, turns))] if run.mask else []
        if len(set(places)) < len(spanned):
            masks.append(constants([place in places for place in spanned], bool))
        return start + lowest, places, turns[0], functools.reduce(operator.and_, masks) if masks else None

    def _is_shuffled(self, position: Value, run: Index) -> bool:
        return self._spacing not in ("repeated", "adjacent") and position.lanes < run.lanes

    def _read(self, position: Value, run: Index, gaps: bool = False) -> Value:
        if not self._is_shuffled(position, run):
            return (self._start + position).load(1 if self._spacing == "repeated" else run.lanes, run.mask)
        start, places, lanes, mask = self._span(self._start + position, run, gaps)
        return start.load(len(lanes), mask).shuffled(places)

    def _write(self, value: Value, position: Value, run: Index) -> None:
        start, value, mask = self._start + position, value.repeated(run.lanes), run.mask
        if self._is_shuffled(position, run):
            start, _, lanes, mask = self._span(start, run)
            value = value.shuffled(lanes)
        start.store(value, mask)

    def corner(self, indices: tuple[Index, ...]) -> tuple[Pointer, Value]:
        """The first element of a square, and the stride along the last axis."""
        return self._start + self._locate(tuple(Index(index.first) for index in indices))[0], self._strides[-1]

    def addresses(self, shift: Value, *indices: Index) -> Pointer:
        """Of each lane's element."""
        return self._start + (self._locate(indices, every_lane=True)[0] + shift)

    def iota(self, *indices: Index) -> Value:
        return self._locate(indices, every_lane=True)[0]

    def _along_row(self, indices: tuple[Index, ...]) -> Pointer | None:
        """For the usual run, which is adjacent along the last axis."""
        if self._spacing != "adjacent" or indices[-1].lanes == 1:
            return None
        return (self._start + self._locate(indices[:-1])[0]).at(indices[-1].first)

    def load(self, *indices: Index) -> Value:
        if start := self._along_row(indices):
            return start.load(indices[-1].lanes, indices[-1].mask)
        return self._read(*self._locate(indices))

    def edge(self, *indices: Index) -> Value:
        return self.iota(*indices) >= 0

    def masked_load(self, wanted: Value, *indices: Index) -> Value:
        position, run = self._locate(indices)
        mask = wanted.repeated(run.lanes) & run.mask if run.mask else wanted.repeated(run.lanes)
        if run.lanes == 1 or self._spacing == "repeated":
            return where(wanted, (self._start + where(any_lane(mask), position, 0)).load(), 0)
        return where(wanted, self._read(position, run._replace(mask=mask), gaps=True), 0)

    def store(self, value: Value, *indices: Index) -> None:
        if start := self._along_row(indices):
            return start.store(value.repeated(indices[-1].lanes), indices[-1].mask)
        self._write(value, *self._locate(indices))

    def _weave(self, shifts: tuple[int, ...], indices: tuple[Index, ...]) -> tuple[Index, list[Any], list[list[int]]]:
        """For accesses at these shifts, which fill a run of memory: the index that has the lanes; the address and the
        mask of each vector in the run; and for each of its places, which of all the accesses' lanes goes there."""
        position, run = self._locate(indices)
        order = np.argsort([place + shift for shift in shifts for place in self._places(run)]).reshape(len(shifts), -1)
        masks = [run.mask and run.mask.shuffled(lanes) for lanes in (order % run.lanes).tolist()]
        return run, [(self._start + (position + i * run.lanes), mask) for i, mask in enumerate(masks)], order.tolist()

    def load_woven(self, shifts: tuple[int, ...], *indices: Index) -> list[Value]:
        run, vectors, _ = self._weave(shifts, indices)
        loaded = [start.load(run.lanes, mask) for start, mask in vectors]
        return [_picked(loaded, [place + shift for place in self._places(run)]) for shift in shifts]

    def store_woven(self, shifts: tuple[int, ...], values: list[Value], *indices: Index) -> None:
        run, vectors, order = self._weave(shifts, indices)
        for (start, mask), picks in zip(vectors, order):
            start.store(_picked([x.repeated(run.lanes) for x in values], picks), mask)

    def _records(self, indices: tuple[Index, ...], shift: Value | None = None) -> list[Pointer]:
        """Where each lane's record starts. A lane that is masked has that of the first."""
        position, _ = self._locate(tuple(Index(index.first) for index in indices))
        run, stride = next((pair for pair in zip(indices, self._strides) if pair[0].lanes > 1), (first(), position))
        lanes: list[Any] = list(range(run.lanes))
        if run.mask is not None:
            lanes[1:] = [where(run.mask.shuffled([i]), word(i), 0) for i in lanes[1:]]
        starts = [position + stride * lane if self._spacing == "spread" else position for lane in lanes]
        if shift is not None:
            starts = [start + shift.repeated(run.lanes).shuffled([i]) for i, start in enumerate(starts)]
        return [self._start + start for start in starts]

    def load_records(self, shifts: tuple[int, ...], *indices: Index, shift: Value | None = None) -> list[Value]:
        """Some columns of each lane's record, which a gather finds at a further `shift`."""
        starts, found = self._records(indices, shift), dict[int, Value]()
        for column, width in _chunks(shifts[-1] + 1, len(starts)):
            pieces = [(start + column).load(width) for start in starts]
            found |= dict(enumerate(transposed([joined(pieces[i::width]) for i in range(width)]), column))
        return [found[column] for column in shifts]

    def store_records(self, shifts: tuple[int, ...], values: list[Value], *indices: Index) -> None:
        """The first lane is stored last, over what those that are masked have left."""
        starts = self._records(indices)
        for column, width in _chunks(len(values), len(starts)):
            vectors = transposed([x.repeated(len(starts)) for x in values[column : column + width]])
            for lane in reversed(range(len(starts))):
                own = range(lane - lane % width, lane - lane % width + width)
                (starts[lane] + column).store(vectors[lane % width].shuffled(list(own)))

    def gather(self, shift: Value, *indices: Index) -> Value:
        position, run = self._locate(indices, every_lane=shift.lanes > 1)
        return self._read(position + shift, run)

    def put(self, value: Value, shift: Value, *indices: Index) -> None:
        position, run = self._locate(indices, every_lane=shift.lanes > 1)
        self._write(value, position + shift, run)

    def scatter(self, value: Value, shift: Value, *indices: Index) -> None:
        self.put(self.gather(shift, *indices) + value, shift, *indices)


class Frame:
    """Hands out the kernel's words, in order."""

    def __init__(self, words: Value, slots: Value, box: Value, scratch: Value) -> None:
        self._words, self._slots, self._box = (Pointer(address, INDEX) for address in (words, slots, box))
        self._scratch = scratch

    def constant(self, dtype: Any) -> Value:
        value = Pointer(self._words.address, dtype).load()
        self._words += 1
        return value

    def word(self) -> Value:
        return self.constant(INDEX)

    def _strided(self, start: Pointer, rank: int, spacing: Spacing) -> Operand:
        return Operand(start, self.word(), [self.word() for _ in range(rank)], spacing)

    def operand(self, dtype: str, rank: int, spacing: Spacing) -> Operand:
        return self._strided(Pointer((self._slots + self.word()).load(), dtype), rank, spacing)

    def positions(self, dtype: str, rank: int, spacing: Spacing) -> Operand:
        return self._strided(Pointer(self.word(), dtype), rank, spacing)

    def tile(self, dtype: str, rank: int, spacing: Spacing) -> Operand:
        return self._strided(Pointer(self._scratch + self.word(), dtype), rank, spacing)

    def scratch(self, dtype: str, part: int, parts: int) -> Pointer:
        """One of some equal parts of the thread's own memory."""
        return Pointer(self._scratch + TAPES_BYTES // parts * part, dtype)

    def kept(self, axis: int) -> Bounds:
        return (self._box + 2 * axis).load(), (self._box + (2 * axis + 1)).load()

    def reduced(self) -> Bounds:
        return word(0), self.word()


def combine(op: str, a: Value, b: Value) -> Value:
    """Joins two partial results of a reduction. A running total is best given second."""
    if op in ("max", "min") and a.dtype.kind == "f":
        # The inner choice is one instruction, which keeps a NaN in `b`; and the test of `a` need not wait for it.
        return where(a != a, np.nan, where(a > b if op == "max" else a < b, a, b))
    return eval(expression(op, "a", "b"), {**FUNCTIONS, "a": a, "b": b})


class Total:
    """A reduction in progress, in each lane.

    Unless its terms are few, a float32 sum runs in float64, so that its error does not grow with length.
    """

    def __init__(self, op: str, dtype: str, lanes: int, few: bool = False) -> None:
        self._op, self._dtype, self._lanes, self._is_few = op, np.dtype(dtype), lanes, few
        self._running = np.dtype(np.float64) if (op, dtype) == ("sum", "float32") and not few else self._dtype
        self._cell = Cell(constant(neutral(op, self._running), self._running).repeated(lanes))

    def _folded(self, value: Value, lanes: int) -> Value:
        while (half := value.lanes // 2) >= lanes:
            value = combine(self._op, value.shuffled(list(range(half))), value.shuffled(list(range(half, 2 * half))))
        return value

    def include(self, value: Value, index: Index) -> None:
        if index.mask is not None:
            value = where(index.mask, value, neutral(self._op, self._dtype))
        value, lanes = value.repeated(max(index.lanes, self._lanes)), self._lanes
        if self._is_few and value.lanes > lanes:  # in the order of a loop, which a row has if its length may vary
            terms = [value.shuffled(list(range(i, i + lanes))) for i in range(0, value.lanes, lanes)]
        else:
            terms = [self._folded(value, lanes)]
        for term in terms:
            self._cell.set(combine(self._op, cast(term, self._running), self._cell.get()))

    @contextlib.contextmanager
    def narrowed(self) -> Iterator[None]:
        """A context for a few terms, which are summed in their own dtype before they join the others."""
        cell, running = self._cell, self._running
        self._cell, self._running = Cell(constant(0, self._dtype).repeated(self._lanes)), self._dtype
        yield
        cell.set(cell.get() + cast(self._cell.get(), running))
        self._cell, self._running = cell, running

    def by_lane(self) -> Value:
        return cast(self._cell.get(), self._dtype)

    def across_lanes(self) -> Value:
        return cast(self._folded(self._cell.get(), 1), self._dtype)


def runs(bounds: Bounds, *sums: Any) -> Iterator[Index]:
    """As `each`, for float32 sums. To widen every term would take longer than to fetch it."""
    for run in stretches(*bounds, _RUN):
        with contextlib.ExitStack() as stack:
            for total in np.ravel(sums):
                stack.enter_context(total.narrowed())
            yield from each(run)


def totals(shape: tuple[int, ...], op: str, dtype: str, lanes: int) -> np.ndarray:
    """A `Total` for each place in a window."""
    return np.array([Total(op, dtype, lanes) for _ in range(math.prod(shape))]).reshape(shape)
