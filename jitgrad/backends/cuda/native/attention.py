"""The kernels of attention. A block owns some rows of one result, and walks the tiles of scores that bear on them.

The rows are queries for the output and `dq`, and keys for `dk` and `dv`; the rows of the other kind pass by. Each tile
becomes weights, which go through shared memory to multiply those other rows. A matrix is its address and two strides.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from jitgrad.backends.cuda.attention import PATCH
from jitgrad.backends.cuda.native.kernels import (
    WORDS,
    as_uint64,
    copy_four,
    cuda,
    device_function,
    load_bool,
    narrowed,
    opaque,
    shuffle,
    store,
    thread_number,
    where,
)
from jitgrad.graph.attention import DRAWS, draw

Matrix = tuple[int, int, int]

DEPTH = 16  # steps of a product that shared memory holds at once
HIDDEN = -math.inf

as_int64, load_uint32, exp, unfused_product = (WORDS[x] for x in ("as_int64", "load_uint32", "exp", "unfused_product"))
_draw = device_function(draw)


@device_function
def _at(matrix: Matrix, row: int, column: int) -> int:
    return matrix[0] + row * matrix[1] + column * matrix[2]


def _products(dtype: str, across: int, columns: int) -> tuple[Any, Any, int, int]:
    """A block's two products, and the lengths of the two shared arrays that they need."""
    kind, load, side, width = WORDS[dtype], WORDS[f"load_{dtype}"], across * PATCH, across * columns
    pitch, threads = side + PATCH, across * across  # the padding spreads a column over the memory banks
    slab, bits = DEPTH * pitch, across.bit_length() - 1
    depth_bits, shared_rows = DEPTH.bit_length() - 1, threads // DEPTH

    @device_function
    def share(slabs: Any, start: int, matrix: Matrix, first: int, rows: int, step: int, depth: int) -> None:
        row, k = thread_number() >> depth_bits, thread_number() & (DEPTH - 1)
        address, place = _at(matrix, first + row, step + k), opaque(start + k * pitch + row)
        room = narrowed(where(step + k < depth, rows - first - row, 0))
        for u in range(side // shared_rows):
            slabs[as_uint64(place + u * shared_rows)] = load(address, u * shared_rows < room)
            address = opaque(address + shared_rows * matrix[1])

    @device_function
    def compare(
        sums: Any, slabs: Any, a: Matrix, own: int, owns: int, b: Matrix, other: int, others: int, depth: int
    ) -> None:
        """The thread's patch of `a @ b.T`, in the tile that starts at those two rows."""
        top, left = (thread_number() >> bits) * PATCH, (thread_number() & (across - 1)) * PATCH
        column, row = cuda.local.array(PATCH, kind), cuda.local.array(PATCH, kind)
        for i in range(PATCH):
            for j in range(PATCH):
                sums[i, j] = 0
        step = 0
        while step < depth:
            share(slabs, 0, a, own, owns, step, depth)
            share(slabs, slab, b, other, others, step, depth)
            cuda.syncthreads()
            for k in range(DEPTH):
                copy_four(column, slabs, k * pitch + top)
                copy_four(row, slabs, slab + k * pitch + left)
                for i in range(PATCH):
                    for j in range(PATCH):
                        sums[i, j] += column[i] * row[j]
            cuda.syncthreads()
            step = opaque(step + DEPTH)  # a loop that the compiler can count, it unrolls until registers run out

    @device_function
    def gather(
        totals: Any, weights: Any, slabs: Any, tile: Any, b: Matrix, other: int, others: int, first: int, features: int
    ) -> None:
        """Adds to the totals the tile of weights times its rows of `b`, from the column `first` on."""
        top, member = (thread_number() >> bits) * PATCH, thread_number() & (across - 1)
        column, corner = cuda.local.array(PATCH, kind), opaque(member * PATCH * pitch + top)
        for i in range(PATCH):
            for j in range(PATCH):
                tile[as_uint64(corner + (j * pitch + i))] = weights[i, j]
        step = 0
        while step < min(side, others - other):
            for u in range(DEPTH // across):
                row = (thread_number() >> bits) + u * across
                address, place = _at(b, other + step + row, first + member), opaque(row * width + member)
                room = narrowed(where(other + step + row < others, features - first - member, 0))
                for j in range(columns):
                    slabs[as_uint64(place + j * across)] = load(address, j * across < room)
                    address = opaque(address + across * b[2])
            cuda.syncthreads()
            for k in range(DEPTH):
                copy_four(column, tile, (step + k) * pitch + top)
                for j in range(columns):
                    value = slabs[as_uint64(k * width + j * across + member)]
                    for i in range(PATCH):
                        totals[i, j] += column[i] * value
            cuda.syncthreads()
            step = opaque(step + DEPTH)

    return compare, gather, max(2 * slab, DEPTH * width), side * pitch


@functools.cache
def walker(
    role: str, dtype: str, mask_dtype: str | None, drops: bool, across: int, columns: int
) -> Callable[..., None]:
    """The body of the kernel that writes `role`, for `across` threads a side that each keep `columns` of a row."""
    kind, load, real = WORDS[dtype], WORDS[f"load_{dtype}"], WORDS[f"as_{dtype}"]
    forward, by_keys, sloped, writes_means = role == "out", role in ("dk", "dv"), role in ("dq", "dk"), role == "dq"
    selects, adds, side, bits = mask_dtype == "bool", mask_dtype == dtype, across * PATCH, across.bit_length() - 1
    compare, gather, slabs_length, tile_length = _products(dtype, across, columns)

    @device_function
    def ordered(first: Any, second: Any) -> tuple[Any, Any]:
        """Turns something of the queries and of the keys into the block's own and the other, and back."""
        return (second, first) if by_keys else (first, second)

    @device_function
    def bias_at(mask: Matrix, query: int, key: int, queries: int, keys: int, causal: int) -> Any:
        shown = (query < queries) & (key < keys) & ((causal == 0) | (key <= query))
        if selects:
            shown = load_bool(_at(mask, query, key), shown)
        return where(shown, load(_at(mask, query, key), shown) if adds else real(0), real(HIDDEN))

    @device_function
    def row_total(value: Any) -> Any:
        for bit in range(bits):
            value += shuffle(value, 1 << bit)
        return value

    @device_function
    def soften(scores: Any, tops: Any, sums: Any, totals: Any) -> None:
        """Turns scores into weights, relative to the largest so far; and brings earlier sums down to that."""
        for i in range(PATCH):
            top = tops[i]
            for j in range(PATCH):
                top = where(scores[i, j] > top, scores[i, j], top)
            for bit in range(bits):
                rival = shuffle(top, 1 << bit)
                top = where(rival > top, rival, top)
            shift = where(top == real(HIDDEN), real(0), top)
            fade, tops[i] = exp(tops[i] - shift), top
            sums[i] *= fade
            for j in range(columns):
                totals[i, j] *= fade
            for j in range(PATCH):
                scores[i, j] = exp(scores[i, j] - shift)
                sums[i] += scores[i, j]

    def walk(  # type: ignore[no-untyped-def]
        number, chunk, scale, queries, keys, features, values, causal,
        q, k, v, mask, query_bits, key_bits, rate, out, statistics, dout, means, result,
    ):  # fmt: skip
        slabs = cuda.shared.array(slabs_length, kind, alignment=16)
        tile = cuda.shared.array(tile_length, kind, alignment=16)
        scores, slopes = cuda.local.array((PATCH, PATCH), kind), cuda.local.array((PATCH, PATCH), kind)
        totals = cuda.local.array((PATCH, columns), kind)
        tops, sums, mean = cuda.local.array(PATCH, kind), cuda.local.array(PATCH, kind), cuda.local.array(PATCH, kind)
        own, member, first = number * side, thread_number() & (across - 1), chunk * across * columns
        top, left, (owns, others) = own + (thread_number() >> bits) * PATCH, member * PATCH, ordered(queries, keys)
        width, probability = features if sloped else values, load(rate[0], True) if drops else real(0)
        for i in range(PATCH):
            tops[i], sums[i], mean[i] = real(HIDDEN), real(0), real(0)
            for j in range(columns):
                totals[i, j] = 0
        if writes_means:
            for feature in range(member, values, across):
                for i in range(PATCH):
                    live = top + i < queries
                    mean[i] += load(_at(dout, top + i, feature), live) * load(_at(out, top + i, feature), live)
            for i in range(PATCH):
                mean[i] = row_total(mean[i])
                store(_at(means, 0, top + i), mean[i], (top + i < queries) & (member + chunk == 0))

        start, stop = own * causal * by_keys, min(others, own + side) if causal and not by_keys else others
        for other in range(start, stop, side):
            if selects or adds:  # the threads vote on whether the mask shows any of the tile
                tile[0] = 0
                cuda.syncthreads()
                for cell in range(PATCH * PATCH):
                    query, key = ordered(top + cell // PATCH, other + left + cell % PATCH)
                    if bias_at(mask, query, key, queries, keys, causal) != real(HIDDEN):
                        tile[0] = 1
                cuda.syncthreads()
                hidden = tile[0] == 0
                cuda.syncthreads()
                if hidden:
                    continue
            a, b = ordered(q, k)
            compare(scores, slabs, a, own, owns, b, other, others, features)
            if sloped:
                a, b = ordered(dout, v)
                compare(slopes, slabs, a, own, owns, b, other, others, values)
            for i in range(PATCH):
                for j in range(PATCH):
                    query, key = ordered(top + i, other + left + j)
                    bias = bias_at(mask, query, key, queries, keys, causal)
                    scores[i, j] = where(bias == real(HIDDEN), bias, unfused_product(scores[i, j], scale) + bias)
            if forward:
                soften(scores, tops, sums, totals)
            for m in range(PATCH):
                query = other + left + m if by_keys else top + m
                live = query < queries
                if not forward:
                    tops[m], sums[m] = load(_at(statistics, 0, query), live), load(_at(statistics, 1, query), live)
                if sloped and by_keys:
                    mean[m] = load(_at(means, 0, query), live)
                for n in range(PATCH):
                    (i, j), key, gain = ordered(m, n), top + n if by_keys else other + left + n, real(1)
                    if drops:
                        of_query = as_int64(load_uint32(_at(query_bits, query, 0), live))
                        drawn = real(_draw(of_query, as_int64(load_uint32(_at(key_bits, 0, key), key < keys))))
                        gain = where(drawn >= probability * real(DRAWS), real(1) / (real(1) - probability), real(0))
                    weight = scores[i, j] if forward else exp(scores[i, j] - tops[m]) * sums[m]
                    scores[i, j] = weight * (slopes[i, j] * gain - mean[m] if sloped else gain)
            passing = (q if sloped else dout) if by_keys else (k if sloped else v)
            gather(totals, scores, slabs, tile, passing, other, others, first, width)

        for i in range(PATCH):
            factor, live = scale if sloped else real(1), top + i < owns
            if forward:
                total, leads = row_total(sums[i]), live & (member + chunk == 0)
                factor = where(total == 0, real(0), real(1) / total)
                store(_at(statistics, 0, top + i), where(tops[i] == real(HIDDEN), real(0), tops[i]), leads)
                store(_at(statistics, 1, top + i), factor, leads)
            for j in range(columns):
                feature = first + j * across + member
                store(_at(result, top + i, feature), totals[i, j] * factor, live & (feature < width))

    return device_function(walk)
