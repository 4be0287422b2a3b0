"""The kernels of attention, which go through the scores one tile at a time.

The forward pass keeps a group of queries in cache while all the keys pass by. The backward pass keeps a group of keys
and their gradients, and adds each group's share of the gradient of the queries to the output.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jitgrad.backends.cpu.native.attention_tiles import Head, Matrix, Tile
from jitgrad.backends.cpu.native.intrinsics import staged
from jitgrad.backends.cpu.native.tiles import packer, panel_product
from jitgrad.backends.cpu.native.words import least, most, word
from jitgrad.backends.cpu.target import Target
from jitgrad.backends.native.floats import integer_type, polynomial
from jitgrad.backends.native.vector import Cell, Value, any_lane, constant, first_lanes, fma, loop, when, where
from jitgrad.graph.special import by_width


def _weight(x: Value) -> Value:
    """`exp(x)` for `x <= 0`. It is zero well above the subnormals, which would slow the products that follow."""
    info = np.finfo(x.dtype)
    large = 1.5 * 2.0**info.nmant + (info.maxexp - 1)  # adding it leaves a biased exponent in the low bits
    shifted = fma(x, math.log2(math.e), large)
    rest = fma(x, math.log2(math.e), large - shifted)
    series = polynomial(rest, [math.log(2) ** n / math.factorial(n) for n in range(by_width(x, 7, 13))])
    power = (shifted.view(integer_type(x)) << info.nmant).view(x.dtype)
    return where(x < by_width(x, -69, -600), 0, series * power)


def _soften(h: Head, tile: Tile, statistics: Matrix, totals_t: Matrix) -> None:
    """Turns scores into weights, relative to the largest score so far; and brings earlier sums down to that."""
    scores, lanes = h.areas.scores, h.lanes
    for column, rows in h.columns(tile):
        before = statistics[0, column].load(lanes)
        top = Cell(before)
        for row in loop(word(0), (rows + 1) >> 1, unroll=2):  # from both ends, which halves the chain
            top.set(most(most(scores[row, column].load(lanes), scores[rows - 1 - row, column].load(lanes)), top.get()))
        shift, drop = where(top.get() == -math.inf, 0, top.get()), h.dropout(tile, column)
        total, fade = Cell(constant(0, h.dtype).repeated(lanes)), _weight(before - shift)
        for row in loop(word(0), rows, unroll=2):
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
            last = least(first + h.job.group, task.last_query)

            def blocks(start: Value, first: Value = first, last: Value = last) -> Iterator[tuple[Any, ...]]:
                for query in loop(start, last, block):
                    n = (query - first) >> (block.bit_length() - 1)
                    kept = areas.q_t.at(n * h.narrow), areas.totals_t.at(n * h.wide), areas.statistics.at(2 * n)
                    yield query, least(last - query, block), *kept

            for query, count, q_t, totals_t, statistics in blocks(first):
                h.load_queries(q_t, query, count)
                h.fill(totals_t, sizes.values, 0)
                h.fill(statistics, word(1), -math.inf)
                h.fill(statistics.at(1), word(1), 0)
            for key in loop(word(0), where(causal, least(last, sizes.keys), sizes.keys), block):
                keys = least(sizes.keys - key, block)
                k = h.near(h.by_rows(areas.k, h.narrow), x["k"].at(key), keys, sizes.features)
                v = h.near(h.by_rows(areas.v, h.wide), x["v"].at(key), keys, sizes.values)
                for query, _, q_t, totals_t, statistics in blocks(where(causal, most(first, key), first)):
                    tile = h.tile(query, key)
                    with h.scored(tile, k, q_t):
                        _soften(h, tile, statistics, totals_t)
                        h.gather(tile, totals_t, v, areas.scores, sizes.values)
            for query, count, _, totals_t, statistics in blocks(first):
                for column in loop(word(0), count, lanes):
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
    for column in loop(word(0), count, h.lanes):
        mean = Cell(constant(0, h.dtype).repeated(h.lanes))
        for row in loop(word(0), values):
            dout, out = (area[row, column].load(h.lanes) for area in (areas.dout_t, areas.staging))
            mean.set(fma(dout, out, mean.get()))
        areas.statistics[2, column].store(mean.get())


def _differentiate(h: Head, tile: Tile, v: Matrix) -> None:
    """Turns scores into weights, and fills `slopes` with the gradient of the scores."""
    scores, slopes, lanes = h.areas.scores, h.areas.slopes, h.lanes
    for corner, rows, columns in h.strips(tile):
        dout_t = h.areas.dout_t.at(0, corner)
        h.multiply(slopes.at(corner, corner), v.at(corner), dout_t, rows, columns, h.sizes.values, False)
    for column, rows in h.columns(tile):
        top, inverse, mean = (h.areas.statistics[row, column].load(lanes) for row in range(3))
        drop = h.dropout(tile, column)
        for row in loop(word(0), rows, unroll=2):
            weight = _weight(scores[row, column].load(lanes) - top) * inverse
            kept, slope = drop(row, weight), drop(row, slopes[row, column].load(lanes))
            scores[row, column].store(kept)
            slopes[row, column].store(weight * (slope - mean))


def _backward(h: Head) -> None:
    areas, sizes, task, block = h.areas, h.sizes, h.task, h.block
    causal, for_queries, for_keys = h.job.causal != 0, task.for_queries != 0, task.for_keys != 0
    dk, q, dq = (h.by_rows(area, h.narrow) for area in (areas.dk, areas.q, areas.staging))
    dv, dout = (h.by_rows(area, h.wide) for area in (areas.dv, areas.dout))
    for x in h.each():
        for first in loop(task.first_key, task.last_key, h.job.group):
            keys = least(task.last_key - first, h.job.group)
            k = h.near(h.by_rows(areas.k, h.narrow), x["k"].at(first), keys, sizes.features)
            v = h.near(h.by_rows(areas.v, h.wide), x["v"].at(first), keys, sizes.values)
            blocks = (keys + (block - 1)) >> (block.bit_length() - 1)
            h.fill(areas.dk, blocks * h.narrow, 0)
            h.fill(areas.dv, blocks * h.wide, 0)
            for query in loop(where(causal, most(first, task.first_query), task.first_query), task.last_query, block):
                count = least(sizes.queries - query, block)
                h.pack(q, x["q"].at(query), count, sizes.features)
                h.pack(dout, x["dout"].at(query), count, sizes.values)
                h.load_queries(areas.q_t, query, count)
                _load_gradient(h, query, count)
                h.fill(areas.totals_t, sizes.features, 0)
                for key in loop(word(0), where(causal, least(keys, query - first + 1), keys), block):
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
