"""The runner: walks a program's rows, and shares the large ones with the pool.

The caller alone walks the program. For a parallel row it puts a range of tasks on each thread's seat. A thread claims
a task by compare-and-swap, from the front of its own range or the back of another's, and only then reads what the
task is. So a worker touches a program's memory only while it holds one of its tasks, and the caller waits for tasks,
never for threads: one that is asleep or late just has its share taken.
"""

import time

from jitgrad.backends.cpu.blocks import (
    ALONE_UNTIL,
    ASLEEP,
    BELL,
    COUNTED,
    LAST_STALL,
    NEVER,
    POLL_CYCLES,
    RANGE,
    ROW,
    SCRATCH,
    SEAT_BYTES,
    SIZE,
    SLOTS,
    STOPPING,
    TAKEN,
    UNFINISHED,
    WORD,
    Band,
    Call,
    Move,
    Private,
    Row,
    Share,
    Test,
)
from jitgrad.backends.cpu.native.intrinsics import (
    atomic_add,
    atomic_read,
    atomic_swap,
    atomic_swap_if,
    c_function,
    invoke,
    native,
    octets,
    pause,
    reader,
    two_words,
    words,
)

MONOTONIC = time.CLOCK_MONOTONIC
SPINS_PER_LOOK = 256  # between looks at the clock
YIELD_AFTER, SLEEP_AFTER, STALL = 100_000, 2_000_000, 500_000  # nanoseconds
ROW_BYTES = WORD * len(Row._fields)

read_call, read_row, read_test = reader(Call), reader(Row), reader(Test)
read_move, read_band, read_share, read_private = map(reader, (Move, Band, Share, Private))
copy_bytes = c_function("memcpy")
clock_gettime, sched_yield = c_function("clock_gettime"), c_function("sched_yield")
acquire_lock, release_lock = c_function("PyThread_acquire_lock"), c_function("PyThread_release_lock")


@native
def now() -> int:
    time = two_words()
    clock_gettime(MONOTONIC, time)
    return words(time)[0] * 1_000_000_000 + words(time)[1]


@native
def take_tasks(pool: int, thread: int, threads: int, scratch: int) -> None:
    """Runs this thread's tasks, then any that the others have not started.

    The caller visits every seat, even if its own was emptied for it. A worker learns of the others from a task.
    """
    visited = 0
    while visited < threads:
        seat = pool + SEAT_BYTES * (1 + (thread if visited == 0 else (thread + visited) % threads))
        tasks = atomic_read(seat + WORD * RANGE)
        first, stop = tasks >> 32, tasks & 0xFFFFFFFF
        if first == stop:
            visited += 1
        elif atomic_swap_if(seat + WORD * RANGE, tasks, tasks - 1 if visited else tasks + (1 << 32)):
            row = read_row(words(seat)[ROW], 0)
            task = stop - 1 if visited else first
            invoke(row.kernel, row.words, words(seat)[SLOTS], row.boxes + task * row.box_bytes, scratch)
            if row.tasks > row.threads:
                threads = row.threads
            atomic_add(seat + WORD * UNFINISHED, -1)


@native
def run_parallel(pool: int, address: int, slots: int, scratch: int) -> None:
    row, state, start = read_row(address, 0), words(pool), now()
    for thread in range(row.threads - 1, -1, -1):
        seat = pool + SEAT_BYTES * (1 + thread)
        first, stop = row.tasks * thread // row.threads, row.tasks * (thread + 1) // row.threads
        words(seat)[ROW], words(seat)[SLOTS], words(seat)[UNFINISHED] = address, slots, stop - first
        atomic_swap(seat + WORD * RANGE, first << 32 | stop)
        if atomic_read(seat + WORD * ASLEEP) and atomic_swap(seat + WORD * ASLEEP, 0):
            release_lock(words(seat)[BELL])
    take_tasks(pool, 0, row.threads, scratch)
    spins, waiting_since = 0, 0
    for thread in range(row.threads):
        while atomic_read(pool + SEAT_BYTES * (1 + thread) + WORD * UNFINISHED):
            pause()
            spins += 1
            if spins == SPINS_PER_LOOK:
                waiting_since = now()
            elif spins % SPINS_PER_LOOK == 0 and now() - waiting_since > YIELD_AFTER:
                sched_yield()
    if waiting_since:
        # A long wait means that a worker lost its core in mid-task. If that repeats, threads cost more than they save.
        end = now()
        waited = end - waiting_since
        if waited > STALL + waiting_since - start:
            if end - max(state[LAST_STALL], state[ALONE_UNTIL]) < 16 * waited:
                state[ALONE_UNTIL] = end + min(32 * waited, 1_000_000_000)
            state[LAST_STALL] = end


