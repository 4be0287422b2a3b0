"""The blocks of 64-bit words through which Python describes work to native code.

Every kernel is called as `kernel(words, slots, box, scratch)`: its own block; the table of each buffer's address; a
start and a stop for each kept axis; and the thread's own memory, or for an epilogue the matmul's tile.
"""

from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from jitgrad.trace.variable import aligned_empty

WORD = 8


class Row(NamedTuple):
    """One instruction."""

    kernel: int  # zero for a check or a jump, whose words are a `Test`
    words: int
    boxes: int = 0  # one for each task
    box_bytes: int = 0
    tasks: int = 0
    threads: int = 0
    polls: int = False  # whether signals are handled after it
    wave: int = 0  # if it is so long that they are also handled within it, the tasks in between
    jumps: int = False  # whether it enters a region, whose words are a `Region`, and whose box is where to start


class Test(NamedTuple):
    """A check, a jump, or the stop at a call to the host."""

    slot: int
    offset: int  # in bytes
    skip: int = False  # the value of the bool at which the program just goes on, or else `NEVER` or `COUNTED`
    distance: int = 0  # zero for a check
    cycles: int = 0  # of the loop that a jump repeats
    value_slot: int = 0  # of what a failed check reports
    moves: int = 0  # made first
    move_count: int = 0


NEVER, COUNTED = 2, 3  # a counted jump is taken while its slot holds a positive number


class Region(NamedTuple):
    """Instructions that are one native function."""

    cycles: int  # that it may still take before signals are handled
    first_row: int
    words: int
    saved: int  # room for what it holds in registers
    runs: int  # a count for each instruction


class Heap(NamedTuple):
    """The memory of some stacks. Its sizes are in bytes."""

    start: int = 0
    size: int = 0
    used: int = 0
    grow: int = 0  # a function of the size that is needed


class Move(NamedTuple):
    """Sets a slot to the sum of a slot and a number."""

    slot: int
    source: int
    by: int


class Private(NamedTuple):
    """A band's own copy of its part of a buffer. Prefetchers would take a neighbour's part from it at every step."""

    slot: int
    offset: int
    address: int
    nbytes: int  # to copy in and out, which is zero for what no step hands on


class Share(NamedTuple):
    """What one band has to itself."""

    slots: int
    rows: int
    privates: int
    private_count: int
    leaps: int  # the moves that take cursors to this band
    leap_count: int
    clock: int  # as in a `Run`, for the one band that is timed; or else zero
    start: int  # the number of the body's first row


class Band(NamedTuple):
    """Several steps of a loop. The box of each task is a `Share`."""

    counter: int  # the slot with the steps that are left
    steps: int
    slot_count: int
    row_count: int
    preparation_count: int  # further rows, which run once before the steps
    moves: int
    move_count: int


POLL_CYCLES = 100_000_000  # between chances for signals to be handled

SPENT, RUNS, IN_BAND, CLOCK_WORDS = range(4)  # what a profile records of a row; times are in nanoseconds


class Product(NamedTuple):
    """A matmul. Offsets and strides are in bytes. The block goes on with the two strides of each batch axis."""

    a_slot: int
    a_offset: int
    a_row: int  # if `a` is gathered, this and the next are the addresses of tables of offsets
    a_step: int  # along the depth
    b_slot: int
    b_offset: int
    b_step: int
    b_column: int
    batch_rank: int
    depth: int
    depth_block: int
    row_block: int
    column_block: int  # also the width of the tile that the epilogue reads
    strip_rows: int
    packs_a: int
    packs_b: int
    flat: int
    streams: int  # the address of the epilogue's `Stream`s
    stream_count: int
    epilogue: int
    epilogue_words: int


class Stream(NamedTuple):
    """An operand of the epilogue that is worth fetching ahead. Offsets and strides are in bytes."""

    slot: int
    offset: int
    row: int
    column: int


