"""The kernels of scans and sorts, and those that finish the libraries' LU. Rows lie end to end."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.backends.cuda.mailbox import WORD
from jitgrad.backends.cuda.native.kernels import (
    WORDS,
    as_int32,
    block_number,
    block_size,
    cuda,
    device_function,
    divided,
    load_int64,
    shuffle,
    store,
    thread_number,
    where,
    word_at,
)
from jitgrad.backends.cuda.routines import SCAN_UNROLL, SORTED_RUN
from jitgrad.backends.cuda.scatter import FAN_IN

as_int64, load_int32 = WORDS["as_int64"], WORDS["load_int32"]


@device_function
def _flat_number() -> int:
    return thread_number() + block_number() * block_size()


@functools.cache
def scan(op: str, dtype: str, wide: str) -> Callable[..., None]:
    """A team, which is at most a warp, walks one part of a row, and computes in the `wide` dtype.

    It starts from the total of the parts before it, if `carries` has those. It writes the running totals to `target`
    and its own total to `totals`. Any of the three addresses may be zero.
    """
    size, multiplies, kind = np.dtype(dtype).itemsize, op == "multiply", WORDS[wide]
    load, load_wide, narrow, widen = (WORDS[f"{word}_{name}"] for word in ("load", "as") for name in (dtype, wide))

    @device_function
    def combine(a: Any, b: Any) -> Any:
        return a * b if multiplies else a + b

    def kernel(
        base: int, start: int, target: int, carries: int, totals: int, rows: int, length: int, part: int, team: int
    ) -> None:
        number, member = divided(_flat_number(), team)
        row, piece = divided(number, divided(length + part - 1, part)[0])
        first, room = row * length + piece * part, where(row < rows, min(part, length - piece * part), 0)
        source, neutral, follows = word_at(base) + start, widen(multiplies), (carries != 0) & (piece > 0) & (room > 0)
        carry = where(follows, load_wide(carries + WORD * (number - 1), follows), neutral)
        held = cuda.local.array(SCAN_UNROLL, kind)
        for step in range(0, part, team * SCAN_UNROLL):
            own, total = step + member * SCAN_UNROLL, neutral
            for u in range(SCAN_UNROLL):
                live = own + u < room
                held[u] = where(live, widen(load(source + size * (first + own + u), live)), neutral)
            for u in range(SCAN_UNROLL):
                held[u] = total = combine(total, held[u])
            before, distance = carry, 1
            while distance < team:
                other = shuffle(total, distance)
                before = where((member & distance) != 0, combine(before, other), before)
                total, distance = combine(total, other), 2 * distance
            for u in range(SCAN_UNROLL):
                live = (target != 0) & (own + u < room)
                store(target + size * (first + own + u), narrow(combine(before, held[u])), live)
            carry = combine(carry, total)
        store(totals + WORD * number, carry, (totals != 0) & (member == 0) & (room > 0))

    return kernel


@device_function
def _precedes(a: Any, b: Any, on_a_tie: bool) -> bool:
    """NaN comes last."""
    return where(on_a_tie, (a <= b) | (b != b), (a < b) | ((a == a) & (b != b)))


@functools.cache
def sort(dtype: str) -> Callable[..., None]:
    """One pass of a merge sort, in which each thread finds the new place of one element, and moves it there.

    With no `places` yet it counts those that precede it in a short run. After that it searches the sorted run of
    `width` that lies beside its own.
    """
    size, load = np.dtype(dtype).itemsize, WORDS[f"load_{dtype}"]

    def kernel(
        base: int, start: int, places: int, new_keys: int, new_places: int, count: int, length: int, width: int
    ) -> None:
        flat = _flat_number()
        if flat >= count:
            return
        i = divided(flat, length)[1]
        keys = word_at(base) + start + size * (flat - i)
        key, place = load(keys + size * i, True), where(places != 0, load_int64(places + WORD * flat, places != 0), i)
        if places == 0:
            rank = first = i & -SORTED_RUN
            for j in range(first, min(first + SORTED_RUN, length)):
                rank += as_int64(_precedes(load(keys + size * j, True), key, j < i))
        else:
            low = first = (i & -width) ^ width
            high = min(first + width, length)
            while low < high:
                middle = (low + high) >> 1
                passed = _precedes(load(keys + size * middle, True), key, first < i)
                low, high = where(passed, middle + 1, low), where(passed, high, middle)
            rank = (i & ~width) + low - first
        store(new_keys + size * (flat - i + rank), key, new_keys != 0)
        store(new_places + WORD * (flat - i + rank), place, True)

    return kernel


@functools.cache
def fold(dtype: str) -> Callable[..., None]:
    """One level of the sums of a scatter. `keys` are the sorted places, and `order` has the number of each one's value.

    Partial sums lie at the start of each run of equal keys, and at multiples of `spacing`. A thread at the start of a
    run, or at a multiple of the next level's spacing, gathers those that follow it. All but the first of a run
    have their `places` made negative.
    """
    size, load, narrow = np.dtype(dtype).itemsize, WORDS[f"load_{dtype}"], WORDS[f"as_{dtype}"]

    def kernel(
        values: int, keys: int, order: int, places: int, count: int, length: int, columns: int, spacing: int
    ) -> None:
        flat = _flat_number()
        if flat >= count:
            return
        item, column = divided(flat, columns)
        i, span = divided(item, length)[1], spacing * FAN_IN
        row, key = item - i, load_int64(keys + WORD * item, True)
        own = row + load_int64(order + WORD * item, True)
        follows = (i > 0) & (load_int64(keys + WORD * (item - 1), i > 0) == key)
        store(places + WORD * own, as_int64(-1), follows & (column == 0) & (spacing == 1))
        if follows and i & (span - 1):
            return
        total = load(values + size * (own * columns + column), True)
        j, end = (i & -spacing) + spacing, min((i & -span) + span, length)
        while j < end and load_int64(keys + WORD * (row + j), True) == key:
            other = row + load_int64(order + WORD * (row + j), True)
            total = narrow(total + load(values + size * (other * columns + column), True))
            j += spacing
        store(values + size * (own * columns + column), total, True)

    return kernel


@functools.cache
def repair(dtype: str) -> Callable[..., None]:
    """A block looks at one matrix's LU factors, which are ordered by columns, and leaves unless a pivot is zero.

    cuBLAS stops at a zero pivot, but the determinant's gradient needs the rest, so it is all worked out afresh.
    """
    size, load, narrow = np.dtype(dtype).itemsize, WORDS[f"load_{dtype}"], WORDS[f"as_{dtype}"]
    flag, absolute = WORDS["int32"], WORDS["absolute"]

    @device_function
    def eliminate(a: int, pivots: int, n: int, k: int) -> None:
        t, column, pivot, best = thread_number(), a + size * k * n, k, narrow(0)
        for i in range(k, n):
            entry = load(column + size * i, True)
            if absolute(entry) > absolute(best):
                pivot, best = i, entry
        store(pivots + 4 * k, as_int32(pivot + 1), t == 0)
        cuda.syncthreads()
        for j in range(t, n, block_size()):
            upper, lower = a + size * (j * n + k), a + size * (j * n + pivot)
            first, second = load(upper, True), load(lower, True)
            store(upper, second, True)
            store(lower, first, True)
        cuda.syncthreads()
        for i in range(k + 1 + t, n if best != 0 else 0, block_size()):
            ratio = load(column + size * i, True) / best
            store(column + size * i, ratio, True)
            for other in range(column + size * n, a + size * n * n, size * n):
                store(other + size * i, load(other + size * i, True) - ratio * load(other + size * k, True), True)
        cuda.syncthreads()

    def kernel(base: int, start: int, factors: int, pivots: int, n: int) -> None:
        t, offset, singular = thread_number(), size * n * n * block_number(), cuda.shared.array(1, flag)
        source, a = word_at(base) + start + offset, factors + offset
        if t == 0:
            singular[0] = 0
        cuda.syncthreads()
        for i in range(t, n, block_size()):
            if load(a + size * i * (n + 1), True) == 0:
                singular[0] = 1
        cuda.syncthreads()
        if singular[0]:
            for i in range(t, n * n, block_size()):
                store(a + size * i, load(source + size * i, True), True)
            cuda.syncthreads()
            for k in range(n):
                eliminate(a, pivots + 4 * n * block_number(), n, k)

    return kernel


@functools.cache
def poison(dtype: str) -> Callable[..., None]:
    """cuSOLVER's LU takes NaN for zero. So an entry that is not finite makes its column's pivot NaN, and the last."""
    size, load, narrow = np.dtype(dtype).itemsize, WORDS[f"load_{dtype}"], WORDS[f"as_{dtype}"]

    def kernel(base: int, start: int, factors: int, count: int, n: int) -> None:
        flat = _flat_number()
        entry = load(word_at(base) + start + size * flat, flat < count)
        if entry - entry != 0:
            place = divided(flat, n * n)[1]
            a = factors + size * (flat - place)
            store(a + size * divided(place, n)[0] * (n + 1), narrow(math.nan), True)
            store(a + size * (n * n - 1), narrow(math.nan), True)

    return kernel


@functools.cache
def permutation(dtype: str) -> Callable[..., None]:
    """Each thread follows one row back through LAPACK's swaps, and counts them for the sign."""
    size, narrow = np.dtype(dtype).itemsize, WORDS[f"as_{dtype}"]

    def kernel(pivots: int, order: int, signs: int, count: int, side: int) -> None:
        flat = _flat_number()
        if flat >= count:
            return
        matrix, i = divided(flat, side)
        row, sign = i, 1
        for k in range(side - 1, -1, -1):
            other = min(max(as_int64(load_int32(pivots + 4 * (flat - i + k), True)) - 1, k), side - 1)
            row, sign = where(row == k, other, where(row == other, k, row)), where(other == k, sign, -sign)
        store(order + WORD * flat, as_int64(row), True)
        store(signs + size * matrix, narrow(sign), i == 0)

    return kernel
