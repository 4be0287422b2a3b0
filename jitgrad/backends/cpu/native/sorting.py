"""Sorts, by merging vectors of integers that have the order of the values.

A bitonic network sorts each block of a few vectors in registers, and merges runs a block at a time. No branch of
these depends on the data, so no input is slow.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jitgrad.backends.cpu.blocks import WORD
from jitgrad.backends.cpu.native.intrinsics import elements_of, native, staged, words
from jitgrad.backends.cpu.target import Target
from jitgrad.backends.native.vector import Cell, Pointer, Value, cast, llvm_intrinsic, loop, where

Vectors = list[Value]


def _exchanged(a: Value, b: Value) -> tuple[Value, Value]:
    return llvm_intrinsic("smin", a, b), llvm_intrinsic("smax", a, b)


def _within_pair(pair: Vectors, distances: list[int]) -> Vectors:
    """For each distance in turn, puts in order the keys whose places differ by those bits."""
    (a, b), lanes = pair, pair[0].lanes
    held = list(range(2 * lanes))  # the place that each lane of the two stands for
    for distance in distances:
        lows = [place for place in range(2 * lanes) if place < place ^ distance]
        highs = [place ^ distance for place in lows]
        a, b = _exchanged(*(a.shuffled(list(map(held.index, side)), b) for side in (lows, highs)))
        held = lows + highs
    return [a.shuffled([held.index(start + lane) for lane in range(lanes)], b) for start in (0, lanes)]


def _halvings(distance: int) -> list[int]:
    return [1 << power for power in reversed(range(distance.bit_length()))]


def _untangled(vectors: Vectors) -> Vectors:
    """Sorts keys that rise and then fall."""
    half = len(vectors) // 2
    if half == 1:
        return _within_pair(vectors, _halvings(vectors[0].lanes))
    lows, highs = map(list, zip(*map(_exchanged, vectors[:half], vectors[half:])))
    return _untangled(lows) + _untangled(highs)


def _merged(first: Vectors, second: Vectors) -> Vectors:
    return _untangled(first + [x.shuffled(list(reversed(range(x.lanes)))) for x in reversed(second)])


def _sorted(vectors: Vectors) -> Vectors:
    half = len(vectors) // 2
    if half > 1:
        return _merged(_sorted(vectors[:half]), _sorted(vectors[half:]))
    runs = reversed(_halvings(vectors[0].lanes))
    return _within_pair(vectors, [distance for run in runs for distance in (2 * run - 1, *_halvings(run // 2))])


def _key_sorter(target: Target, dtype: np.dtype) -> Any:
    """A function of the keys, as much spare memory, and their number. It returns which of the two ends up sorted.

    Both need room for a whole number of blocks.
    """
    size, lanes, count = dtype.itemsize, target.lanes(dtype.itemsize), target.registers // 4
    block, last_key, elements = count * lanes, np.iinfo(dtype).max, elements_of(dtype)

    def load(address: Value, vectors: int = count) -> Vectors:
        return [(Pointer(address, dtype) + i * lanes).load(lanes) for i in range(vectors)]

    def store(address: Value, vectors: Vectors) -> None:
        for i, vector in enumerate(vectors):
            (Pointer(address, dtype) + i * lanes).store(vector)

    def sort_in_place(vectors: int, address: Value) -> None:
        store(address, _sorted(load(address, vectors)))

    def merge(first: Value, middle: Value, stop: Value, target: Value) -> None:
        """The larger half of each merge waits for the next block, which comes from the run with the smaller head."""
        step, end = block * size, target + (stop - first)
        waiting, left, right = list(map(Cell, load(first))), Cell(first + step), Cell(middle)
        for address in loop(target, end - step, step):
            a, b = left.get(), right.get()
            heads = [Pointer(where(x < stop, x, first), dtype).load() for x in (a, b)]
            takes_left = (a < middle) & ((b == stop) | (heads[0] <= heads[1]))
            moved = cast(takes_left, a.dtype) * step
            left.set(a + moved)
            right.set(b + (step - moved))
            both = _merged([cell.get() for cell in waiting], load(where(takes_left, a, b)))
            store(address, both[:count])
            for cell, vector in zip(waiting, both[count:]):
                cell.set(vector)
        store(end - step, [cell.get() for cell in waiting])

    sort_pair, sort_block, merge_runs = *(staged(partial(sort_in_place, n)) for n in (2, count)), staged(merge)

    def sort_keys(keys: int, spare: int, length: int) -> int:
        padded = 2 * lanes if length <= 2 * lanes else length + (-length & (block - 1))
        for i in range(length, padded):
            elements(keys)[i] = last_key
        if padded == 2 * lanes:
            sort_pair(keys)
            return keys
        total, width = padded * size, block * size
        for start in range(0, total, width):
            sort_block(keys + start)
        while width < total:
            for start in range(0, total, 2 * width):
                stop = min(start + 2 * width, total)
                merge_runs(keys + start, keys + min(start + width, total), keys + stop, spare + start)
            keys, spare, width = spare, keys, 2 * width
        return keys

    return native(sort_keys)


def _key_of(dtype: np.dtype) -> Any:
    """From the bits of a value, an integer in the same order. Zeros tie, and so do NaNs, which come last."""
    integers = np.dtype(f"i{dtype.itemsize}")
    last, infinity = np.iinfo(integers).max, int(np.array(np.inf, f"f{dtype.itemsize}").view(integers))

    def of_float(bits: int) -> int:
        magnitude = bits & last
        return last if magnitude > infinity else -magnitude if bits < 0 else magnitude

    return native(of_float if dtype.kind == "f" else lambda bits: bits)


def sorter(target: Target, dtype: np.dtype) -> Callable[[int, int, int, int, int], None]:
    """A function of a row's length, two stretches of work memory, the row and its result."""
    integers, floating = np.dtype(f"i{dtype.itemsize}"), dtype.kind == "f"
    elements, key_of, sort_keys = elements_of(integers), _key_of(dtype), _key_sorter(target, integers)
    sign, last = np.iinfo(integers).min, np.iinfo(integers).max

    def sort(length: int, work: int, spare: int, source: int, result: int) -> None:
        x, y, keys = elements(source), elements(result), elements(work)
        for i in range(length):
            keys[i] = key_of(x[i])
        keys, changed = elements(sort_keys(work, spare, length)), False
        for i in range(length):
            y[i] = sign - keys[i] if floating and keys[i] < 0 else keys[i]
            changed |= (x[i] == sign) | (keys[i] == last)
        if floating and changed:  # keys lose the sign of a zero and the bits of a NaN, so those are put back in order
            zero, nan = 0, length
            for i in range(length):
                zero, nan = zero + (keys[i] < 0), nan - (keys[i] == last)
            for i in range(length):
                if key_of(x[i]) == 0:
                    y[zero], zero = x[i], zero + 1
                elif key_of(x[i]) == last:
                    y[nan], nan = x[i], nan + 1

    return sort