# The matmul's share of a thread's scratch memory: the epilogue's box, a strip of `a`, a block of `b`, results,
# and the addresses to fetch ahead.
STRIP_ROWS = 24
BOX_BYTES, A_BYTES, B_BYTES, C_BYTES, QUEUE_BYTES = 2048, 264 << 10, 512 << 10, 512 << 10, 64 << 10
SCRATCH_BYTES = BOX_BYTES + A_BYTES + B_BYTES + C_BYTES + QUEUE_BYTES
TAPES_BYTES = 12 * (96 << 10)  # a reduction's share, which up to four values that its passes hand on divide evenly


class RoutineJob(NamedTuple):
    """A routine's words. They go on with the slot, offset and batch stride, in bytes, of four inputs and outputs."""

    side: int  # the length of a row, or the side of a matrix
    rows: int  # of the last input
    columns: int
    function: int  # LAPACK's, or zero for a matrix that is too small for it
    vector_function: int  # for a right side that is one vector
    thread_state: int  # the address of the `LapackThreads`, or zero
    threads: int  # LAPACK's own
    lower: int
    transposed: int
    unit: int
    right: int
    work_length: int  # in the first input's elements


class LapackJob(NamedTuple):
    """The words of a `lapack` routine. They go on with two `LapackPlace`s for each argument: its own, and that of the
    input which it starts as."""

    function: int
    thread_state: int
    threads: int
    arguments: int


class LapackPlace(NamedTuple):
    slot: int = -1  # or -1 for the task's work memory
    offset: int = 0
    stride: int = 0  # the bytes of one matrix


class LapackThreads(IntEnum):
    """The words through which kernels borrow OpenBLAS's number of threads."""

    LOCK = 0
    CALLERS = 1
    BEFORE = 2  # the number that the first caller found
    GET = 3  # OpenBLAS's functions
    SET = 4


ARGUMENT_BYTES = 64  # at the start of its work memory, for the integers that LAPACK takes by address


class Pattern(NamedTuple):
    """One container, key or leaf of a call's arguments, or of its output.

    | Form      | `operand`                       | `number`                     | Children                       |
    | STATIC    | the object                      | whether an equal one will do |                                |
    | SCALAR    |                                 | its slot                     |                                |
    | ARRAY     | the dtype                       | its slot                     |                                |
    | TUPLE     |                                 |                              | the items                      |
    | DICT      |                                 |                              | each key, and then its value   |
    | FILLED    | makes a container to return     | C's function to set an item  | each key, and then its value   |
    | CONVERTED | a function between the two      |                              | the same thing in a plain form |
    """

    form: int
    kind: int  # the type that an argument must have, or zero
    operand: int
    number: int
    length: int  # the number of children, or of an array's axes
    start: int  # the row of the first child, or the address of the shape


STATIC, SCALAR, ARRAY, TUPLE, DICT, FILLED, CONVERTED = range(7)
ANY_LENGTH, ANY_VALUE = -1, 2  # in the shape of an argument, and as the `number` of an int, for a size with a symbol


class GuardRow(NamedTuple):
    """A guard. `SAME_BYTES` compares `key` bytes at `owner` and `expected`, and `SAME_WORD` the word at `owner`.

    `SKIP` passes over `key` rows if the word at `owner` is as expected. `NOTE`, the last of those, renews that.
    `SAME_ITEM` looks in a dict, and expects zero for an absent key. `SAME_ENTRY` first tries at `position`, with three
    words at `room` to work in. `SAME_ELEMENTS` and `SAME_KEYS` compare a list or a dict with `key` words at `expected`.
    `PASSES` calls Python.
    """

    form: int
    owner: int
    key: int
    expected: int
    position: int = 0
    room: int = 0


SAME_ATTRIBUTE, SAME_ITEM, SAME_LENGTH, SAME_BYTES, SAME_ELEMENT, SAME_ENTRY, SAME_WORD, SKIP, NOTE = range(9)
SAME_ELEMENTS, SAME_KEYS, PASSES = range(9, 12)


class Run(NamedTuple):
    """A program, as the runner sees it."""

    rows: int
    row_count: int
    threads: int
    slots: int
    scratch: int
    pool: int
    workspace: int
    autotuner: int  # zero, or the address of the words of one
    clock: int  # a word that is zero, or the address of `CLOCK_WORDS` for each row
    arena_slot: int  # which holds where the arena lay at the last call
    placings: int  # the moves that take the temporaries' slots from that one
    placing_count: int
    sizes: int  # zero, or the address of its `Sizes`


