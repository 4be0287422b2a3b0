"""The steps that both passes of attention take on a square tile of scores.

A tile has a row for each key and a column for each query. So a vector holds several queries, and their softmax needs
no sum across lanes. The products are the matmul's register tiles, compiled once and called by address.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from jitgrad.backends.attention import Sizes
from jitgrad.backends.cpu.attention_blocks import PADDING, PITCH, Areas, Job, Task
from jitgrad.backends.cpu.native.intrinsics import indirect_call
from jitgrad.backends.cpu.native.words import least, read_block, word
from jitgrad.backends.cpu.target import Target
from jitgrad.backends.native.vector import (
    INDEX,
    Cell,
    Pointer,
    Value,
    any_lane,
    cast,
    constant,
    first_lanes,
    lane_numbers,
    loop,
    when,
    where,
)
from jitgrad.graph.attention import DRAWS, draw


@dataclass
class Matrix:
    """An address and two strides, in bytes."""

    start: Value
    down: Any
    across: Any
    dtype: np.dtype

    def at(self, row: Any, column: Any = 0) -> "Matrix":
        return replace(self, start=self.start + row * self.down + column * self.across)

    @property
    def T(self) -> "Matrix":
        return replace(self, down=self.across, across=self.down)

    def __getitem__(self, place: tuple[Any, Any]) -> Pointer:
        return Pointer(self.at(*place).start, self.dtype)


class Tile(NamedTuple):
    """Its first query and key, and how many of each it has."""

    query: Value
    key: Value
    queries: Value
    keys: Value
    diagonal: Value  # whether causality cuts through it


def _read(kind: Any, words: Pointer) -> tuple[Any, Pointer]:
    """A named tuple of the next words, and where the others go on."""
    return read_block(kind, words.address), words + len(kind._fields)


class Head:
    """Emits the steps that both passes take, for the head that `each` has reached."""

    def __init__(self, target: Target, dtypes: dict[str, np.dtype], *addresses: Value) -> None:
        words, self._slots, box, scratch = (Pointer(address, INDEX) for address in addresses)
        self.job, words = _read(Job, words)
        self.sizes, words = _read(Sizes, words)
        offsets, self._strided = _read(Areas, words)
        self.task = _read(Task, box)[0]
        self._dtypes, self.dtype = dtypes, dtypes["q"]
        size, work = self.dtype.itemsize, where(self.task.work != 0, self.task.work, scratch.address)
        self.lanes, self.block = target.lanes(size), PITCH // size
        self._strip = self.block // 4  # the rows of a diagonal tile that share their first column
        self.scale = cast(self.job.scale.view(np.float64), self.dtype)
        self.areas: Any = Areas._make(Matrix(work + offset, PITCH, size, self.dtype) for offset in offsets)
        self.narrow, self.wide = ((n + (PADDING - 1)) & -PADDING for n in (self.sizes.features, self.sizes.values))

    def each(self) -> Iterator[dict[str, Matrix]]:
        """Loops over the task's heads, with the matrices of each."""
        for head in loop(self.task.first_head, self.task.last_head):
            starts, self.matrices = Pointer(self.job.starts, INDEX) + head * len(self._dtypes), {}
            for n, (name, dtype) in enumerate(self._dtypes.items()):
                slot, down, across = ((self._strided + (3 * n + i)).load() for i in range(3))
                self.matrices[name] = Matrix((self._slots + slot).load() + (starts + n).load(), down, across, dtype)
            yield self.matrices

    def _call(self, function: Value, *args: Any) -> None:
        indirect_call(function, *(cast(x, INDEX) if isinstance(x, Value) else word(x) for x in args))

    def pack(self, target: Matrix, source: Matrix, rows: Any, columns: Value) -> Matrix:
        self._call(self.job.pack, target.start, target.down, source.start, source.down, source.across, rows, columns)
        return target

    def near(self, area: Matrix, source: Matrix, rows: Value, columns: Value) -> Matrix:
        """Keys or values, packed unless only one block of queries will read them."""
        packs = self.sizes.queries > self.block
        with when(packs):
            self.pack(area, source, rows, columns)
        pairs = (area.start, source.start), (area.down, source.down), (area.across, source.across)
        start, down, across = (where(packs, *pair) for pair in pairs)
        return Matrix(start, down, across, self.dtype)

    def multiply(self, c: Matrix, a: Matrix, b: Matrix, rows: Value, columns: Value, depth: Value, adds: Any) -> None:
        self._call(
            self.job.product, a.start, a.down, a.across, rows, b.start, b.down, columns, c.start, c.down, depth, adds
        )

    def by_rows(self, area: Matrix, padded: Value) -> Matrix:
        """The area as rows of features."""
        return replace(area, down=padded * self.dtype.itemsize)

    def fill(self, area: Matrix, rows: Value, value: float) -> None:
        for row in loop(word(0), rows):
            for column in range(0, self.block, self.lanes):
                area[row, column].store(constant(value, self.dtype).repeated(self.lanes))

    def rescale(self, area: Matrix, rows: Value, column: Value, factor: Value) -> None:
        """Multiplies one vector of columns."""
        for row in loop(word(0), rows, unroll=4):
            area[row, column].store(area[row, column].load(self.lanes) * factor)

    def unpack(self, target: Matrix, source: Matrix, rows: Value, columns: Value, gain: Any, adds: bool) -> None:
        """Writes to an output, whose rows are not padded."""
        whole, lanes = columns & -self.lanes, self.lanes

        def move(row: Value, column: Value, mask: Value | None) -> None:
            place, value = Pointer(target.at(row).start, self.dtype) + column, source[row, column].load(lanes) * gain
            place.store(value + place.load(lanes, mask) if adds else value, mask)

        for column in loop(word(0), whole, lanes):
            for row in loop(word(0), rows, unroll=2):
                move(row, column, None)
        for row in loop(word(0), where(whole < columns, rows, 0)):
            move(row, whole, first_lanes(columns - whole, lanes))

    def load_queries(self, area: Matrix, first: Value, count: Value) -> None:
        self.pack(area, self.matrices["q"].at(first).T, self.sizes.features, count)
        for column in loop(word(0), count, self.lanes):
            self.rescale(area, self.sizes.features, column, self.scale)

    def tile(self, query: Value, key: Value) -> Tile:
        queries, keys = least(self.sizes.queries - query, self.block), least(self.sizes.keys - key, self.block)
        diagonal = (self.job.causal != 0) & (query == key)
        reach = where(diagonal, (queries + (self._strip - 1)) & -self._strip, keys)
        return Tile(query, key, queries, least(keys, reach), diagonal)

    def strips(self, tile: Tile) -> Iterator[tuple[Value, Value, Value]]:
        """Covers what causality leaves of a tile. A strip has its first row and column, its rows, and its columns."""
        step = where(tile.diagonal, constant(self._strip, INDEX), self.block)
        for corner in loop(word(0), tile.keys, step):
            yield corner, least(tile.keys - corner, step), tile.queries - corner

    def columns(self, tile: Tile) -> Iterator[tuple[Value, Value]]:
        """Each vector of queries, and the number of rows that strips cover there."""
        for column in loop(word(0), tile.queries, self.lanes):
            yield column, where(tile.diagonal, least((column | (self._strip - 1)) + 1, tile.keys), tile.keys)

    def _read_mask(self, tile: Tile, bias: Matrix) -> tuple[Value, Value]:
        """Writes the tile's mask as floats, by queries. Tells whether it shows any score, and changes any."""
        mask, flags = self.matrices["mask"].at(tile.query, tile.key), []
        rows = where(mask.down == 0, 1, tile.queries)
        whole = where(mask.across == mask.dtype.itemsize, tile.keys & -self.lanes, 0)
        for start, stop, lanes in ((word(0), whole, self.lanes), (whole, tile.keys, 1)):
            counts = Cell(constant(0, f"i{self.dtype.itemsize}").repeated(lanes))
            for column in loop(start, stop, lanes):
                for row in loop(word(0), rows):
                    value = mask[row, column].load(lanes)
                    value = where(value, constant(0, self.dtype), -math.inf) if mask.dtype == bool else value
                    bias[row, column].store(value)
                    found = where(value != -math.inf, counts.get() | 1, counts.get())
                    counts.set(where(value != 0, found | 2, found))
            flags.append([any_lane((counts.get() & bit) != 0) for bit in (1, 2)])
        return flags[0][0] | flags[1][0], flags[0][1] | flags[1][1]

    @contextmanager
    def scored(self, tile: Tile, k: Matrix, q_t: Matrix) -> Iterator[None]:
        """A context in which the tile has its scores. It is skipped if the mask hides them all."""
        scores, lanes, masked = self.areas.scores, self.lanes, "mask" in self.matrices
        shows, changes = self._read_mask(tile, self.areas.slopes) if masked else (constant(True, bool),) * 2
        with when(shows):
            for corner, rows, columns in self.strips(tile):
                into = scores.at(corner, corner)
                self.multiply(into, k.at(corner), q_t.at(0, corner), rows, columns, self.sizes.features, False)
            if masked:
                with when(changes):
                    read = replace(self.areas.slopes, down=where(self.matrices["mask"].down == 0, word(0), PITCH))
                    bias = self.pack(self.areas.bias, read.T, tile.keys, tile.queries)
                    for column, rows in self.columns(tile):
                        for row in loop(word(0), rows):
                            shift, place = bias[row, column].load(lanes), scores[row, column]
                            place.store(where(shift == -math.inf, shift, place.load(lanes) + shift))
            with when(tile.diagonal):
                for column, rows in self.columns(tile):
                    for row in loop(column + 1, rows):
                        place, index = scores[row, column], np.dtype(f"i{self.dtype.itemsize}")
                        early = lane_numbers(lanes, index) < cast(row - column, index)
                        place.store(where(early, -math.inf, place.load(lanes)))
            yield

    def dropout(self, tile: Tile, column: Value) -> Callable[[Value, Value], Value]:
        """For a vector of queries, the function of a row and a value that drops some lanes."""
        if "rate" not in self.matrices:
            return lambda row, value: value
        rate = self.matrices["rate"][0, 0].load()
        gain, live = 1 / (1 - rate), first_lanes(tile.queries - column, self.lanes)
        bits = self.matrices["query_bits"][tile.query + column + lane_numbers(self.lanes), 0].load(mask=live)

        def drop(row: Value, value: Value) -> Value:
            number = draw(bits, self.matrices["key_bits"][0, tile.key + row].load()).view(np.int32)
            return where(cast(number, self.dtype) >= rate * DRAWS, value * gain, 0)

        return drop

    def gather(self, tile: Tile, totals_t: Matrix, rows_of: Matrix, weights: Matrix, features: Value) -> None:
        """Adds to each query's total the rows of the tile's keys, by their weights."""
        for corner, rows, columns in self.strips(tile):
            a, b = rows_of.at(corner).T, weights.at(corner, corner)
            self.multiply(totals_t.at(0, corner), a, b, features, columns, rows, True)
