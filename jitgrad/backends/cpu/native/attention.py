"""The kernels of attention, which go through the scores one square tile at a time.

A tile has a row for each key and a column for each query. So a vector holds several queries, and their softmax needs
no sum across lanes. The products are the matmul's register tiles, compiled once and called by address.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jitgrad.backends.attention import Sizes
from jitgrad.backends.cpu.attention import PADDING, PITCH, Areas, Job, Task
from jitgrad.backends.cpu.native.floats import integer_type, polynomial
from jitgrad.backends.cpu.native.intrinsics import indirect_call, staged
from jitgrad.backends.cpu.native.tiles import packer, panel_product
from jitgrad.backends.cpu.native.vector import (
    INDEX,
    Cell,
    Pointer,
    Value,
    any_lane,
    cast,
    constant,
    first_lanes,
    fma,
    lane_numbers,
    loop,
    when,
    where,
)
from jitgrad.backends.cpu.target import Target
from jitgrad.graph.attention import DRAWS, draw
from jitgrad.graph.special import by_width

_ZERO = partial(constant, 0, INDEX)


def _least(a: Value, b: Any) -> Value:
    return where(a < b, a, b)


def _most(a: Value, b: Any) -> Value:
    return where(a > b, a, b)


def _weight(x: Value) -> Value:
    """`exp(x)` for `x <= 0`. It is zero well above the subnormals, which would slow the products that follow."""
    info = np.finfo(x.dtype)
    large = 1.5 * 2.0**info.nmant + (info.maxexp - 1)  # adding it leaves a biased exponent in the low bits
    shifted = fma(x, math.log2(math.e), large)
    rest = fma(x, math.log2(math.e), large - shifted)
    series = polynomial(rest, [math.log(2) ** n / math.factorial(n) for n in range(by_width(x, 7, 13))])
    power = (shifted.view(integer_type(x)) << info.nmant).view(x.dtype)
    return where(x < by_width(x, -69, -600), 0, series * power)


class _Matrix(NamedTuple):
    """An address and two strides, in bytes."""

    start: Value
    down: Any
    across: Any
    dtype: np.dtype

    def at(self, row: Any, column: Any = 0) -> "_Matrix":
        return self._replace(start=self.start + row * self.down + column * self.across)

    @property
    def T(self) -> "_Matrix":
        return self._replace(down=self.across, across=self.down)

    def __getitem__(self, place: tuple[Any, Any]) -> Pointer:
        return Pointer(self.at(*place).start, self.dtype)


class _Tile(NamedTuple):
    query: Value
    key: Value
    queries: Value
    keys: Value
    diagonal: Value  # whether causality cuts through it


def _read(kind: Any, words: Pointer) -> tuple[Any, Pointer]:
    """A named tuple of the next words, and where the others go on."""
    return kind(*((words + i).load() for i in range(len(kind._fields)))), words + len(kind._fields)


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
        self.areas: Any = Areas._make(_Matrix(work + offset, PITCH, size, self.dtype) for offset in offsets)
        self.narrow, self.wide = ((n + (PADDING - 1)) & -PADDING for n in (self.sizes.features, self.sizes.values))

    def each(self) -> Iterator[dict[str, _Matrix]]:
        """Loops over the task's heads, with the matrices of each."""
        for head in loop(self.task.first_head, self.task.last_head):
            starts, self.matrices = Pointer(self.job.starts, INDEX) + head * len(self._dtypes), {}
            for n, (name, dtype) in enumerate(self._dtypes.items()):
                slot, down, across = ((self._strided + (3 * n + i)).load() for i in range(3))
                self.matrices[name] = _Matrix((self._slots + slot).load() + (starts + n).load(), down, across, dtype)
            yield self.matrices

    def _call(self, function: Value, *args: Any) -> None:
        indirect_call(function, *(cast(x, INDEX) if isinstance(x, Value) else constant(x, INDEX) for x in args))

    def pack(self, target: _Matrix, source: _Matrix, rows: Any, columns: Value) -> _Matrix:
        self._call(self.job.pack, target.start, target.down, source.start, source.down, source.across, rows, columns)
        return target

    def multiply(
        self, c: _Matrix, a: _Matrix, b: _Matrix, rows: Value, columns: Value, depth: Value, adds: Any
    ) -> None:
        self._call(
            self.job.product, a.start, a.down, a.across, rows, b.start, b.down, columns, c.start, c.down, depth, adds
        )

    def by_rows(self, area: _Matrix, padded: Value) -> _Matrix:
        """The area as rows of features."""
        return area._replace(down=padded * self.dtype.itemsize)

    def clear(self, area: _Matrix, rows: Value) -> None:
        for row in loop(_ZERO(), rows):
            for column in range(0, self.block, self.lanes):
                area[row, column].store(constant(0, self.dtype).repeated(self.lanes))

    def rescale(self, area: _Matrix, rows: Value, column: Value, factor: Value) -> None:
        """Multiplies one vector of columns."""
        for row in loop(_ZERO(), rows, unroll=4):
            area[row, column].store(area[row, column].load(self.lanes) * factor)

    def unpack(self, target: _Matrix, source: _Matrix, rows: Value, columns: Value, gain: Any, adds: bool) -> None:
        """Writes to an output, whose rows are not padded."""
        whole, lanes = columns & -self.lanes, self.lanes

        def move(row: Value, column: Value, mask: Value | None) -> None:
            place, value = Pointer(target.at(row).start, self.dtype) + column, source[row, column].load(lanes) * gain
            place.store(value + place.load(lanes, mask) if adds else value, mask)

        for column in loop(_ZERO(), whole, lanes):
            for row in loop(_ZERO(), rows, unroll=2):
                move(row, column, None)
        for row in loop(_ZERO(), where(whole < columns, rows, 0)):
            move(row, whole, first_lanes(columns - whole, lanes))

    def load_queries(self, area: _Matrix, first: Value, count: Value) -> None:
        self.pack(area, self.matrices["q"].at(first).T, self.sizes.features, count)
        for column in loop(_ZERO(), count, self.lanes):
            self.rescale(area, self.sizes.features, column, self.scale)

    def tile(self, query: Value, key: Value) -> _Tile:
        queries, keys = _least(self.sizes.queries - query, self.block), _least(self.sizes.keys - key, self.block)
        diagonal = (self.job.causal != 0) & (query == key)
        reach = where(diagonal, (queries + (self._strip - 1)) & -self._strip, keys)
        return _Tile(query, key, queries, _least(keys, reach), diagonal)

    def strips(self, tile: _Tile) -> Iterator[tuple[Value, Value, Value]]:
        """Covers what causality leaves of a tile. A strip has its first row and column, its rows, and its columns."""
        step = where(tile.diagonal, constant(self._strip, INDEX), self.block)
        for corner in loop(_ZERO(), tile.keys, step):  # type: ignore[arg-type]
            yield corner, _least(tile.keys - corner, step), tile.queries - corner

    def columns(self, tile: _Tile) -> Iterator[tuple[Value, Value]]:
        """Each vector of queries, and the number of rows that strips cover there."""
        for column in loop(_ZERO(), tile.queries, self.lanes):
            yield column, where(tile.diagonal, _least((column | (self._strip - 1)) + 1, tile.keys), tile.keys)

    def _read_mask(self, tile: _Tile, bias: _Matrix) -> tuple[Value, Value]:
        """Writes the tile's mask as floats, by queries. Tells whether it shows any score, and changes any."""
        mask, flags = self.matrices["mask"].at(tile.query, tile.key), []
        rows = where(mask.down == 0, 1, tile.queries)
        whole = where(mask.across == mask.dtype.itemsize, tile.keys & -self.lanes, 0)
        for start, stop, lanes in ((_ZERO(), whole, self.lanes), (whole, tile.keys, 1)):
            counts = Cell(constant(0, f"i{self.dtype.itemsize}").repeated(lanes))
            for column in loop(start, stop, lanes):
                for row in loop(_ZERO(), rows):
                    value = mask[row, column].load(lanes)
                    value = where(value, constant(0, self.dtype), -math.inf) if mask.dtype == bool else value
                    bias[row, column].store(value)
                    found = where(value != -math.inf, counts.get() | 1, counts.get())
                    counts.set(where(value != 0, found | 2, found))
            flags.append([any_lane((counts.get() & bit) != 0) for bit in (1, 2)])
        return flags[0][0] | flags[1][0], flags[0][1] | flags[1][1]

    @contextmanager
    def scored(self, tile: _Tile, k: _Matrix, q_t: _Matrix) -> Iterator[None]:
        """A context in which the tile has its scores. It is skipped if the mask hides them all."""
        scores, lanes, masked = self.areas.scores, self.lanes, "mask" in self.matrices
        shows, changes = self._read_mask(tile, self.areas.slopes) if masked else (constant(True, bool),) * 2
        with when(shows):
            for corner, rows, columns in self.strips(tile):
                into = scores.at(corner, corner)
                self.multiply(into, k.at(corner), q_t.at(0, corner), rows, columns, self.sizes.features, False)
            if masked:
                with when(changes):
                    read = self.areas.slopes._replace(down=where(self.matrices["mask"].down == 0, _ZERO(), PITCH))
                    bias = self.pack(self.areas.bias, read.T, tile.keys, tile.queries)
                    for column, rows in self.columns(tile):
                        for row in loop(_ZERO(), rows):
                            shift, place = bias[row, column].load(lanes), scores[row, column]
                            place.store(where(shift == -math.inf, shift, place.load(lanes) + shift))
            with when(tile.diagonal):
                for column, rows in self.columns(tile):
                    for row in loop(column + 1, rows):
                        place, index = scores[row, column], np.dtype(f"i{self.dtype.itemsize}")
                        early = lane_numbers(lanes, index) < cast(row - column, index)
                        place.store(where(early, -math.inf, place.load(lanes)))
            yield

    def dropout(self, tile: _Tile, column: Value) -> Callable[[Value, Value], Value]:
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

    def gather(self, tile: _Tile, totals_t: _Matrix, rows_of: _Matrix, weights: _Matrix, features: Value) -> None:
        """Adds to each query's total the rows of the tile's keys, by their weights."""
        for corner, rows, columns in self.strips(tile):
            a, b = rows_of.at(corner).T, weights.at(corner, corner)
            self.multiply(totals_t.at(0, corner), a, b, features, columns, rows, True)


