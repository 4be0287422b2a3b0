"""The parts of kernels that do not vary: totals across a team, the matmul's tile, and the mailbox."""

import functools
import importlib
from collections.abc import Callable
from operator import itemgetter
from typing import Any

from jitgrad.backends.cuda.mailbox import CALLS, FAILED, FAILED_TICKET, FAILURE, SCALARS, TICKET, VALUE, WORD
from jitgrad.backends.cuda.native.names import SIMULATED
from jitgrad.backends.cuda.tuning import BLOCK, LARGEST_CLUSTER, WARP

WORDS = importlib.import_module(f"{__package__}.{'simulated' if SIMULATED else 'intrinsics'}").WORDS
cuda, device_function, where, opaque = itemgetter("cuda", "device_function", "where", "opaque")(WORDS)
thread_number, block_number, block_size = itemgetter("thread_number", "block_number", "block_size")(WORDS)
load_bool, word_at, store, copy_four = itemgetter("load_bool", "word_at", "store", "copy_four")(WORDS)
shuffle, from_cluster, load_int64 = itemgetter("shuffle", "from_cluster", "load_int64")(WORDS)
as_int32, as_uint64, unsigned_quotient = itemgetter("as_int32", "as_uint64", "unsigned_quotient")(WORDS)

PATCH = 4  # each thread of a matmul keeps a square of this many results a side in registers
UNROLL = 4  # steps of the depth in an inner loop that is short enough for the compiler to unroll


@device_function
def divided(flat: int, length: int) -> tuple[int, int]:
    """`divmod`, for numbers that are not negative."""
    quotient = unsigned_quotient(flat, length)
    return quotient, flat - quotient * length


@device_function
def narrowed(count: int) -> int:
    """A count that is only compared with small numbers, in 32 bits, where a comparison is one instruction."""
    return opaque(as_int32(where(count < 0, 0, where(count < 1 << 30, count, 1 << 30))))


@device_function
def team_place(low: int, high: int, cluster: int) -> tuple[int, int, int]:
    """This thread's number in its team, the team's size, and its row."""
    t, bits = thread_number(), high - low
    group, rank = divided(block_number(), cluster)
    row = group * (block_size() >> bits) + (t >> high << low) + (t & ((1 << low) - 1))
    return opaque((rank << bits) + ((t & ((1 << high) - 1)) >> low)), cluster << bits, row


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


@device_function
def cluster_total(combine: Any, value: Any, neutral: Any, cluster: int) -> Any:
    """Gives every thread of a cluster the total of a value that each block has."""
    rank = thread_number() & (LARGEST_CLUSTER - 1)
    value = from_cluster(value, where(rank < cluster, rank, 0), thread_number() == 0)
    return _warp_total(combine, where(rank < cluster, value, neutral), 1, LARGEST_CLUSTER)


@functools.cache
def tile_product(
    dtype: str, side: int, depth: int, a_by_depth: bool, b_by_depth: bool, gathers: bool
) -> tuple[Any, Any, int]:
    """A block's share of a matmul: `multiply`, then `result` for each cell; and the shared memory that they need.

    Slabs of both sides pass through shared memory, the next being fetched into registers while this one is used.
    A small tile has more threads than patches, so its threads split each slab's depth into slices.

    If it `gathers`, `a_row` and `a_step` are no strides, but the addresses of each row's and each step's offset.
    """
    kind, load, offset_kind = WORDS[dtype], WORDS[f"load_{dtype}"], WORDS["int64"]
    pitch, across = side + PATCH, side // PATCH  # the padding spreads a column over the memory banks
    slab, fetched, slices = depth * pitch, depth * side // BLOCK, BLOCK // (across * across)
    side_bits, across_bits = side.bit_length() - 1, across.bit_length() - 1

    def placing(by_depth: bool) -> Callable[[int], tuple[int, int]]:
        """The row or column, and the step of the depth, of a slab's nth element. Eight neighbours fill a sector."""

        def along_depth(n: int) -> tuple[int, int]:
            return n >> 3 & (side - 1), (n >> (3 + side_bits) << 3) + (n & 7)

        def along_side(n: int) -> tuple[int, int]:
            return n & (side - 1), n >> side_bits

        return device_function(along_depth if by_depth else along_side)

    place_a, place_b = placing(a_by_depth), placing(b_by_depth)

    @device_function
    def fetch(values: Any, place: Any, base: int, stride: int, step: int, length: int, start: int, whole: int) -> None:
        """A thread's elements lie at constant distances from its first, which saves arithmetic on addresses."""
        i, k = place(thread_number())
        first, width, room = base + i * stride + (start + k) * step, narrowed(length - i), narrowed(whole - start - k)
        for u in range(fetched):
            i, k = place(u * BLOCK)
            values[u] = load(first + (i * stride + k * step), (i < width) & (k < room))

    lines = max(1, 8 * side // BLOCK) if a_by_depth else 1  # the rows that a thread's elements take in turn
    steps = fetched // lines

    @device_function
    def gather(values: Any, place: Any, base: int, rows: int, table: int, length: int, start: int, whole: int) -> None:
        """All the offsets are loaded before any element, so that the thread waits for them once."""
        i, k = place(thread_number())
        rows, table = rows + WORD * i, table + WORD * (start + k)
        width, room = narrowed(length - i), narrowed(whole - start - k)
        down, along = cuda.local.array(lines, offset_kind), cuda.local.array(steps, offset_kind)
        for u in range(lines):
            i, k = place(u * BLOCK)
            down[u] = load_int64(rows + WORD * i, i < width)
        for u in range(steps):
            i, k = place(u * lines * BLOCK)
            along[u] = load_int64(table + WORD * k, k < room)
        for u in range(fetched):
            i, k = place(u * BLOCK)
            values[u] = load(base + down[u % lines] + along[u // lines], (i < width) & (k < room))

    fetch_a = gather if gathers else fetch

    @device_function
    def share(values: Any, place: Any, shared: Any, start: int) -> None:
        i, k = place(thread_number())
        first = opaque(start + k * pitch + i)
        for u in range(fetched):
            i, k = place(u * BLOCK)
            shared[as_uint64(first + (k * pitch + i))] = values[u]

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
        from_a, from_b = opaque(own * pitch + top), opaque(own * pitch + slab + left)
        next_a, next_b = cuda.local.array(fetched, kind), cuda.local.array(fetched, kind)
        column, row = cuda.local.array(PATCH, kind), cuda.local.array(PATCH, kind)
        sums = cuda.local.array((PATCH, PATCH), kind)
        for i in range(PATCH):
            for j in range(PATCH):
                sums[i, j] = 0
        start = 0
        while True:
            fetch_a(next_a, place_a, a, a_row, a_step, rows, start, whole)
            fetch(next_b, place_b, b, b_column, b_step, columns, start, whole)
            if start:
                for step in range(0, depth, UNROLL * slices):
                    for extra in range(UNROLL):
                        copy_four(column, shared, from_a + (step + extra * slices) * pitch)
                        copy_four(row, shared, from_b + (step + extra * slices) * pitch)
                        for i in range(PATCH):
                            for j in range(PATCH):
                                sums[i, j] += column[i] * row[j]
                cuda.syncthreads()
            if start >= whole:
                break
            share(next_a, place_a, shared, 0)
            share(next_b, place_b, shared, slab)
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