@native
def move_slots(slots: int, moves: int, count: int) -> None:
    for i in range(count):
        move = read_move(moves, i)
        words(slots)[move.slot] = words(slots)[move.source] + move.by


def band(block: int, slots: int, box: int, scratch: int) -> int:
    """The kernel that takes one band of rows through several steps of a loop."""
    loop, (own, rows, privates, count, leaps, leap_count) = read_band(block, 0), read_share(box, 0)
    for i in range(loop.slot_count):
        words(own)[i] = words(slots)[i]
    move_slots(own, leaps, leap_count)
    for i in range(count):
        part = read_private(privates, i)
        copy_bytes(part.address, words(slots)[part.slot] + part.offset, part.nbytes)
        words(own)[part.slot] = part.address - part.offset
    for i in range(loop.row_count, loop.row_count + loop.preparation_count):
        row = read_row(rows, i)
        invoke(row.kernel, row.words, own, row.boxes, scratch)
    for _ in range(min(loop.steps, words(own)[loop.counter])):
        for i in range(loop.row_count):
            row = read_row(rows, i)
            invoke(row.kernel, row.words, own, row.boxes, scratch)
        move_slots(own, loop.moves, loop.move_count)
    for i in range(count):
        part = read_private(privates, i)
        copy_bytes(words(slots)[part.slot] + part.offset, part.address, part.nbytes)
    return 0


@native
def run_rows(block: int, number: int) -> int:
    """Runs from a row to the end, or until it is time to poll. Returns the next row, or `~row` of a failed check."""
    call = read_call(block, 0)
    state = words(call.pool)
    # The pool serves one caller at a time; any other works alone.
    shares = 1 < call.threads <= state[SIZE] and not state[STOPPING] and now() > state[ALONE_UNTIL]
    shares = shares and atomic_swap_if(call.pool + WORD * TAKEN, 0, 1)
    looped = 0
    while 0 <= number < call.row_count:
        row = read_row(call.rows, number)
        if row.kernel == 0:
            test = read_test(row.words, 0)
            move_slots(call.slots, test.moves, test.move_count)
            held = words(call.slots)[test.slot]
            if (
                held > 0
                if test.skip == COUNTED
                else test.skip == NEVER or (octets(held)[test.offset] != 0) != test.skip
            ):
                number = number + test.distance if test.distance else ~number
                looped += test.cycles
                if looped > POLL_CYCLES:
                    break
                continue
            looped += test.cycles  # a loop in bands may take all its steps without a jump
        elif shares and row.threads > 1:
            run_parallel(call.pool, call.rows + number * ROW_BYTES, call.slots, call.scratch)
        else:
            for task in range(row.tasks):
                invoke(row.kernel, row.words, call.slots, row.boxes + task * row.box_bytes, call.scratch)
        number += 1
        if row.polls:
            break
    if shares:
        atomic_swap(call.pool + WORD * TAKEN, 0)
    return number


def worker(pool: int, thread: int) -> int:
    """Spins while steps keep coming, yields its core when they pause, and then sleeps."""
    seat = pool + SEAT_BYTES * (1 + thread)
    spins, idle_since = 0, 0
    while True:
        tasks = atomic_read(seat + WORD * RANGE)
        if tasks >> 32 != tasks & 0xFFFFFFFF:
            take_tasks(pool, thread, 1, words(seat)[SCRATCH])
            spins = 0
            continue
        pause()
        spins += 1
        if spins == SPINS_PER_LOOK:
            idle_since = now()
        elif spins % SPINS_PER_LOOK == 0:
            if atomic_read(pool + WORD * STOPPING):
                return 0
            idle = now() - idle_since
            if idle > SLEEP_AFTER:
                # A task that arrives just now is missed, and its caller takes it back.
                atomic_swap(seat + WORD * ASLEEP, 1)
                acquire_lock(words(seat)[BELL], 1)
                spins = 0
            elif idle > YIELD_AFTER:
                sched_yield()
