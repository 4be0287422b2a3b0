"""The kernels of Winograd's method: the transforms, and the walk that multiplies their blocks in register tiles."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numba import types

from jitgrad.backends.cpu.native.intrinsics import indirect_call, staged
from jitgrad.backends.cpu.native.tiles import panel_product
from jitgrad.backends.cpu.native.words import on_stack, read_block, stretches, word
from jitgrad.backends.cpu.target import Target
from jitgrad.backends.cpu.winograd_blocks import Axis, Job, Piece, Side, Task
from jitgrad.backends.cpu.winograd_matrices import Filtering
from jitgrad.backends.native.vector import (
    I32,
    INDEX,
    Cell,
    Pointer,
    Value,
    any_lane,
    builder,
    cast,
    constant,
    fma,
    loop,
    when,
    where,
)

FLOAT = np.dtype(np.float32)


def _box(*words: Value) -> Value:
    box = on_stack(INDEX, len(words))
    for i, value in enumerate(words):
        (box + i).store(value)
    return box.address


def _divmod(a: Value, b: Value) -> tuple[Value, Value]:
    quotient = Value(builder().udiv(a.ir, b.ir), INDEX)
    return quotient, a - quotient * b


def _dot(factors: np.ndarray, values: Sequence[Value]) -> Value:
    (factor, total), *terms = sorted(((k, x) for k, x in zip(factors, values) if k), key=lambda term: term[0] != 1)
    total = total if factor == 1 else total * factor
    for factor, x in terms:
        total = total + x if factor == 1 else total - x if factor == -1 else fma(x, factor, total)
    return total


def _applied(matrix: np.ndarray, values: Sequence[Value]) -> list[Value]:
    """Opposite places give neighbouring columns, or rows, that differ only in signs. Those share their work."""
    matrix, values, results = matrix.copy(), list(values), list[Value]()
    for j in range(len(values) - 1):
        a, b = matrix[:, j].copy(), matrix[:, j + 1].copy()
        if (abs(a) == abs(b)).all() and (a + b).any() and (a - b).any():
            matrix[:, j], matrix[:, j + 1] = (a + b) / 2, (a - b) / 2
            values[j : j + 2] = values[j] + values[j + 1], values[j] - values[j + 1]
    while len(results) < len(matrix):
        a, b = matrix[len(results)], matrix[min(len(results) + 1, len(matrix) - 1)]
        if (abs(a) == abs(b)).all() and (a + b).any() and (a - b).any():
            even, odd = _dot((a + b) / 2, values), _dot((a - b) / 2, values)
            results += even + odd, even - odd
        else:
            results.append(_dot(a, values))
    return results


def _transformed(matrices: Sequence[np.ndarray], load: Callable[[int, int], Value]) -> Iterator[tuple[int, int, Value]]:
    down, across = matrices
    rows = [_applied(across, [load(i, j) for j in range(across.shape[1])]) for i in range(down.shape[1])]
    for j, column in enumerate(zip(*rows)):
        for i, value in enumerate(_applied(down, column)):
            yield i, j, value


class _Array:
    """Finds the squares of one side, and its transformed blocks."""

    def __init__(self, words: Value, slots: Value, scratch: Value) -> None:
        self._words, self._slots, self._scratch, self.side = words, slots, scratch, read_block(Side, words)
        self.axes = [read_block(Axis, words, len(Side._fields) + i * len(Axis._fields)) for i in range(2)]
        self._start = (Pointer(slots, INDEX) + self.side.slot).load() + self.side.offset

    def square(self, item: Value, is_filter: bool = False) -> Callable[[Any, Any], tuple[Value, Value]]:
        """For each place of an item's square, the address of its first channel and whether it is inside the array."""
        corner = [word(0)] * 2
        for i, axis in () if is_filter else reversed([*enumerate(self.axes)]):
            item, number = _divmod(item, axis.squares)
            group, phase = _divmod(number, axis.dilation)
            corner[i] = axis.start + group * axis.leap + phase

        def place(*steps: Any) -> tuple[Value, Value]:
            address, inside = self._start + item * self.side.stride, constant(True, bool)
            for axis, start, step in zip(self.axes, corner, steps):
                at = start + axis.dilation * step
                address, inside = address + at * axis.stride, inside & (at.view(np.uint64) < axis.limit.view(np.uint64))
            return address, inside

        return place

    def block(self, item: Value, channel: Value) -> Value:
        side, is_stored = self.side, self.side.block_slot >= 0
        stored = (Pointer(self._slots, INDEX) + where(is_stored, side.block_slot, 0)).load()
        down, across = _divmod(item, side.item_block)[0], _divmod(channel, side.channel_block)[0]
        return (
            where(is_stored, stored, self._scratch)
            + side.block_offset
            + down * side.item_leap
            + across * side.channel_leap
        )

    def transform(self, *piece: Value) -> Value:
        return Value(indirect_call(self.side.code, self._words, self._slots, _box(*piece), self._scratch), INDEX)


