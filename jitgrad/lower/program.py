"""The Program: a linear list of instructions over numbered buffers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

import numpy as np

from jitgrad.errors import Line
from jitgrad.graph.build import complex_dtype
from jitgrad.graph.node import Failure, describe
from jitgrad.graph.primitive import PRIMITIVES, Output
from jitgrad.graph.sizes import HoldsSizes, Shape, Strides
from jitgrad.graph.symbolic import Symbols
from jitgrad.lower.layout import contiguous, positions

if TYPE_CHECKING:
    from jitgrad.lower.undo import Log

STORES = ("store", "put", "scatter")
OUTSIDE = ("variable", "argument", "captured")  # the kinds of buffer that are there before a call and after it


@dataclass(eq=False)
class Buffer(HoldsSizes):
    """A C-ordered array."""

    number: int
    kind: str  # argument, result, variable, captured, temporary, or slice: the row of a `Cursor`
    shape: Shape
    dtype: np.dtype
    origin: Any = None  # the Variable, or the captured array
    offset: int = 0  # of a temporary in the arena, in bytes
    constant: bool = False  # whether a captured array never changes, so that a backend may copy it just once
    is_complex: bool = False  # whether its last axis holds the two parts of the caller's complex numbers

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def outer(self) -> Output:
        """The shape and dtype of the caller's array."""
        return (self.shape[:-1], complex_dtype(self.dtype)) if self.is_complex else (self.shape, self.dtype)

    def __str__(self) -> str:
        return f"{self.kind[0]}{self.number}"


class Access(NamedTuple):
    """A strided view of a buffer, in elements. With no buffer, it yields the positions themselves."""

    buffer: Buffer | None
    offset: int
    strides: Strides

    @property
    def memory(self) -> Buffer:
        """The buffer of an access that is known to have one."""
        assert self.buffer
        return self.buffer

    @property
    def itemsize(self) -> int:
        return self.memory.dtype.itemsize

    def __str__(self) -> str:
        start = f"{self.offset}; " if self.offset else ""
        return f"{self.buffer or 'iota'}[{start}{', '.join(map(str, self.strides))}]"


def whole(buffer: Buffer) -> Access:
    """All of a buffer, in its own shape."""
    return Access(buffer, *contiguous(buffer.shape))


class Step(NamedTuple):
    """One line of a kernel. It holds no sizes or values, so layers and batch sizes share kernels.

    The op is an elementwise primitive, a reduction, or one of: `constant`; `load`, `iota` and `store`, at an operand's
    position; `gather`, `put` and `scatter` (which adds), at that position plus their last argument; `edge`,
    whether that position is not negative; `masked_load`, which gives zero unless its argument is true; and `product`,
    the matmul's result.
    """

    op: str
    dtype: str
    args: tuple[int, ...] = ()  # earlier steps
    operand: int = -1  # into the instruction's constants or operands
    inner: bool = False  # whether it varies along the reduced axes

    @property
    def maps(self) -> bool:
        return self.op in PRIMITIVES and PRIMITIVES[self.op].elementwise

    @property
    def reduces(self) -> bool:
        return self.op in PRIMITIVES and PRIMITIVES[self.op].reduction

    @property
    def is_access(self) -> bool:
        """Whether `operand` numbers one of the instruction's operands."""
        return self.operand >= 0 and self.op != "constant"


@dataclass(eq=False)
class Fused(HoldsSizes):
    """Runs the steps at every index of `kept + reduced`."""

    steps: tuple[Step, ...]
    operands: list[Access]
    constants: list[np.generic]
    kept: Shape
    reduced: Shape = ()
    # When a reduction is split, the first kept axis counts parts, each of `chunk` positions on one reduced axis.
    chunk: int = 0
    chunked_axis: int = -1
    line: Line | None = None
    members: Sequence[tuple[str, Line | None]] = ()  # the op and the line of each node that it computes

    @property
    def accesses(self) -> list[Access]:
        return self.operands

    @property
    def written(self) -> list[Buffer]:
        buffers = (self.operands[step.operand].buffer for step in self.steps if step.op in STORES)
        return list(filter(None, buffers))

    @property
    def size(self) -> int:
        """The number of indices walked."""
        return math.prod(self.kept[1:] if self.chunk else self.kept) * math.prod(self.reduced)

    def listing(self) -> list[str]:
        lines = []
        for i, step in enumerate(self.steps):
            parts = [f"%{arg}" for arg in step.args]
            if step.operand >= 0:
                parts.insert(0, str((self.constants if step.op == "constant" else self.operands)[step.operand]))
            lines.append(f"{'' if step.op in STORES else f'%{i} = '}{step.op} {', '.join(parts)}".rstrip())
        return lines

    def __str__(self) -> str:
        return f"reduce {list(self.kept)} over {list(self.reduced)}" if self.reduced else f"map {list(self.kept)}"


