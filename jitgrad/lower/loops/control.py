"""Loops and branches, as jumps around their bodies' own instructions.

A body is lowered once, like any graph. What a loop carries is state to its body, so it is updated in place. The
body's buffers are then replaced with those of the program around it.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from jitgrad.graph import build
from jitgrad.graph.body import Body
from jitgrad.graph.node import Graph, Node
from jitgrad.graph.sizes import Shape, Size
from jitgrad.lower.loops.bands import independent_rows
from jitgrad.lower.loops.heaps import with_heap
from jitgrad.lower.loops.motion import move_out_of_loops
from jitgrad.lower.loops.rotation import Rotation, delay_lines
from jitgrad.lower.loops.updates import Block, Change, has_buffers, stages, state, temporary
from jitgrad.lower.primitives import empty
from jitgrad.lower.program import Access, Buffer, Cursor, Instruction, Jump, Program, rebound, whole
from jitgrad.lower.simplify import simplify
from jitgrad.lower.tuning import Tuning

Outputs = dict[int, Buffer]  # the buffer of each item that is used, by its index

_LONG_DEPTH = 4096


class Lowering(NamedTuple):
    """Makes the instructions of a body."""

    instructions: Callable[[Graph, Tuning], Program]
    tuning: Tuning

    def by_rows(self) -> "Lowering":
        """Splitting a product along its depth would make threads meet at every step."""
        split = self.tuning.matmul_parts

        def parts(batch: int, rows: int, columns: int, depth: int, transposed: bool) -> int:
            return split(batch, rows, columns, depth, transposed) if depth >= _LONG_DEPTH else 1

        return self._replace(tuning=self.tuning._replace(matmul_parts=parts))


class Blocks:
    """Writes the instructions of graphs whose arguments lie at these inputs, and whose state is buffers."""

    def __init__(self, lower: Lowering, arguments: list[Node], inputs: Sequence[Access]) -> None:
        self._lower, self._arguments, self._inputs = lower, arguments, list(inputs)

    def _block(
        self, results: dict[Buffer, Node], writes: dict[Buffer, Node] | None = None, checks: Sequence[Node] = ()
    ) -> list[Instruction]:
        """Instructions that fill buffers. `writes` are those that the nodes may also read."""
        graph = Graph(self._arguments, list(results.values()), writes or {}, list(checks))
        program = self._lower.instructions(graph, self._lower.tuning)
        places: dict[Buffer | None, Access] = dict(zip(program.buffers, [*self._inputs, *map(whole, results)]))
        places |= {buffer: whole(buffer.origin) for buffer in program.of_kind("variable")}
        return [rebound(instruction, places) for instruction in program.instructions]

    def _change(self, change: Change) -> list[Instruction]:
        node, outputs = change
        if not node.primitive.control:
            return self._block({outputs[0]: node.with_inputs((empty(node), *node.inputs[1:]))})
        given = dict(zip(self._arguments, self._inputs))
        inputs = [given.get(x) or whole(x.attributes["variable"]) for x in map(build.viewed, node.inputs)]
        return Control(self._lower, node, inputs, outputs).instructions()

    def staged(self, found: Iterable[Block | Change]) -> list[Instruction]:
        return [y for x in found for y in (self._change(x) if isinstance(x, Change) else self._block(*x))]


class Control(Blocks):
    """Writes the instructions of one control node. An output that is also an input is changed in place."""

    def __init__(self, lower: Lowering, node: Node, inputs: Sequence[Access], outputs: Outputs) -> None:
        super().__init__(lower, [Node("argument", (), x.shape, x.dtype) for x in node.inputs], inputs)
        self._node, self._outputs = node, outputs
        self._in_place = {x.memory: i for i, x in enumerate(inputs) if x.buffer in outputs.values()}

    def instructions(self) -> list[Instruction]:
        write: Callable[..., list[Instruction]] = getattr(self, f"_{self._node.op}")
        return write(**{name: value for name, value in self._node.attributes.items() if name != "outputs"})

    def _step(
        self, results: dict[Buffer, Node], writes: dict[Buffer, Node], checks: Sequence[Node]
    ) -> list[Instruction]:
        """A body. Its buffers are changed in place, between blocks that do the rest."""
        writes = {buffer: build.reshape(x, buffer.shape) for buffer, x in writes.items()}
        graph = simplify(Graph(self._arguments, list(results.values()), writes, list(checks)))
        if has_buffers(graph):
            graph = move_out_of_loops(graph, self._lower.tuning)
        return self.staged(stages(graph, list(results), graph.writes))

    def _once(self, body: Body, first: int) -> list[Instruction]:
        """A body that takes the inputs from `first` on, and gives the outputs."""
        held = {i: build.reshape(state(buffer), self._arguments[i].shape) for buffer, i in self._in_place.items()}
        values, checks = body.applied([held.get(i, x) for i, x in enumerate(self._arguments)][first:])
        results = {buffer: values[i] for i, buffer in self._outputs.items()}
        writes = {buffer: results.pop(buffer) for buffer in self._in_place}
        return self._step(results, writes, checks)

    def _jump(self, distance: int, condition: Access | None = None, when: bool = True, trips: int = 0) -> Jump:
        return Jump(distance, condition, when, trips, self._node.line)

    def _carries(self, count: int) -> dict[Buffer, Node]:
        """The buffer of each carry, and the node that reads it."""
        buffers = [self._outputs.get(i) or temporary(x) for i, x in enumerate(self._arguments[:count])]
        return {buffer: build.reshape(state(buffer), x.shape) for buffer, x in zip(buffers, self._arguments)}

    def _first(self, carried: dict[Buffer, Node]) -> dict[Buffer, Node]:
        return {buffer: x for buffer, x in zip(carried, self._arguments) if buffer not in self._in_place}

    def _scan(self, body: Body, carries: int, slices: int, length: Size, reverse: bool) -> list[Instruction]:
        if length and self._lower.tuning.counts_steps:
            return self._counted(body, carries, slices, length, reverse)
        carried, first = self._carries(carries), build.constant(length - 1 if reverse else 0, build.INDEX)
        counter, goes_on = temporary(first), Buffer(-1, "temporary", (), build.BOOL)
        start = self._block(self._first(carried) | {counter: first})
        if not length:
            return start
        step = state(counter)

        def at_step(shape: Shape) -> Node:
            return build.broadcast(step, (1, *shape))

        sliced = self._arguments[carries : carries + slices]
        rows = [build.reshape(build.gather(x, at_step(x.shape[1:]), 0), x.shape[1:]) for x in sliced]
        values, checks = body.applied([*carried.values(), *rows, *self._arguments[carries + slices :]])
        results = {
            buffer: build.put(empty(buffer), at_step(y.shape), build.reshape(y, (1, *y.shape)), 0)
            for i, y in enumerate(values[carries:], carries)
            if (buffer := self._outputs.get(i))
        }
        stride, end = (build.constant(n, build.INDEX) for n in ((-1, -1) if reverse else (1, length)))
        following = build.elementwise("add", step, stride)
        results[goes_on] = build.elementwise("not_equal", following, end)
        loop = self._step(results, dict(zip(carried, values)) | {counter: following}, checks)
        return [*start, *loop, self._jump(-len(loop), whole(goes_on), trips=length)]

    def _counted(self, body: Body, carries: int, slices: int, length: Size, reverse: bool) -> list[Instruction]:
        """A scan whose backend counts the steps, and moves a cursor along each sliced or stacked array."""
        every, outputs = list(self._carries(carries).items()), dict(self._outputs)
        free = [i for i, (buffer, _) in enumerate(every) if buffer not in self._in_place]
        lines = list(delay_lines(body, free, [i for i in outputs if i >= carries], length, reverse))
        carried = {i: x for i, x in enumerate(every) if not any(i in line.carries for line in lines)}
        start = self._block({x: self._arguments[i] for i, (x, _) in carried.items() if i in free})
        end, cursors, handovers, fresh = list[Instruction](), list[Cursor](), list[tuple[Buffer, Buffer]](), {}
        for line in lines:
            stack = None if line.stack is None else outputs.pop(line.stack)
            rotation = Rotation(line, self._arguments[line.carries[0]], stack, length, reverse)
            start, end = [*start, *rotation.before(self._inputs)], [*end, *rotation.after(outputs)]
            cursors, handovers = cursors + rotation.cursors, handovers + rotation.handovers
            fresh[rotation.fresh] = line.carries[0]
            for i, buffer in zip(line.carries, rotation.rows):
                self._inputs[i] = whole(buffer)

        def row(array: Access, like: Node) -> Buffer:
            first, step = (like.size * (length - 1), -like.size) if reverse else (0, like.size)
            buffer = Buffer(-1, "slice", like.shape, like.dtype)
            cursors.append(Cursor(buffer, array._replace(offset=array.offset + first), step))
            return cursors[-1].row

        for i, x in enumerate(body.parameters[carries : carries + slices], carries):
            self._arguments[i], self._inputs[i] = Node("argument", (), x.shape, x.dtype), whole(row(self._inputs[i], x))
        values, checks = body.applied([carried[i][1] if i in carried else x for i, x in enumerate(self._arguments)])
        results = {buffer: values[i] for buffer, i in fresh.items()}
        results |= {row(whole(buffer), values[i]): values[i] for i, buffer in outputs.items() if i >= carries}
        self._lower = self._lower.by_rows()
        loop = self._step(results, {buffer: values[i] for i, (buffer, _) in carried.items()}, checks)
        if not loop:
            return start
        rows = 1 if lines else independent_rows(loop)
        opening = Jump(1, trips=length, line=self._node.line, cursors=cursors, rows=rows, handovers=handovers)
        return [*start, opening, *loop, replace(opening, distance=-len(loop)), *end]

    def _while(self, test: Body, body: Body) -> list[Instruction]:
        carried = self._carries(len(body.results))
        inputs = [*carried.values(), *self._arguments[len(carried) :]]
        (condition,), checks = test.applied(inputs)
        goes_on = temporary(condition)
        ask = self._block({goes_on: condition}, checks=checks)
        values, checks = body.applied(inputs)
        loop = self._step({}, dict(zip(carried, values)), checks)
        leave, again = self._jump(len(loop) + 2, whole(goes_on), when=False), self._jump(-len(ask) - len(loop) - 1)
        return [*self._block(self._first(carried)), *ask, leave, *loop, again]

    def _cond(self, if_true: Body, if_false: Body) -> list[Instruction]:
        chosen, yes, no = temporary(self._arguments[0]), self._once(if_true, 1), self._once(if_false, 1)
        choice = [*self._block({chosen: self._arguments[0]}), self._jump(len(yes) + 2, whole(chosen), when=False)]
        return [*choice, *yes, self._jump(len(no) + 1), *no]

    def _adjoint(self, body: Body) -> list[Instruction]:
        return with_heap(self._once(body, 0), self._lower.tuning, self._node.line)