def _soften(h: Head, tile: _Tile, statistics: _Matrix, totals_t: _Matrix) -> None:
    """Turns scores into weights, relative to the largest score so far; and brings earlier sums down to that."""
    scores, lanes = h.areas.scores, h.lanes
    for column, rows in h.columns(tile):
        before = statistics[0, column].load(lanes)
        top = Cell(before)
        for row in loop(_ZERO(), (rows + 1) >> 1, unroll=2):  # from both ends, which halves the chain
            top.set(
                _most(_most(scores[row, column].load(lanes), scores[rows - 1 - row, column].load(lanes)), top.get())
            )
        shift, drop = where(top.get() == -math.inf, 0, top.get()), h.dropout(tile, column)
        total, fade = Cell(constant(0, h.dtype).repeated(lanes)), _weight(before - shift)
        for row in loop(_ZERO(), rows, unroll=2):
            weight = _weight(scores[row, column].load(lanes) - shift)
            total.set(total.get() + weight)
            scores[row, column].store(drop(row, weight))
        statistics[0, column].store(top.get())
        statistics[1, column].store(fma(statistics[1, column].load(lanes), fade, total.get()))
        with when((tile.key != 0) & any_lane(top.get() != before)):
            h.rescale(totals_t, h.sizes.values, column, fade)


