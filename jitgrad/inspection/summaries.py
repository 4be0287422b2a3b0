"""Each instruction in the user's terms: what it computes, for which lines, from which arrays."""

import math
import os
from collections.abc import Iterable
from typing import NamedTuple

from jitgrad.errors import Line
from jitgrad.graph.origin import BACKWARD, FORWARD, PHASES, UPDATE, Origin, origin_of
from jitgrad.graph.primitive import PRIMITIVES
from jitgrad.inspection.names import Members, Names
from jitgrad.lower.program import (
    STORES,
    Buffer,
    Check,
    Fused,
    Instruction,
    Jump,
    Matmul,
    Program,
    Routine,
    is_host_call,
)
from jitgrad.trace import stream

_MOVING_STEPS = ("load", "constant", "store")
_PLUMBING = (
    *("reshape", "transpose", "swapaxes", "astype", "cast_like", "broadcast", "identity", "item"),
    *("inside", "masked_load"),
)


class Summary(NamedTuple):
    """One instruction."""

    number: int
    title: str
    work: dict[str, list[str]]  # the functions that it computes, by phase
    lines: list[Line]
    reads: list[Buffer]
    writes: list[Buffer]
    enclosing: tuple[int, ...]  # the blocks that it is in, by their place in the list of them
    moves: bool  # whether it only fills or copies
    early: bool = False  # whether the forward pass needs it

    @property
    def phase(self) -> str:
        """Of several, the one that it belongs to most. A weight's gradient with its update is backward."""
        return BACKWARD if BACKWARD in self.work and not self.early else next(iter(self.work), "")

    @property
    def main_work(self) -> dict[str, list[str]]:
        return {phase: ops for phase, ops in self.work.items() if phase == self.phase}

    @property
    def computes(self) -> str:
        return "; ".join(f"{phase}: {shortened(ops, 5)}" for phase, ops in self.work.items())


class Block(NamedTuple):
    """The instructions of a loop's body or of one branch."""

    title: str
    span: range
    repeats: bool
    origin: Origin


def shortened(items: list[str], most: int = 8) -> str:
    """The items with commas between, and a count in place of too many."""
    return ", ".join(items if len(items) <= most else [*items[: most - 1], f"and {len(items) - most + 1} more"])


def brief(line: Line) -> str:
    """The line with its file's own name in place of the path."""
    return os.path.basename(line.file) + str(line).removeprefix(line.file)


def _blocks(program: Program) -> list[Block]:
    instructions, found = program.instructions, []
    for i, jump in enumerate(instructions):
        if not isinstance(jump, Jump):
            continue
        origin = origin_of(jump.line)
        if jump.distance < 0:
            title = f"scan of {jump.trips:,} steps" if jump.trips else "while_loop"
            found.append(Block(title, range(i + jump.distance, i + 1), True, origin))
        elif not jump.trips:
            last = instructions[i + jump.distance - 1]
            if not jump.condition:
                found.append(Block("cond: if false", range(i + 1, i + jump.distance), False, origin))
            elif not (isinstance(last, Jump) and last.distance < 0):  # which would make this the way out of a loop
                found.append(Block("cond: if true", range(i + 1, i + jump.distance - 1), False, origin))
    return sorted((x for x in found if x.span), key=lambda x: (x.span.start, -len(x.span)))


def _title(instruction: Instruction) -> str:
    if isinstance(instruction, Matmul):
        kind = "gathered matmul" if instruction.gathered else "matmul"
        return f"{kind} {list(instruction.epilogue.kept)} over {instruction.depth}"
    if is_host_call(instruction):
        largest = max((x.shape for x in instruction.written), key=math.prod, default=())
        return f"{instruction.options['function']} {list(largest)}"
    return (
        f"{instruction.name} {list(next(iter(instruction.shapes), ()))}"
        if isinstance(instruction, Routine)
        else str(instruction)
    )


def _copies(op: str) -> bool:
    primitive = PRIMITIVES[op]
    return op == "copy" or (primitive.moves and (primitive.update or primitive.opaque))


def _origins(instruction: Instruction) -> list[tuple[str, Origin]]:
    if isinstance(instruction, Fused | Matmul):
        fused = instruction.epilogue if isinstance(instruction, Matmul) else instruction
        known = [(op, origin_of(line)) for op, line in fused.members if line]
        # A copy has the line of what it copies, which another kernel may have computed.
        return [(op, x) for op, x in known if not _copies(op) or x.phase == UPDATE] or known
    op = instruction.name if isinstance(instruction, Routine) else ""
    return [(op, origin_of(instruction.line))] if instruction.line else []


def _label(primitive: str, origin: Origin, members: Members) -> str:
    op = origin.op if origin.op and origin.op not in _PLUMBING else primitive
    return op if origin.layer is None else members.layer(origin.layer, op)