def _transform(target: Target, role: str, back: bool, filterings: Sequence[Filtering], *addresses: Value) -> Value:
    """One block, to the points or back from them. On the way back it tells whether any result is not finite."""
    words, slots, box, scratch = addresses
    array, piece, lanes = _Array(words, slots, scratch), read_block(Piece, box), target.lanes(FLOAT.itemsize)
    side, matrices, panel = array.side, [x.matrix(role) for x in filterings], lanes * target.tile_vectors
    block, places = array.block(piece.first_item, piece.first_channel), [range(x.shape[1]) for x in matrices]
    outside, zeros = side.outside + scratch if back else side.outside, Cell(constant(0, FLOAT).repeated(lanes))

    def load(at: Value) -> Value:
        if role != "filter":
            return Pointer(at, FLOAT).load(lanes)
        vector = constant(0, FLOAT).repeated(lanes).ir
        for lane in range(lanes):
            vector = builder().insert_element(vector, Pointer(at + lane * side.lane_stride, FLOAT).load().ir, I32(lane))
        return Value(vector, FLOAT)

    def store(at: Value, value: Value) -> None:
        for lane, part in enumerate([value.shuffled([i]) for i in range(lanes)] if role == "filter" else [value]):
            Pointer(at + lane * side.lane_stride, FLOAT).store(part)

    for item in loop(piece.first_item, piece.last_item):
        square, starts = array.square(item, role == "filter"), {}
        for place in itertools.product(*places):
            address, inside = square(*place)
            address += piece.first_channel * side.lane_stride
            starts[place] = address if role == "filter" else where(inside, address, outside)
        for channel in loop(word(0), piece.last_channel - piece.first_channel, lanes):
            panels, rest = _divmod(channel, word(panel))
            first = block + (item - piece.first_item) * side.pitch + panels * side.panel_stride + rest * FLOAT.itemsize
            along = channel * side.lane_stride

            def point(i: int, j: int) -> Pointer:
                return Pointer(first + (j * len(matrices[0]) + i) * side.point_stride, FLOAT)  # noqa: B023

            if back:
                results = []
                for i, j, value in _transformed([x.T for x in matrices], lambda i, j: point(i, j).load(lanes)):
                    store(starts[i, j] + along, value)
                    results.append(value)
                zeros.set(fma(functools.reduce(operator.add, results), 0, zeros.get()))
            else:
                for i, j, value in _transformed(matrices, lambda i, j: load(starts[i, j] + along)):  # noqa: B023
                    point(i, j).store(value)
    return cast(any_lane(zeros.get() != 0), INDEX)