def _forward(h: Head) -> None:
    areas, sizes, task, block, lanes = h.areas, h.sizes, h.task, h.block, h.lanes
    causal = h.job.causal != 0
    for x in h.each():
        for first in loop(task.first_query, task.last_query, h.job.group):
            last = _least(first + h.job.group, task.last_query)

            def blocks(start: Value, first: Value = first, last: Value = last) -> Iterator[tuple[Any, ...]]:
                for query in loop(start, last, block):
                    n = (query - first) >> (block.bit_length() - 1)
                    kept = areas.q_t.at(n * h.narrow), areas.totals_t.at(n * h.wide), areas.statistics.at(2 * n)
                    yield query, _least(last - query, block), *kept

            for query, count, q_t, totals_t, statistics in blocks(first):
                h.load_queries(q_t, query, count)
                h.clear(totals_t, sizes.values)
                for column in range(0, block, lanes):
                    for row, value in enumerate((-math.inf, 0)):
                        statistics[row, column].store(constant(value, h.dtype).repeated(lanes))
            for key in loop(_ZERO(), where(causal, _least(last, sizes.keys), sizes.keys), block):
                keys = _least(sizes.keys - key, block)
                k = h.pack(h.by_rows(areas.k, h.narrow), x["k"].at(key), keys, sizes.features)
                v = h.pack(h.by_rows(areas.v, h.wide), x["v"].at(key), keys, sizes.values)
                for query, _, q_t, totals_t, statistics in blocks(where(causal, _most(first, key), first)):
                    tile = h.tile(query, key)
                    with h.scored(tile, k, q_t):
                        _soften(h, tile, statistics, totals_t)
                        h.gather(tile, totals_t, v, areas.scores, sizes.values)
            for query, count, _, totals_t, statistics in blocks(first):
                for column in loop(_ZERO(), count, lanes):
                    top, total = (statistics[row, column].load(lanes) for row in range(2))
                    inverse, live = where(total == 0, 0, 1 / total), first_lanes(count - column, lanes)
                    x["statistics"][0, query + column].store(where(top == -math.inf, 0, top), live)
                    x["statistics"][1, query + column].store(inverse, live)
                    h.rescale(totals_t, sizes.values, column, inverse)
                rows = h.pack(h.by_rows(areas.staging, h.wide), totals_t.T, count, sizes.values)
                h.unpack(x["out"].at(query), rows, count, sizes.values, 1, adds=False)