class Fold(NamedTuple):
    """Several strided axes that are walked as one, in C order."""

    lengths: Shape
    strides: Strides

    def positions(self) -> np.ndarray:
        return positions(self.lengths, self.strides).ravel()

    def __str__(self) -> str:
        return f"({', '.join(f'{length} by {stride}' for length, stride in zip(*self))})"


@dataclass(eq=False)
class Matmul(HoldsSizes):
    """Feeds `a @ b` to the epilogue, whose axes are the batch, rows and columns. The strides of `a` and `b` follow
    their own axes: the batch, then rows and depth, or depth and columns.

    A convolution's left side is gathered: its last two strides are zero, and two folds place its rows and its depth.
    """

    a: Access
    b: Access
    depth: int
    epilogue: Fused
    line: Line | None = None
    gathered: tuple[Fold, Fold] | None = None

    @property
    def dtype(self) -> np.dtype:
        return self.a.memory.dtype

    @property
    def accesses(self) -> list[Access]:
        return [self.a, self.b, *self.epilogue.operands]

    @property
    def written(self) -> list[Buffer]:
        return self.epilogue.written

    def listing(self) -> list[str]:
        return self.epilogue.listing()

    def __str__(self) -> str:
        left = "".join(map(str, [self.a, *(self.gathered or ())]))
        return f"matmul {list(self.epilogue.kept)} = {left} @ {self.b} over {self.depth}"


@dataclass(eq=False)
class Check(HoldsSizes):
    """Stops the program if a bool is set, and raises with an int64; both are temporaries. Checks keep their program
    order, and no Variable changes before the last unless an undo log has the old values."""

    failed: Access
    value: Access
    failure: Failure
    line: Line | None = None

    @property
    def accesses(self) -> list[Access]:
        return [self.failed, self.value]

    @property
    def written(self) -> list[Buffer]:
        return []

    def listing(self) -> list[str]:
        return []

    def __str__(self) -> str:
        return f"check if {self.failed.buffer}: {self.failure.message.format(self.value.buffer, *self.failure.sizes)}"


@dataclass(eq=False)
class Routine(HoldsSizes):
    """A routine, on C-ordered arrays unless it is `strided`. No output shares memory with an input, and
    no input may change."""

    name: str
    inputs: list[Access]
    shapes: list[Shape]  # of the inputs
    written: list[Buffer]  # its outputs, which are temporaries unless `Tuning` lets them be results
    made: list[Shape]  # of the outputs; a result's buffer may have another shape of the same size
    options: dict[str, Any]
    line: Line | None = None

    @property
    def outputs(self) -> list[Access]:
        return [Access(buffer, *contiguous(shape)) for buffer, shape in zip(self.written, self.made, strict=True)]

    @property
    def accesses(self) -> list[Access]:
        return [*self.inputs, *self.outputs]

    def listing(self) -> list[str]:
        return []

    def __str__(self) -> str:
        operands = [*map(str, self.inputs), *(f"{name}={value}" for name, value in self.options.items())]
        return f"{', '.join(map(str, self.written))} = {self.name} {', '.join(operands)}"


class Cursor(NamedTuple):
    """A buffer with no memory of its own: at each step of a loop it is the next row of an array."""

    row: Buffer
    start: Access
    step: int  # in elements
    leap: int = 0  # how much further on each of its loop's bands lies than the one before

    def __str__(self) -> str:
        bands = f" {self.leap:+} * band" if self.leap else ""
        return f"{self.row} = {self.start.buffer}[{self.start.offset} {self.step:+} * step{bands}]"


