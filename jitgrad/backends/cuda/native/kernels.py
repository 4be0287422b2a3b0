"""The parts of kernels that do not vary: totals across a team, the matmul's tile, and the mailbox."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from jitgrad.backends.cuda.mailbox import CALLS, FAILED, FAILED_TICKET, FAILURE, SCALARS, TICKET, VALUE, WORD
from jitgrad.backends.cuda.native.names import SIMULATED
from jitgrad.backends.cuda.tuning import BLOCK, WARP

WORDS = importlib.import_module(f"{__package__}.{'simulated' if SIMULATED else 'intrinsics'}").WORDS
cuda, device_function = WORDS["cuda"], WORDS["device_function"]
thread_number, block_number, block_size = WORDS["thread_number"], WORDS["block_number"], WORDS["block_size"]
load_bool, word_at, store = WORDS["load_bool"], WORDS["word_at"], WORDS["store"]
shuffle, unsigned_quotient = WORDS["shuffle"], WORDS["unsigned_quotient"]

PATCH = 4  # each thread of a matmul keeps a square of this many results a side in registers
SECTOR = 8  # threads that read neighbours along the inner axis


@device_function
def divided(flat: int, length: int) -> tuple[int, int]:
    quotient = unsigned_quotient(flat, length)
    return quotient, flat - quotient * length


@device_function
def team_place(low: int, high: int) -> tuple[int, int, int]:
    """This thread's number in its team, the team's size, and its row."""
    t, bits = thread_number(), high - low
    row = block_number() * (block_size() >> bits) + (t >> high << low) + (t & ((1 << low) - 1))
    return (t & ((1 << high) - 1)) >> low, 1 << bits, row


@device_function
def _warp_total(combine: Any, value: Any, distance: int, end: int) -> Any:
    while distance < end:
        value = combine(value, shuffle(value, distance))
        distance *= 2
    return value


@device_function
def team_total(combine: Any, value: Any, neutral: Any, shared: Any, low: int, high: int) -> Any:
    """Gives every thread of a team the total of their values."""
    t, first, end = thread_number(), 1 << low, 1 << high
    value = _warp_total(combine, value, first, end if end < WARP else WARP)
    if end > WARP:
        # The team's lanes in each warp share out the totals of all its warps, and combine them again.
        shared[t] = value
        cuda.syncthreads()
        value, lane = neutral, t & (WARP - 1)
        other = (lane >> low) * WARP
        while other < end:
            value = combine(value, shared[(t & -end) + other + lane])
            other += WARP * WARP >> low
        cuda.syncthreads()
        value = _warp_total(combine, value, first, WARP)
    return value


@functools.cache
def tile_product(dtype: str, side: int, depth: int, a_by_depth: bool, b_by_depth: bool) -> tuple[Any, Any, int]:
    """A block's share of a matmul: `multiply`, then `result` for each cell; and the shared memory that they need.

    Slabs of both sides pass through shared memory, the next being fetched into registers while this one is used.
    A small tile has more threads than patches, so its threads split each slab's depth into slices.
    """
    kind, load = WORDS[dtype], WORDS[f"load_{dtype}"]
    pitch, across = side + PATCH, side // PATCH  # the padding spreads a column over the memory banks
    slab, fetched, slices = depth * pitch, depth * side // BLOCK, BLOCK // (across * across)
    side_bits, across_bits = side.bit_length() - 1, across.bit_length() - 1

    def placing(by_depth: bool) -> Callable[[int], tuple[int, int]]:
        """The row or column, and the step of the depth, of a thread's uth element of a slab."""

        def along_depth(u: int) -> tuple[int, int]:
            cell = thread_number() + u * BLOCK
            return cell >> 3 & (side - 1), (cell >> (3 + side_bits)) * SECTOR + (cell & (SECTOR - 1))

        def along_side(u: int) -> tuple[int, int]:
            return thread_number() & (side - 1), (thread_number() >> side_bits) + u * (BLOCK >> side_bits)

        return device_function(along_depth if by_depth else along_side)

    place_a, place_b = placing(a_by_depth), placing(b_by_depth)

    @device_function
    def multiply(
        shared: Any,
        a: int,
        a_row: int,
        a_step: int,
        rows: int,
        b: int,
        b_column: int,
        b_step: int,
        columns: int,
        whole: int,
    ) -> None:
        t = thread_number()
        left, top, own = (t & (across - 1)) * PATCH, (t >> across_bits & (across - 1)) * PATCH, t >> 2 * across_bits
        next_a, next_b = cuda.local.array(fetched, kind), cuda.local.array(fetched, kind)
        sums = cuda.local.array((PATCH, PATCH), kind)
        for i in range(PATCH):
            for j in range(PATCH):
                sums[i, j] = 0
        start = 0
        while True:
            for u in range(fetched):
                i, k = place_a(u)
                next_a[u] = load(a + i * a_row + (start + k) * a_step, (i < rows) & (start + k < whole))
                j, k = place_b(u)
                next_b[u] = load(b + j * b_column + (start + k) * b_step, (j < columns) & (start + k < whole))
            if start:
                for step in range(depth // slices):
                    at = (step * slices + own) * pitch
                    for i in range(PATCH):
                        for j in range(PATCH):
                            sums[i, j] += shared[at + top + i] * shared[slab + at + left + j]
                cuda.syncthreads()
            if start >= whole:
                break
            for u in range(fetched):
                i, k = place_a(u)
                shared[k * pitch + i] = next_a[u]
                j, k = place_b(u)
                shared[slab + k * pitch + j] = next_b[u]
            cuda.syncthreads()
            start += depth
        for i in range(PATCH):
            for j in range(PATCH):
                shared[(own * side + top + i) * side + left + j] = sums[i, j]
        cuda.syncthreads()

    @device_function
    def result(shared: Any, cell: int) -> Any:
        total = shared[cell]
        for other in range(1, slices):
            total += shared[other * side * side + cell]
        return total

    return multiply, result, max(2 * slab, slices * side * side)


def begin_call(table: int, ring: int, entries: int, width: int) -> None:
    """Copies the next entry of the ring into the table. The number of entries is a power of two."""
    calls = word_at(table + WORD * CALLS)
    entry, i = ring + WORD * width * (calls & (entries - 1)), thread_number()
    while i < width:
        store(table + WORD * (TICKET + i), word_at(entry + WORD * i), True)
        i += WARP
    cuda.syncthreads()
    store(table + WORD * CALLS, calls + 1, thread_number() == 0)


def answer_call(table: int, answered: int, answers: int, entries: int, width: int) -> None:
    """Copies the scalar results to the host, and then counts the call as answered."""
    calls, scalars = word_at(table + WORD * CALLS), word_at(table + WORD * SCALARS)
    entry, i = answers + WORD * width * ((calls - 1) & (entries - 1)), thread_number()
    while i < width:
        store(entry + WORD * i, word_at(scalars + WORD * i), True)
        i += WARP
    cuda.threadfence_system()
    cuda.syncthreads()
    store(answered, calls, thread_number() == 0)


def check(table: int, halt: int, record: int, failure: int, failed: int, value: int) -> None:
    """Records the first failure, and halts writes to state."""
    if thread_number() == 0 and load_bool(failed, True) and not word_at(halt):
        store(halt, 1, True)
        store(record + WORD * FAILURE, failure, True)
        store(record + WORD * VALUE, word_at(value), True)
        store(record + WORD * FAILED_TICKET, word_at(table + WORD * TICKET), True)
        cuda.threadfence_system()
        store(record + WORD * FAILED, 1, True)
        cuda.threadfence_system()


def function_of(source: str) -> Callable[..., None]:
    """The Python function that a kernel's source defines."""
    names = {**WORDS, **globals()}
    exec(compile(source, "<jitgrad kernel>", "exec"), names)
    return names["kernel"]
