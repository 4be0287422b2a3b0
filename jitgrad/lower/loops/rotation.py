"""Carries that move through memory, so that no step copies them.

A stencil cannot overwrite the array that it reads, and `u, before = new, u` changes only names. So each step writes its
new value to a fresh row, and the cursors then hand their addresses on. The rows are those of the loop's own stacked
array, if it keeps the steps, and otherwise a few that take turns.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jitgrad.graph.body import Body
from jitgrad.graph.buffers import is_buffer
from jitgrad.graph.node import Node, ancestors
from jitgrad.graph.sizes import Size
from jitgrad.lower.program import Access, Buffer, Cursor, Fused, Step
from jitgrad.lower.stencils.frames import SMALLEST, shifts


class DelayLine(NamedTuple):
    """A carry that each step computes, and the carries that hold its earlier values, by their positions."""

    carries: list[int]
    stack: int | None  # the result that stacks the first of them
    is_incoming: bool  # whether that is its value before the step


def delay_lines(
    body: Body, free: Sequence[int], stacks: Sequence[int], length: Size, reverse: bool
) -> Iterator[DelayLine]:
    """Those worth rotating, of the `free` carries. Only a loop of stencils has any, as others may run in bands."""
    if any(x.primitive.product for x in body.nodes) or not any(map(shifts, body.nodes)):
        return
    moved = [x.inputs[-1:] if x.op == "place" else x.inputs for x in body.nodes if x.op == "slice" or shifts(x)]
    shifted = set(ancestors([x for inputs in moved for x in inputs]))
    later, stacked = {body.results[i]: i for i in free}, {body.results[i]: i for i in stacks}
    for i in free:
        x, y = body.parameters[i], body.results[i]
        if x.size < SMALLEST or y in body.parameters or is_buffer(x, y):
            continue
        carries = [i]
        while body.parameters[carries[-1]] in later:
            carries.append(later[body.parameters[carries[-1]]])
        is_incoming = x in stacked and not reverse
        stack = stacked.pop(x if is_incoming else y, None)
        # What is only added to, element by element, is better off in place.
        is_read = x in shifted or x in ancestors([z for j, z in enumerate(body.results) if j != i])
        is_moved = y.primitive.moves and not y.attributes.get("add")
        if (is_read or is_moved or stack is not None) and length > len(carries):
            yield DelayLine(carries, stack, is_incoming)


class Rotation:
    """The memory of a delay line. The steps read its carries from `rows`, and write its new value to `fresh`."""

    def __init__(self, line: DelayLine, like: Node, stack: Buffer | None, length: Size, reverse: bool) -> None:
        self._line, self._size, self._stack, self._length, self._reverse = line, like.size, stack, length, reverse
        count = len(line.carries)
        self.fresh, *self.rows = (Buffer(-1, "slice", like.shape, like.dtype) for _ in range(1 + count))
        self._ring = Buffer(-1, "temporary", (count + (not stack), *like.shape), like.dtype)
        step = (-like.size if reverse else like.size) if stack else 0
        self.cursors = [Cursor(self.fresh, self._place(0), step)]
        self.cursors += [Cursor(row, self._place(-1 - age), 0) for age, row in enumerate(self.rows)]
        self.handovers = list(zip(self.rows, [self.fresh, *self.rows]))[::-1]
        if not stack:
            spare = Buffer(-1, "slice", like.shape, like.dtype)
            self.cursors.append(Cursor(spare, self._place(0), 0))
            self.handovers = [(spare, self.rows[-1]), *self.handovers, (self.fresh, spare)]
        elif line.is_incoming:  # the last step, too, needs a row to write
            stack.shape = (length + 1, *like.shape)

    def _place(self, step: Size) -> Access:
        """Of the value that a step makes. The first values count as those of the steps before the first."""
        row = step + self._line.is_incoming
        if self._stack and row >= 0:
            return Access(self._stack, (self._length - 1 - row if self._reverse else row) * self._size, (1,))
        return Access(self._ring, step % self._ring.shape[0] * self._size, (1,))

    def _copy(self, source: Access, target: Access) -> Fused:
        dtype = self.fresh.dtype.name
        steps = Step("load", dtype, (), 0), Step("store", dtype, (0,), 1)
        return Fused(steps, [source._replace(strides=(1,)), target], [], (self._size,))

    def before(self, inputs: Sequence[Access]) -> list[Fused]:
        """Copies the first values in."""
        return [self._copy(inputs[i], self._place(-1 - age)) for age, i in enumerate(self._line.carries)]

    def after(self, outputs: dict[int, Buffer]) -> list[Fused]:
        """Copies out those of the last values that are used."""
        used = [(age, outputs[i]) for age, i in enumerate(self._line.carries) if i in outputs]
        return [self._copy(self._place(self._length - 1 - age), Access(buffer, 0, (1,))) for age, buffer in used]
