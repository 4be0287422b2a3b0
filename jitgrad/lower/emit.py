"""Writes each group as an instruction: its steps, and its operands over as few axes as their strides allow."""

import functools
import math
from collections import Counter
from collections.abc import Container, Sequence

import numpy as np

from jitgrad.graph import build
from jitgrad.graph.body import carry_count
from jitgrad.graph.buffers import is_buffer
from jitgrad.graph.node import Node
from jitgrad.graph.primitive import PRIMITIVES
from jitgrad.graph.primitives.leaves import Table
from jitgrad.graph.sizes import Shape, Size, Strides, Window, c_strides
from jitgrad.graph.symbolic import derived
from jitgrad.lower.groups import LARGEST_GROUP, Group, domain, in_space
from jitgrad.lower.layout import Layout, ceiling, contiguous, squeezed, windowed
from jitgrad.lower.loops.control import Control, Lowering
from jitgrad.lower.materialise import Read, Work
from jitgrad.lower.program import (
    STORES,
    Access,
    Buffer,
    Check,
    Fold,
    Fused,
    Instruction,
    Matmul,
    Program,
    Routine,
    Step,
    copy_of,
    kernel_of,
)
from jitgrad.lower.schedule import Schedule

Axis = tuple[Size, Strides]  # a length, and each operand's stride

_NARROW = 16  # elements, which are too few for a row of their own


def _taken_over(work: Work, item: Node, uses: Counter[Node]) -> Node | None:
    """The first value of a loop's buffer, if nothing else needs that, so that the loop can change it where it lies."""
    loop, index = item.inputs[0], item.attributes["index"]
    if loop.op not in ("scan", "while") or index >= carry_count(loop):
        return None
    body, source = loop.attributes["body"], work.reads[loop][index].source
    is_free = source in work.reads and uses[source] == 1 and source not in work.results and source not in work.writes
    if not is_free or source.size != item.size:
        return None
    return source if is_buffer(body.parameters[index], body.results[index]) else None


class _Buffers:
    """Finds the memory of each node."""

    def __init__(self, work: Work, postponed: list[Node]) -> None:
        self.all: list[Buffer] = []
        self._of: dict[object, Buffer] = {}
        self._first: dict[Node, Node] = {}  # a chain of updates shares the memory of its first array
        has_loops = any(x.primitive.control for x in work.reads)
        uses = Counter([source for reads in work.reads.values() for source, _ in reads] if has_loops else ())
        for node, reads in work.reads.items():
            if node.primitive.update:
                self._first[node] = self._first.get(reads[0].source, reads[0].source)
            elif node.op == "item" and (first := _taken_over(work, node, uses)):
                self._first[node] = self._first.get(first, first)
        self._known: dict[Node, Buffer] = {}
        self._in_place = {node: work.writes[node] for node in work.writes.keys() - set(postponed)}
        for node in work.arguments:
            self._add(node, "argument", node)
        for node, result in work.results.items():
            self._add(self._first.get(node, node), "result", result)

    def _add(self, key: object, kind: str, like: Node, origin: object = None) -> Buffer:
        if key not in self._of:
            self._of[key] = Buffer(-1, kind, like.shape, like.dtype, origin)
            self.all.append(self._of[key])
        return self._of[key]

    def of_variable(self, variable: object, like: Node) -> Buffer:
        return self._add(variable, "variable", like, variable)

    def of(self, node: Node) -> Buffer:
        return self._known.get(node) or self._known.setdefault(node, self._find(node))

    def _find(self, node: Node) -> Buffer:
        if node.op == "variable" or node in self._in_place:
            return self.of_variable(self._in_place.get(node, node.attributes.get("variable")), node)
        if node.op == "captured":
            buffer = self._add(node, "captured", node, node.attributes["source"].array)
            buffer.constant = isinstance(node.attributes["source"], Table)
            return buffer
        return self._add(self._first.get(node, node), "temporary", node)

    def access(self, read: Read) -> Access:
        return Access(self.of(read.source), *read.layout)


@functools.lru_cache(maxsize=2048)
def _step(op: str, dtype: np.dtype, args: tuple[int, ...], operand: int, inner: bool) -> Step:
    """Kernels have most of their steps in common, and NumPy is slow to name a dtype."""
    return Step(op, dtype.name, args, operand, inner)