@native
def _bit_length(number: int) -> int:
    length = 0
    while number >> length:
        length += 1
    return length


def argsorter(target: Target, dtype: np.dtype) -> Callable[[int, int, int, int, int], None]:
    """As `sorter`. It sorts words that hold a key's leading bits and its place; those that tie then take the rest."""
    elements, key_of = elements_of(np.dtype(f"i{dtype.itemsize}")), _key_of(dtype)
    sort_keys = _key_sorter(target, np.dtype(np.int64))

    @native
    def settle(count: int, work: int, spare: int, source: int, run: int, place_bits: int, dropped: int) -> None:
        """Sorts a run of places, whose keys agree but for the bits that were dropped."""
        x, order, rest, rising = elements(source), words(run), words(work), True
        for i in range(count):
            rest[i] = (key_of(x[order[i]]) & ((1 << dropped) - 1)) << place_bits | order[i]
            rising &= i == 0 or rest[i - 1] < rest[i]
        if not rising:
            rest = words(sort_keys(work, spare, count))
            for i in range(count):
                order[i] = rest[i] & ((1 << place_bits) - 1)

    def argsort(length: int, work: int, spare: int, source: int, result: int) -> None:
        x, order, place_bits, used = elements(source), words(result), _bit_length(length - 1), 0
        for i in range(length):
            key = key_of(x[i])
            used |= key ^ (key >> 63)
        dropped = max(0, _bit_length(used) + place_bits - 63)
        for i in range(length):
            words(work)[i] = key_of(x[i]) >> dropped << place_bits | i
        packed = words(sort_keys(work, spare, length))
        if not dropped:
            for i in range(length):
                order[i] = packed[i] & ((1 << place_bits) - 1)
            return
        for i in range(length):  # which frees the work memory
            order[i] = packed[i]
        start, leading = 0, order[0] >> place_bits
        for i in range(length + 1):
            if i == length or order[i] >> place_bits != leading:
                if i > start + 1:
                    settle(i - start, work, spare, source, result + WORD * start, place_bits, dropped)
                if i == length:
                    break
                start, leading = i, order[i] >> place_bits
            order[i] &= (1 << place_bits) - 1

    return argsort
