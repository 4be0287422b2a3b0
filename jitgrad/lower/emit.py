"""Writes each group as an instruction: its steps, and its operands over as few axes as their strides allow."""

import math
from collections.abc import Iterable

import numpy as np

from jitgrad.graph import build
from jitgrad.graph.elementwise import REDUCTIONS
from jitgrad.graph.node import Node, Shape
from jitgrad.lower.groups import Group, domain, in_space
from jitgrad.lower.layout import Layout, ceiling, contiguous, squeezed, windowed
from jitgrad.lower.loops.control import Control, Lowering
from jitgrad.lower.materialise import UPDATES, Read, Work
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

Axis = tuple[int, tuple[int, ...]]  # a length, and each operand's stride


class _Buffers:
    """Finds the memory of each node."""

    def __init__(self, work: Work, postponed: list[Node]) -> None:
        self.all: list[Buffer] = []
        self._of: dict[object, Buffer] = {}
        self._first: dict[Node, Node] = {}  # a chain of updates shares the memory of its first array
        for node, reads in work.reads.items():
            if node.op in UPDATES:
                self._first[node] = self._first.get(reads[0].source, reads[0].source)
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
        if node.op == "variable" or node in self._in_place:
            return self.of_variable(self._in_place.get(node, node.attributes.get("variable")), node)
        if node.op == "captured":
            return self._add(node, "captured", node, node.attributes["source"].array)
        return self._add(self._first.get(node, node), "temporary", node)

    def access(self, read: Read) -> Access:
        return Access(self.of(read.source), *read.layout)


class _Kernel:
    """The steps of one group, in the order that its stores need them, so equal groups give equal steps."""

    def __init__(self, work: Work, group: Group, buffers: _Buffers) -> None:
        self.work, self.group, self.buffers = work, group, buffers
        self.members = set(group.members)
        self.steps: list[Step] = []
        self.operands: list[Access] = []
        self.constants: list[np.generic] = []
        self.known: dict[object, int] = {}

    def step(self, op: str, dtype: np.dtype, *args: int, operand: int = -1) -> int:
        inner = op not in REDUCTIONS and any(self.steps[arg].inner for arg in args)
        if operand >= 0 and op != "constant":
            strides = self.operands[operand].strides
            inner = inner or any(op == "scatter" or strides[axis] for axis in self.group.space.reduced)
        self.steps.append(Step(op, dtype.name, args, operand, inner))
        return len(self.steps) - 1

    def memory_step(self, op: str, node: Node, source: Node, layout: Layout, *args: int) -> int:
        buffer = None if op == "iota" else self.buffers.of(source)
        access = Access(buffer, *in_space(self.group, node, layout))
        if (op, access, args) not in self.known:
            self.operands.append(access)
            self.known[op, access, args] = self.step(op, source.dtype, *args, operand=len(self.operands) - 1)
        return self.known[op, access, args]

    def constant(self, value: np.generic) -> int:
        self.constants.append(value)
        return self.step("constant", value.dtype, operand=len(self.constants) - 1)

    def read(self, node: Node, position: int) -> int:
        source, layout = self.work.reads[node][position]
        if source in self.members or source.op == "constant":
            return self.value(source)
        return self.memory_step("iota" if source.op == "iota" else "load", node, source, layout)

    def indexed(self, node: Node, *values: int) -> int:
        """A gather or scatter. Clipping the index here keeps every backend inside the array."""
        (source, layout), axis = self.work.reads[node][0], node.attributes["axis"]
        position = self.read(node, 1)
        for op, value in (
            ("maximum", 0),
            ("minimum", node.inputs[0].shape[axis] - 1),
            ("multiply", layout.strides[axis]),
        ):
            position = self.step(op, build.INDEX, position, self.constant(np.int64(value)))
        return self.memory_step(node.op, node, source, _along(layout, [axis]), *values, position)

    def value(self, node: Node) -> int:
        if node not in self.known:
            if node.op == "constant":
                step = self.constant(node.attributes["value"])
            elif node.op == "matmul":
                step = self.step("product", node.dtype)
            elif node.op == "gather":
                step = self.indexed(node)
            else:
                args = [self.read(node, position) for position in range(len(node.inputs))]
                plain_copy = node.op in ("copy", "barrier") and node.dtype == node.inputs[0].dtype
                step = args[0] if plain_copy else self.step(node.op, node.dtype, *args)
            self.known[node] = step
        return self.known[node]

    def store(self, node: Node) -> None:
        layout = contiguous(node.shape)
        if node.op in ("put", "scatter"):
            self.indexed(node, self.read(node, 2))
        elif node.op == "place":
            layout, value = windowed(layout, node.attributes["window"]), self.read(node, 1)
            if node.attributes["add"]:
                value = self.step("add", node.dtype, self.memory_step("load", node, node, layout), value)
            self.memory_step("store", node, node, layout, value)
        else:
            if node.op in REDUCTIONS:
                layout = _along(contiguous(node.shape[-len(domain(node)) :]), node.attributes["axes"])
            self.memory_step("store", node, node, layout, self.value(node))