def _reads(instruction: Instruction) -> Iterable[Buffer | None]:
    if isinstance(instruction, Matmul):
        return [instruction.a.buffer, instruction.b.buffer, *_reads(instruction.epilogue)]
    if isinstance(instruction, Fused):
        steps = (x for x in instruction.steps if x.is_access and x.op not in STORES)
        return [instruction.operands[x.operand].buffer for x in steps]
    if isinstance(instruction, Jump):
        return [instruction.condition.buffer] if instruction.condition else []
    return [x.buffer for x in (instruction.inputs if isinstance(instruction, Routine) else instruction.accesses)]


class Outline:
    """A program's summaries and blocks, and the names of its buffers."""

    def __init__(self, program: Program, names: Names) -> None:
        self.program, self.blocks = program, _blocks(program)
        self._names, self._members = names, names.members
        cursors = (x for jump in program.instructions if isinstance(jump, Jump) for x in jump.cursors)
        self._arrays = {x.row: x.start.buffer for x in cursors if x.start.buffer}
        enclosing: list[tuple[int, ...]] = [()] * len(program.instructions)
        for number, block in enumerate(self.blocks):
            for i in block.span:
                enclosing[i] += (number,)
        self.summaries = list(map(self._summary, range(len(enclosing)), program.instructions, enclosing))
        self._attribute_to_sources()
        self._attribute_to_readers()

    def _summary(self, number: int, instruction: Instruction, enclosing: tuple[int, ...]) -> Summary:
        origins, reads = _origins(instruction), list(dict.fromkeys(filter(None, _reads(instruction))))
        if enclosing and not origins and self.blocks[enclosing[-1]].origin.file:
            origins = [("copy", self.blocks[enclosing[-1]].origin)]
        labels = dict.fromkeys((x.phase, _label(op, x, self._members)) for op, x in origins)
        work = {phase: [label for when, label in labels if when == phase] for phase in PHASES}
        work = {} if isinstance(instruction, Check | Jump) else {phase: ops for phase, ops in work.items() if ops}
        # An optimizer's work has the line of whichever call traced the step, which says nothing.
        lines = list(dict.fromkeys(Line(*x) for _, x in origins if x.phase != UPDATE or x.layer is None))
        moves = isinstance(instruction, Fused) and all(x.op in _MOVING_STEPS for x in instruction.steps)
        title = _title(instruction).replace("map", "copy" if reads else "fill") if moves else _title(instruction)
        return Summary(number, title, work, lines, reads, list(dict.fromkeys(instruction.written)), enclosing, moves)

    def _temporaries(self, buffers: list[Buffer]) -> list[Buffer]:
        return [x for x in map(self.array_of, buffers) if x.kind in ("temporary", "result")]

    def _attribute_to_sources(self) -> None:
        """The second half of a split sum has no line, and takes that of the first."""
        writers: dict[Buffer, Summary] = {}
        for x in self.summaries:
            source = next((writers[y] for y in self._temporaries(x.reads) if y in writers), None)
            if source and x.writes and not (x.work or x.moves):
                x = self.summaries[x.number] = x._replace(work=source.main_work, lines=source.lines)
            writers.update(dict.fromkeys(self._temporaries(x.writes), x))

    def _attribute_to_readers(self) -> None:
        """A fill, or a copy with no line, belongs to the work that it prepares."""
        readers: dict[Buffer, Summary] = {}
        needed: set[Buffer] = set()
        for x in reversed(self.summaries):
            written = self._temporaries(x.writes)
            reader = next((readers[y] for y in written if y in readers), None)
            if reader and x.moves and not (x.work and x.reads):
                x = x._replace(work=reader.main_work, lines=reader.lines)
            early = [*x.work] == [FORWARD] or not needed.isdisjoint(written)
            x = self.summaries[x.number] = x._replace(early=early)
            readers.update(dict.fromkeys(self._temporaries(x.reads), x))
            needed.update(self._temporaries(x.reads) if early else ())

    def array_of(self, buffer: Buffer) -> Buffer:
        """The buffer that a loop's row lies in."""
        while buffer in self._arrays:
            buffer = self._arrays[buffer]
        return buffer

    def is_optimizers(self, buffer: Buffer) -> bool:
        """Whether a buffer is part of an optimizer's state."""
        return buffer.kind == "variable" and buffer.origin in self._members.optimizer_state

    def name(self, buffer: Buffer) -> str:
        """What the user calls a buffer, if anything."""
        if buffer.kind == "argument":
            return self._names.arguments[buffer.number]
        if buffer.origin is stream.KEY or buffer.origin is stream.COUNTER:
            return "random key" if buffer.origin is stream.KEY else "random counter"
        return self._members.of(buffer.origin)