class _Kernel:
    """The steps of one group, in the order that its stores need them, so equal groups give equal steps."""

    def __init__(self, work: Work, group: Group, buffers: _Buffers) -> None:
        self.work, self.space, self.buffers = work, group.space, buffers
        self.members = set(group.members)
        self.steps: list[Step] = []
        self.operands: list[tuple[Buffer | None, Size]] = []  # the buffer and the offset of each
        self.strides: list[Strides] = []  # of each operand
        self.constants: list[np.generic] = []
        self.known: dict[object, int] = {}
        self.inner: set[int] = set()  # the steps that vary along the reduced axes

    def step(self, op: str, dtype: np.dtype, args: tuple[int, ...] = (), operand: int = -1, inner: bool = False) -> int:
        number = len(self.steps)
        if inner:
            self.inner.add(number)
        self.steps.append(_step(op, dtype, args, operand, inner))
        return number

    def compute(self, op: str, dtype: np.dtype, args: tuple[int, ...]) -> int:
        return self.step(op, dtype, args, -1, not self.inner.isdisjoint(args) and not PRIMITIVES[op].reduction)

    def memory_step(self, op: str, node: Node, source: Node, layout: Layout, args: tuple[int, ...] = ()) -> int:
        place = None if op in ("iota", "edge") else self.buffers.of(source), layout.offset
        strides, reduced = in_space(self.space, node, layout.strides), self.space.reduced
        if (number := self.known.get(key := (op, place, strides, args))) is None:
            moves = bool(reduced) and (op == "scatter" or any(map(strides.__getitem__, reduced)))
            inner = moves or not self.inner.isdisjoint(args)
            number = self.known[key] = self.step(op, source.dtype, args, len(self.operands), inner)
            self.operands.append(place)
            self.strides.append(strides)
        return number

    def constant(self, value: np.generic) -> int:
        self.constants.append(value)
        return self.step("constant", value.dtype, (), len(self.constants) - 1)

    def read(self, node: Node, read: Read) -> int:
        source, layout = read
        if source in self.known:
            return self.known[source]
        if source in self.members or source.op == "constant":
            return self.value(source)
        return self.memory_step("iota" if source.op == "iota" else "load", node, source, layout)

    def indexed(self, node: Node, *values: int) -> int:
        """A gather or scatter. Clipping the index here keeps every backend inside the array."""
        ((source, layout), index), axis = self.work.reads[node][:2], node.attributes["axis"]
        position, last = self.read(node, index), node.inputs[0].shape[axis] - 1
        if (key := (position, source, last, layout.strides[axis])) not in self.known:  # a row's columns share it
            for op, value in (("maximum", 0), ("minimum", last), ("multiply", layout.strides[axis])):
                position = self.compute(op, build.INDEX, (position, self.constant(derived(np.int64, value))))
            self.known[key] = position
        return self.memory_step(node.op, node, source, _along(layout, [axis]), (*values, self.known[key]))

    def inside(self, node: Node, window: Window) -> int:
        """Whether the position is in a window. Each test is of one edge, and passes on the larger side of that.

        It counts along narrow later axes too, so that those can be walked as one.
        """
        rank, tests = len(node.shape), []
        flags = Node("empty", (), (), build.BOOL)
        for axis, (span, length) in enumerate(zip(window, node.shape)):
            later = c_strides(node.shape)[axis:]
            strides = later if later[0] <= _NARROW else (1,) + (0,) * (rank - axis - 1)
            for edge, is_start in ((span.start, True), (span.start + span.length, False)):
                if 0 < edge < length:
                    sign = 1 if (is_low := 2 * edge < length) else -1
                    along = (0,) * axis + tuple([sign * stride for stride in strides])
                    layout = Layout(-sign * edge * strides[0] - (not is_low), along)
                    test = self.memory_step("edge", node, flags, layout)
                    tests.append(test if is_low == is_start else self.shared("invert", test))
        return functools.reduce(functools.partial(self.shared, "bitwise_and"), tests)

    def shared(self, op: str, *args: int) -> int:
        """A step on bools, made once."""
        if (op, args) not in self.known:
            self.known[op, args] = self.compute(op, build.BOOL, args)
        return self.known[op, args]

    def masked_load(self, node: Node) -> int:
        ((source, (offset, strides)),), window = self.work.reads[node], node.attributes["window"]
        strides = tuple([stride if span.length > 1 else 0 for stride, span in zip(strides, window)])
        layout = Layout(offset - sum([span.start * stride for span, stride in zip(window, strides)]), strides)
        return self.memory_step("masked_load", node, source, layout, (self.inside(node, window),))

    def value(self, node: Node) -> int:
        """The step of a member or a constant that has none yet."""
        op, primitive = node.op, node.primitive
        if op == "constant":
            step = self.constant(node.attributes["value"])
        elif primitive.product:
            step = self.step("product", node.dtype)
        elif op == "inside":
            step = self.inside(node, node.attributes["window"])
        elif primitive.indexed:
            step = self.masked_load(node) if op == "masked_load" else self.indexed(node)
        else:
            args = tuple([self.read(node, read) for read in self.work.reads[node]])
            plain_copy = (op == "copy" or primitive.moves) and node.dtype == node.inputs[0].dtype
            step = args[0] if plain_copy else self.compute(op, node.dtype, args)
        self.known[node] = step
        return step

    def store(self, node: Node) -> None:
        layout, primitive = contiguous(node.shape), node.primitive
        if not primitive.update:
            if primitive.reduction:
                layout = _along(contiguous(node.shape[-len(domain(node)) :]), node.attributes["axes"])
            value = self.known[node] if node in self.known else self.value(node)
            self.memory_step("store", node, node, layout, (value,))
            return
        if node.op == "zip":
            for read, window in zip(self.work.reads[node][1:], node.attributes["windows"]):
                self.memory_step("store", node, node, windowed(node.shape, window), (self.read(node, read),))
            return
        value = self.read(node, self.work.reads[node][-1])
        if primitive.indexed:
            self.indexed(node, value)
            return
        layout = windowed(node.shape, node.attributes["window"])
        if node.attributes["add"]:
            value = self.compute("add", node.dtype, (self.memory_step("load", node, node, layout), value))
        self.memory_step("store", node, node, layout, (value,))