def _along(layout: Layout, axes: Iterable[int]) -> Layout:
    """The layout that stays put along these axes."""
    return Layout(layout.offset, tuple(0 if i in axes else stride for i, stride in enumerate(layout.strides)))


def _merged(axes: list[Axis]) -> list[Axis]:
    """Joins neighbouring axes that every operand walks as one."""
    result: list[Axis] = []
    for length, strides in axes:
        if result and all(outer == inner * length for outer, inner in zip(result[-1][1], strides)):
            length *= result.pop()[0]
        result.append((length, strides))
    return result


def _arranged(axes: list[Axis], weights: list[float]) -> list[Axis]:
    """Puts last the axis along which most operands are adjacent in memory."""
    axes = _merged(axes)
    return _merged(sorted(axes, key=lambda axis: -sum(w for w, stride in zip(weights, axis[1]) if abs(stride) > 1)))


def _over(operands: list[Access], axes: list[Axis]) -> list[Access]:
    return [x._replace(strides=tuple(strides[i] for _, strides in axes)) for i, x in enumerate(operands)]


def _lengths(axes: list[Axis]) -> tuple[int, ...]:
    return tuple(length for length, _ in axes)


def _axes(group: Group, operands: list[Access]) -> list[Axis]:
    return [(length, tuple(x.strides[i] for x in operands)) for i, length in enumerate(group.space.shape)]


def _fused(kernel: _Kernel) -> Fused:
    space, operands = kernel.group.space, kernel.operands
    stored = {step.operand: step for step in kernel.steps if step.op in STORES}
    weights = [1.5 if i in stored else 1 for i in range(len(operands))]
    axes = _axes(kernel.group, operands)
    kept = _arranged([axis for i, axis in enumerate(axes) if i not in space.reduced], weights)
    kept = kept or [(1, (0,) * len(operands))]
    reduced = _arranged([axes[i] for i in space.reduced], weights)
    chunk, chunked_axis = 0, -1
    if space.parts > 1:
        length = max(_lengths(reduced))
        chunked_axis = _lengths(reduced).index(length)  # of equals, the outermost
        grain = 64 if length >= 512 * space.parts else 1  # long parts start on whole vectors
        chunk = ceiling(length, space.parts * grain) * grain
        totals = {i for i, step in stored.items() if not step.inner}  # each part stores its own
        kept.insert(0, (space.parts, tuple(math.prod(space.kept) if i in totals else 0 for i in range(len(operands)))))
    steps, operands = tuple(kernel.steps), _over(operands, kept + reduced)
    return Fused(steps, operands, kernel.constants, _lengths(kept), _lengths(reduced), chunk, chunked_axis)


def _fold(lengths: Shape, strides: tuple[int, ...]) -> Fold:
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
    sides = [
        a._replace(strides=squeezed((*a.strides[:-1], 0), node.shape)),
        b._replace(strides=squeezed((*b.strides[:-2], 0, b.strides[-1]), node.shape)),
    ]
    axes, fixed = _axes(kernel.group, sides + kernel.operands), -2 if gathered else -1
    axes = [*_merged(axes[:fixed]), *axes[fixed:]]
    left, right, *operands = _over(sides + kernel.operands, axes)
    left = left._replace(strides=(*left.strides[:-1], a.strides[-1]))
    right = right._replace(strides=(*right.strides[:-2], *b.strides[-2:]))
    epilogue = Fused(tuple(kernel.steps), operands, kernel.constants, _lengths(axes))
    return Matmul(left, right, node.inputs[1].shape[-2], epilogue, gathered=gathered)


def _instruction(work: Work, group: Group, buffers: _Buffers, stored: set[Node]) -> Instruction:
    lead = next((node for node in group.members if node.op in ("matmul", "check")), None)
    instruction: Instruction
    if lead and lead.op == "check":
        failed, value = map(buffers.access, work.reads[lead])
        instruction = Check(failed, value, lead.attributes["failure"])
    else:
        kernel = _Kernel(work, group, buffers)
        for node in filter(stored.__contains__, group.members):
            kernel.store(node)
        instruction = _matmul(kernel, lead) if lead else _fused(kernel)
        kernel_of(instruction).members = [(node.op, node.line) for node in group.members]
    instruction.line = next(filter(None, (node.line for node in ([lead] if lead else group.members))), None)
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
    group_of = {node: group for group in schedule.groups for node in group.members}
    stored = {*work.results, *work.writes}
    for node, reads in work.reads.items():
        stored.update(source for source, _ in reads if group_of.get(source) is not group_of[node])
    buffers = _Buffers(work, schedule.postponed)
    instructions: list[Instruction] = []
    for group in schedule.groups:
        if group.members[0].primitive.several:
            instructions += _several(work, group, buffers, lower)
        elif group.space.kind != "join":
            instructions.append(_instruction(work, group, buffers, stored))
    instructions += [_copy(buffers.of(x), buffers.of_variable(work.writes[x], x)) for x in schedule.postponed]
    used = (access.buffer for instruction in instructions for access in instruction.accesses if access.buffer)
    return Program(list(dict.fromkeys([*buffers.all, *used])), instructions)