def _load_gradient(h: Head, query: Value, count: Value) -> None:
    """Transposes a block of `dout`, and puts under the statistics each query's mean slope: `dout` times the output."""
    areas, x, values = h.areas, h.matrices, h.sizes.values
    h.pack(areas.statistics, x["statistics"].at(0, query), 2, count)
    h.pack(areas.dout_t, x["dout"].at(query).T, values, count)
    h.pack(areas.staging, x["out"].at(query).T, values, count)
    for column in loop(_ZERO(), count, h.lanes):
        mean = Cell(constant(0, h.dtype).repeated(h.lanes))
        for row in loop(_ZERO(), values):
            mean.set(fma(*(area[row, column].load(h.lanes) for area in (areas.dout_t, areas.staging)), mean.get()))
        areas.statistics[2, column].store(mean.get())


def _differentiate(h: Head, tile: _Tile, v: _Matrix) -> None:
    """Turns scores into weights, and fills `slopes` with the gradient of the scores."""
    scores, slopes, lanes = h.areas.scores, h.areas.slopes, h.lanes
    for corner, rows, columns in h.strips(tile):
        dout_t = h.areas.dout_t.at(0, corner)
        h.multiply(slopes.at(corner, corner), v.at(corner), dout_t, rows, columns, h.sizes.values, False)
    for column, rows in h.columns(tile):
        top, inverse, mean = (h.areas.statistics[row, column].load(lanes) for row in range(3))
        drop = h.dropout(tile, column)
        for row in loop(_ZERO(), rows, unroll=2):
            weight = _weight(scores[row, column].load(lanes) - top) * inverse
            kept, slope = drop(row, weight), drop(row, slopes[row, column].load(lanes))
            scores[row, column].store(kept)
            slopes[row, column].store(weight * (slope - mean))