class Sizes(NamedTuple):
    """The symbols of a program. The next three are addresses of words."""

    symbol_count: int
    wanted: int  # by the call that is starting
    current: int  # those that the table is made for
    values: int  # of the expressions at those
    patches: int
    patch_count: int


class Patch(NamedTuple):
    """A word that holds an expression."""

    address: int
    number: int


class Source(NamedTuple):
    """Where a call has the size of a symbol."""

    row: int  # of the `Pattern`
    axis: int  # negative for an int


class Call(NamedTuple):
    """One way to call a program."""

    arguments: int  # their `Pattern`s
    argument_count: int
    outputs: int
    output_count: int
    guards: int
    guard_count: int
    run: int
    releases_gil: int
    stages: int  # whether Python has captured arrays to copy first
    on_stop: int  # a Python function of a row's number, or of `REENTERED`, `BUSY`, `STAGING` or `RESIZING`
    sources: int  # one for each symbol


REENTERED, BUSY, STAGING, RESIZING = -1, -2, -3, -4


class Entry(NamedTuple):
    """What the native entry starts from. The block goes on with the address of each `Call`."""

    latest: int  # the number of the call that matched last, which is tried first
    call_count: int
    run_rows: int  # the runner's function
    declined: int  # NotImplemented
    exception: int  # the class
    new_array: int  # NumPy's PyArray_NewFromDescr
    from_array: int  # PyArray_FromArray
    as_scalar: int  # PyArray_Return


# The words of a workspace. Its lock is zero, or names the thread that holds it and the generation of its process.
# `ARENA` is the address of a reference to an array.
WORKSPACE_WORDS = 4
LOCK, WAITING, ARENA, NEXT_TASK = range(WORKSPACE_WORDS)

# The words of an autotuner, which chooses between one thread and several. `OTHER_BEST` is zero outside a trial.
CALLS_LEFT, INTERVAL, ALONE, BEST, OTHER_BEST = range(5)
SHORTEST_INTERVAL = 16
NEW_AUTOTUNER = SHORTEST_INTERVAL, SHORTEST_INTERVAL, 0, 0, 0

# The words of the thread pool. A work queue for each thread follows, on its own cache lines; the caller's is first.
GENERATION, SIZE, TAKEN, LAST_STALL, NARROW_UNTIL, STOPPING, WIDTH, PENALTY = range(8)
WORK_QUEUE_BYTES = 256
RANGE, UNFINISHED, ROW, SLOTS, TEAM, SCRATCH = range(6)
ASLEEP, SEMAPHORE = 16, 17  # on a line that is seldom written, so another thread reads them for free


class Words:
    """Keeps blocks, and the objects that they point to, alive."""

    def __init__(self) -> None:
        self._kept: list[Any] = []
        self.nbytes = 0

    def block(self, words: Iterable[Any]) -> int:
        """The address of a new block. Its words may come grouped in rows."""
        return self.data(self.array(words))

    def array(self, words: Iterable[Any]) -> np.ndarray:
        return np.array(list(words), np.int64)

    def at_hand(self, part: Any) -> Any:
        """Part of a program, with the sizes that it is being planned for. This and the next two serve a `Resizer`."""
        return part

    def now(self, part: Any) -> Any:
        """The same, with the sizes of the call in progress."""
        return part

    def later(self, make: Callable[[Any], Any], part: Any) -> Any:
        """`make(part)`, as an expression if the part holds one."""
        return make(part)

    def room(self, nbytes: int) -> int:
        """The address of new memory, which holds anything."""
        return self.data(aligned_empty((nbytes,), np.dtype(np.uint8)))

    def data(self, array: np.ndarray) -> int:
        self._kept.append(array)
        self.nbytes += array.nbytes
        return array.__array_interface__["data"][0]

    def object(self, value: Any) -> int:
        self._kept.append(value)
        return id(value)