def _product(target: Target, words: Value, slots: Value, box: Value, scratch: Value) -> Value:
    job, task, lanes = read_block(Job, words), read_block(Task, box), target.lanes(FLOAT.itemsize)
    left, right, result = (_Array(x, slots, scratch) for x in (job.left, job.right, job.result))
    a, b, c, is_gradient = left.side, right.side, result.side, job.is_gradient != 0
    multiply, panel = panel_product(FLOAT, lanes, target.tile_vectors), lanes * target.tile_vectors
    a_row, a_step = where(is_gradient, FLOAT.itemsize, a.pitch), where(is_gradient, a.pitch, FLOAT.itemsize)
    held = {x: (Cell(word(-1)), Cell(word(-1))) for x in (left, right)}

    def ready(array: _Array, *piece: Value) -> Value:
        """The address of a block. The scratch memory may still hold it."""
        item, channel = held[array]
        with when((array.side.block_slot < 0) & ((item.get() != piece[0]) | (channel.get() != piece[2]))):
            array.transform(*piece)
            item.set(piece[0])
            channel.set(piece[2])
        return array.block(piece[0], piece[2])

    for rows in stretches(task.first_row, task.last_row, c.item_block):
        for columns in stretches(task.first_column, task.last_column, c.channel_block):
            sums = scratch + c.block_offset
            for steps in stretches(task.first_step, task.last_step, b.item_block):
                lefts = ready(left, *(where(is_gradient, *x) for x in zip((*steps, *rows), (*rows, *steps))))
                rights, height, depth = ready(right, *steps, *columns), rows[1] - rows[0], steps[1] - steps[0]
                for point in loop(word(0), job.points):
                    for start, stop in stretches(word(0), columns[1] - columns[0], panel):
                        number = _divmod(start, word(panel))[0]
                        strip = lefts + point * a.point_stride, a_row, a_step, height
                        side = rights + point * b.point_stride + number * b.panel_stride, b.pitch, stop - start
                        into = sums + point * c.point_stride + number * c.panel_stride, c.pitch
                        multiply(*strip, *side, *into, depth, steps[0] - task.first_step)
            with when(result.transform(rows[0] + task.shift, rows[1] + task.shift, *columns) != 0):
                block = _box(*rows, *columns, task.first_step, task.last_step, task.shift)
                indirect_call(job.repair, words, slots, block, scratch)
    return word(0)


def _repair(is_gradient: bool, words: Value, slots: Value, box: Value, scratch: Value) -> Value:
    """The transforms spread a NaN over a tile, and turn an infinity into NaN. So what is not finite is summed again,
    term by term."""
    job, task = read_block(Job, words), read_block(Task, box)
    left, right, result = (_Array(x, slots, scratch) for x in (job.left, job.right, job.result))
    patches, others = (right, left) if is_gradient else (left, right)

    def places(array: _Array) -> Iterator[tuple[Value, Value]]:
        return ((i, j) for i in loop(word(0), array.axes[0].size) for j in loop(word(0), array.axes[1].size))

    def element(array: _Array, address: Value, channel: Value) -> Pointer:
        return Pointer(address + channel * array.side.lane_stride, FLOAT)

    def add_terms(total: Cell, row: Value, column: Value, step: Value, own: tuple[Value, Value]) -> None:
        patch, other = patches.square(step if is_gradient else row), others.square(step, not is_gradient)
        for place in places(others):
            (down, across), (i, j) = (place, own) if is_gradient else (own, place)
            (x, is_image), (y, is_term) = patch(down * job.step_down + i, across * job.step_across + j), other(*place)
            with when(is_term):
                x = where(is_image, element(patches, x, column if is_gradient else step).address, patches.side.outside)
                first, second = Pointer(x, FLOAT).load(), element(others, y, row if is_gradient else column).load()
                total.set(total.get() + cast(first, np.float64) * cast(second, np.float64))

    for row in loop(task.first_row, task.last_row):
        square = result.square(row + task.shift, is_gradient)
        for own in places(result):
            address, inside = square(*own)
            for column in loop(task.first_column, where(inside, task.last_column, 0)):
                at = element(result, address, column)
                with when(at.load() * 0 != 0):
                    total = Cell(constant(0, np.float64))
                    for step in loop(task.first_step, task.last_step):
                        with when(total.get() == total.get()):
                            add_terms(total, row, column, step, own)
                    at.store(cast(total.get(), FLOAT))
    return word(0)


def winograd_kernel(target: Target, name: str, *details: str) -> Callable[[int, int, int, int], int]:
    """The `product`; the `repair` of a role; or its transform `to` or `from` the points of two filterings."""
    if name == "product":
        emit = functools.partial(_product, target)
    elif name == "repair":
        emit = functools.partial(_repair, details[0] == "filter")
    else:
        filterings = [Filtering(*map(int, x.split(","))) for x in details[1:]]
        emit = functools.partial(_transform, target, details[0], name == "from", filterings)
    body = staged(lambda *addresses: emit(*addresses).ir, types.int64)

    def kernel(words: int, slots: int, box: int, scratch: int) -> int:
        return body(words, slots, box, scratch)

    return kernel