def _backward(h: Head) -> None:
    areas, sizes, task, block = h.areas, h.sizes, h.task, h.block
    causal, for_queries, for_keys = h.job.causal != 0, task.for_queries != 0, task.for_keys != 0
    k, dk, q, dq = (h.by_rows(area, h.narrow) for area in (areas.k, areas.dk, areas.q, areas.staging))
    v, dv, dout = (h.by_rows(area, h.wide) for area in (areas.v, areas.dv, areas.dout))
    for x in h.each():
        for first in loop(task.first_key, task.last_key, h.job.group):
            keys = _least(task.last_key - first, h.job.group)
            h.pack(k, x["k"].at(first), keys, sizes.features)
            h.pack(v, x["v"].at(first), keys, sizes.values)
            blocks = (keys + (block - 1)) >> (block.bit_length() - 1)
            h.clear(areas.dk, blocks * h.narrow)
            h.clear(areas.dv, blocks * h.wide)
            for query in loop(where(causal, _most(first, task.first_query), task.first_query), task.last_query, block):
                count = _least(sizes.queries - query, block)
                h.pack(q, x["q"].at(query), count, sizes.features)
                h.pack(dout, x["dout"].at(query), count, sizes.values)
                h.load_queries(areas.q_t, query, count)
                _load_gradient(h, query, count)
                h.clear(areas.totals_t, sizes.features)
                for key in loop(_ZERO(), where(causal, _least(keys, query - first + 1), keys), block):
                    tile = h.tile(query, first + key)
                    with h.scored(tile, k.at(key), areas.q_t):
                        _differentiate(h, tile, v.at(key))
                        with when(for_queries):
                            h.gather(tile, areas.totals_t, k.at(key), areas.slopes, sizes.features)
                        for total, a, b, n in (
                            (dk, areas.slopes, q, sizes.features),
                            (dv, areas.scores, dout, sizes.values),
                        ):
                            with when(for_keys):
                                for corner, rows, depth in h.strips(tile):
                                    h.multiply(
                                        total.at(key + corner), a.at(corner, corner), b.at(corner), rows, n, depth, True
                                    )
                with when(for_queries):
                    h.pack(dq, areas.totals_t.T, count, sizes.features)
                    for adds in (False, True):
                        with when((first != 0) == adds):
                            h.unpack(x["dq"].at(query), dq, count, sizes.features, h.scale, adds)
            with when(for_keys):
                h.unpack(x["dk"].at(first), dk, keys, sizes.features, h.scale, adds=False)
                h.unpack(x["dv"].at(first), dv, keys, sizes.values, 1, adds=False)


def _product(target: Target, dtype: np.dtype) -> Callable[..., int]:
    lanes, size = target.lanes(dtype.itemsize), dtype.itemsize
    panel, multiply = lanes * target.tile_vectors, staged(panel_product(dtype, lanes, target.tile_vectors))

    def product(a, a_row, a_step, rows, b, b_step, columns, c, c_row, depth, adds):  # type: ignore[no-untyped-def]
        for j in range(0, columns, panel):
            width = min(panel, columns - j)
            multiply(a, a_row, a_step, rows, b + j * size, b_step, width, c + j * size, c_row, depth, adds)
        return 0

    return product


def _pack(target: Target, dtype: np.dtype) -> Callable[..., int]:
    copy = staged(packer(dtype, target.lanes(dtype.itemsize)))

    def pack(into: int, pitch: int, source: int, down: int, across: int, rows: int, columns: int) -> int:
        copy(into, pitch, source, down, across, rows, columns)
        return 0

    return pack


def attention_kernel(target: Target, detail: str) -> Callable[..., int]:
    """`detail` has a `name:dtype` for each matrix of a pass, or for one of the two functions that the passes call."""
    dtypes = {name: np.dtype(dtype) for name, dtype in (word.split(":") for word in detail.split())}
    if "q" not in dtypes:
        return (_pack if "pack" in dtypes else _product)(target, *dtypes.values())
    emit = _backward if "dq" in dtypes else _forward
    body = staged(lambda *addresses: emit(Head(target, dtypes, *addresses)))

    def attention(words: int, slots: int, box: int, scratch: int) -> int:
        body(words, slots, box, scratch)
        return 0

    return attention