def _along(layout: Layout, axes: Container[int]) -> Layout:
    """The layout that stays put along these axes."""
    return Layout(layout.offset, tuple([0 if i in axes else stride for i, stride in enumerate(layout.strides)]))


def _merged(axes: list[Axis]) -> list[Axis]:
    """Joins neighbouring axes that every operand walks as one."""
    result: list[Axis] = []
    for length, strides in axes:
        if result and result[-1][1] == tuple([stride * length for stride in strides]):
            length *= result.pop()[0]
        result.append((length, strides))
    return result


def _arranged(axes: list[Axis], stored: Container[int]) -> list[Axis]:
    """Puts last the axis along which most operands are adjacent in memory. Those that are stored count for more."""

    def gaps(axis: Axis) -> float:
        return sum([1.5 if i in stored else 1 for i, stride in enumerate(axis[1]) if abs(stride) > 1])

    axes = _merged(axes)
    return _merged(sorted(axes, key=gaps, reverse=True)) if len(axes) > 1 else axes


def _over(operands: Sequence[tuple[Buffer | None, Size]], axes: list[Axis]) -> list[Access]:
    columns = zip(*[strides for _, strides in axes])
    return [Access(buffer, offset, strides) for (buffer, offset), strides in zip(operands, columns)]


def _lengths(axes: list[Axis]) -> Shape:
    return tuple([length for length, _ in axes])


def _fused(kernel: _Kernel) -> Fused:
    space, operands = kernel.space, kernel.operands
    stored = {step.operand: step for step in kernel.steps if step.op in STORES}
    axes = list(zip(space.shape, zip(*kernel.strides)))
    kept = _arranged([axis for i, axis in enumerate(axes) if i not in space.reduced], stored)
    kept = kept or [(1, (0,) * len(operands))]
    reduced = _arranged([axes[i] for i in space.reduced], stored)
    chunk, chunked_axis = 0, -1
    if space.parts > 1:
        length = max(_lengths(reduced))
        chunked_axis = _lengths(reduced).index(length)  # of equals, the outermost
        grain = 64 if length >= 512 * space.parts else 1  # long parts start on whole vectors
        chunk = ceiling(length, space.parts * grain) * grain
        totals = {i for i, step in stored.items() if not step.inner}  # each part stores its own
        kept.insert(0, (space.parts, tuple(math.prod(space.kept) if i in totals else 0 for i in range(len(operands)))))
    steps, accesses = tuple(kernel.steps), _over(operands, kept + reduced)
    return Fused(steps, accesses, kernel.constants, _lengths(kept), _lengths(reduced), chunk, chunked_axis)