@dataclass(eq=False)
class Jump(HoldsSizes):
    """Goes on `distance` instructions from here, if there is no condition or if that bool is as `when` says.

    A counted loop, which only a backend that asks for them gets, has `trips` and no condition. A jump to the next
    instruction opens it and sets its cursors, and the jump that closes it moves them.
    """

    distance: int
    condition: Access | None = None  # a temporary
    when: bool = True
    trips: int = 0  # of the loop that it closes, if that is known; a backend may count in place of testing
    line: Line | None = None
    cursors: Sequence[Cursor] = ()
    rows: int = 1  # equal parts of the first axis of each instruction in a counted loop, which never mix
    bands: int = 1  # equal runs of those rows, which must each be run apart since cursors leap between them
    handovers: Sequence[tuple[Buffer, Buffer]] = ()  # in turn, before cursors move, a row takes another's address

    @property
    def counted(self) -> bool:
        return self.trips > 0 and not self.condition

    @property
    def closes_counted(self) -> bool:
        return self.counted and self.distance < 0

    @property
    def accesses(self) -> list[Access]:
        moving = [access for x in self.cursors for access in (whole(x.row), x.start)]
        return [self.condition] if self.condition else moving

    @property
    def written(self) -> list[Buffer]:
        return []

    def listing(self) -> list[str]:
        return list(map(str, self.cursors)) if self.distance > 0 else [f"{a} = {b}" for a, b in self.handovers]

    def __str__(self) -> str:
        if self.counted:
            apart = f", in {self.rows} independent rows" if self.rows > 1 else ""
            return f"repeat {self.trips} times{apart}" if self.distance > 0 else f"jump {self.distance:+} until done"
        test = f" {'if' if self.when else 'unless'} {self.condition.buffer}" if self.condition else ""
        return f"jump {self.distance:+}{test}"


Instruction = Fused | Matmul | Check | Routine | Jump


def kernel_of(instruction: Fused | Matmul) -> Fused:
    """The part of an instruction that has steps."""
    return instruction.epilogue if isinstance(instruction, Matmul) else instruction


def rebound(instruction: Instruction, places: dict[Buffer | None, Access]) -> Instruction:
    """The instruction with some of its buffers moved to the start of other accesses."""

    def moved(access: Access) -> Access:
        place = places.get(access.buffer)
        return Access(place.buffer, place.offset + access.offset, access.strides) if place else access

    if isinstance(instruction, Matmul):
        epilogue = replace(instruction.epilogue, operands=list(map(moved, instruction.epilogue.operands)))
        return replace(instruction, a=moved(instruction.a), b=moved(instruction.b), epilogue=epilogue)
    if isinstance(instruction, Routine):
        return replace(instruction, inputs=list(map(moved, instruction.inputs)))
    if isinstance(instruction, Jump):
        return replace(instruction, cursors=[x._replace(start=moved(x.start)) for x in instruction.cursors])
    if isinstance(instruction, Check):  # like a jump's condition, what it reads is the body's own
        return instruction
    return replace(instruction, operands=list(map(moved, instruction.operands)))


def is_host_call(instruction: Instruction) -> TypeGuard[Routine]:
    """Whether it is a routine that runs in Python on every backend."""
    return isinstance(instruction, Routine) and instruction.name == "host"


def changes_state(instruction: Instruction) -> bool:
    """Whether it writes to a Variable."""
    return any(buffer.kind == "variable" for buffer in instruction.written)


def copy_of(source: Access, target: Buffer, shape: Shape | None = None) -> Fused:
    """Fills a buffer. The source's strides follow `shape`, which by default is the buffer's own."""
    shape = target.shape if shape is None else shape
    steps = Step("load", target.dtype.name, (), 0), Step("store", target.dtype.name, (0,), 1)
    return Fused(steps, [source, Access(target, *contiguous(shape))], [], shape)


class Undo(NamedTuple):
    """What a program overwrites while it can still fail."""

    logs: list["Log"]
    commit: int  # the instruction that empties them


@dataclass(eq=False, repr=False)
class Program(HoldsSizes):
    """All that a backend is given. Its temporaries lie in one arena."""

    buffers: list[Buffer]  # the arguments in order, then the results in order, then the rest
    instructions: list[Instruction]
    arena_bytes: int = 0
    undo: Undo | None = None
    symbols: Symbols | None = None  # of its sizes, for a backend that resizes

    @property
    def commit(self) -> int:
        """The first instruction that cannot be undone. From there on, an interrupt has to wait for the end."""
        writes = (i for i, x in enumerate(self.instructions) if any(y.kind in OUTSIDE for y in x.written))
        return self.undo.commit if self.undo else next(writes, len(self.instructions))

    def of_kind(self, kind: str) -> list[Buffer]:
        return [buffer for buffer in self.buffers if buffer.kind == kind]

    def __repr__(self) -> str:
        lines = [f"program: {len(self.instructions)} instructions, arena of {self.arena_bytes:,} bytes"]
        lines += [f"  {buffer}: {buffer.kind} {describe(buffer.shape, buffer.dtype)}" for buffer in self.buffers]
        for i, instruction in enumerate(self.instructions):
            lines.append(f"{i}: {instruction}" + (f"  # {instruction.line}" if instruction.line else ""))
            lines += [f"     {line}" for line in instruction.listing()]
        return "\n".join(lines)