def _fold(lengths: Shape, strides: Strides) -> Fold:
    axes = _merged([(length, (stride,)) for length, stride in zip(lengths, strides) if length > 1] or [(1, (0,))])
    return Fold(_lengths(axes), tuple(stride for _, (stride,) in axes))


def _matmul(kernel: _Kernel, node: Node) -> Matmul:
    a, b = map(kernel.buffers.access, kernel.work.reads[node])
    gathered = None
    if "folds" in node.attributes:
        start = len(node.shape) - 2
        rows, depth = slice(start, start + node.attributes["folds"][0]), slice(-node.attributes["folds"][1], None)
        shape = node.inputs[0].shape
        gathered = _fold(shape[rows], a.strides[rows]), _fold(shape[depth], a.strides[depth])
        a = a._replace(strides=(*a.strides[:start], 0, 0))
    # Over the result's axes, `a` stays put along columns and `b` along rows. Rows then merge with a shared batch.
    sides = [squeezed(x, node.shape) for x in ((*a.strides[:-1], 0), (*b.strides[:-2], 0, b.strides[-1]))]
    axes, fixed = list(zip(kernel.space.shape, zip(*sides, *kernel.strides))), -2 if gathered else -1
    axes = [*_merged(axes[:fixed]), *axes[fixed:]]
    left, right, *operands = _over([a[:2], b[:2], *kernel.operands], axes)
    left = Access(a.buffer, a.offset, (*left.strides[:-1], a.strides[-1]))
    right = Access(b.buffer, b.offset, (*right.strides[:-2], *b.strides[-2:]))
    epilogue = Fused(tuple(kernel.steps), operands, kernel.constants, _lengths(axes))
    return Matmul(left, right, node.inputs[1].shape[-2], epilogue, gathered=gathered)


def _instruction(work: Work, group: Group, buffers: _Buffers, stored: set[Node]) -> Instruction:
    members = group.members
    if members[0].op == "check":
        failed, value = map(buffers.access, work.reads[members[0]])
        return Check(failed, value, members[0].attributes["failure"], members[0].line)
    kernel = _Kernel(work, group, buffers)
    if len(members) > LARGEST_GROUP:  # in program order, since a recursion from the stores could go too deep
        for node in sorted(members, key=lambda x: x.number):
            if not (node.primitive.update or node in kernel.known):
                kernel.value(node)
    for node in filter(stored.__contains__, members):
        kernel.store(node)
    products = [node for node in members if node.primitive.product] if group.space.kind == "product" else []
    instruction = _matmul(kernel, *products) if products else _fused(kernel)
    kernel_of(instruction).members = [(node.op, node.line) for node in members]
    instruction.line = next((node.line for node in products or members if node.line), None)
    return instruction


def _several(work: Work, group: Group, buffers: _Buffers, lower: Lowering) -> list[Instruction]:
    node, *items = group.members
    inputs = list(map(buffers.access, work.reads[node]))
    outputs = {item.attributes["index"]: buffers.of(item) for item in items}
    if node.primitive.control:
        return Control(lower, node, inputs, outputs).instructions()
    items = build.items(node)
    written = [outputs.get(i) or buffers.of(item) for i, item in enumerate(items)]
    shapes, options = [x.shape for x in node.inputs], dict(node.attributes)
    del options["outputs"]
    return [Routine(node.op, inputs, shapes, written, [x.shape for x in items], options, node.line)]


def _copy(source: Buffer, target: Buffer) -> Fused:
    return copy_of(Access(source, 0, (1,)), target, (math.prod(source.shape),))


def emit(work: Work, schedule: Schedule, lower: Lowering) -> Program:
    """`lower` makes the instructions of a loop's or a branch's body."""
    stored = {*work.results, *work.writes}
    for group in schedule.groups:
        stored |= {source for node in group.members for source, _ in work.reads[node]}.difference(group.members)
    buffers = _Buffers(work, schedule.postponed)
    instructions: list[Instruction] = []
    for group in schedule.groups:
        if group.members[0].primitive.several:
            instructions += _several(work, group, buffers, lower)
        elif group.members[0].op != "join":
            instructions.append(_instruction(work, group, buffers, stored))
    instructions += [_copy(buffers.of(x), buffers.of_variable(work.writes[x], x)) for x in schedule.postponed]
    used = [buffer for instruction in instructions for buffer, _, _ in instruction.accesses if buffer]
    return Program(list(dict.fromkeys([*buffers.all, *used])), instructions)
