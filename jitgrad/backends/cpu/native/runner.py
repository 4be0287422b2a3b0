"""The runner: walks a program's rows, and shares the large ones with the pool.

The caller alone walks the program. For a parallel row it puts a range of tasks on each thread's work queue. A thread
claims a task by compare-and-swap, from the front of its own range or the back of another's, and only then reads what
the task is. So a worker touches a program's memory only while it holds one of its tasks, and the caller waits for
tasks, never for threads: one that is asleep or late just has its share taken.

No word is written by all threads. The caller's stores to the queues overlap, sleepers are woken down a tree, and a
worker looks at only a logarithmic number of other queues.
"""

import sys

from jitgrad.backends.cpu.blocks import (
    ALONE,
    ASLEEP,
    CLOCK_WORDS,
    COUNTED,
    IN_BAND,
    LAST_STALL,
    NARROW_UNTIL,
    NEVER,
    NEXT_TASK,
    PENALTY,
    POLL_CYCLES,
    RANGE,
    ROW,
    RUNS,
    SCRATCH,
    SEMAPHORE,
    SIZE,
    SLOTS,
    SPENT,
    STOPPING,
    TAKEN,
    TEAM,
    UNFINISHED,
    WIDTH,
    WORD,
    WORK_QUEUE_BYTES,
    Band,
    Private,
    Row,
    Run,
    Share,
    Test,
)
from jitgrad.backends.cpu.native.autotuning import note_call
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
    publish,
    reader,
    two_words,
    words,
    yield_core,
)
from jitgrad.backends.cpu.native.slots import move_slots

SPINS_PER_LOOK = 256  # between looks at the clock
YIELD_AFTER, SLEEP_AFTER, STALL = 100_000, 2_000_000, 500_000  # nanoseconds
LONGEST_PENALTY, WIDEN_EVERY = 100_000_000, 10_000_000
ROW_BYTES = WORD * len(Row._fields)

read_run, read_row, read_test = reader(Run), reader(Row), reader(Test)
read_band, read_share, read_private = map(reader, (Band, Share, Private))
copy_bytes = c_function("memcpy")
acquire_lock, release_lock = c_function("PyThread_acquire_lock"), c_function("PyThread_release_lock")

# The nanoseconds of `time.perf_counter_ns`, which is each system's finest clock. Neither function needs the GIL.
if sys.version_info < (3, 13):
    now = c_function("_PyTime_GetPerfCounter")
else:
    read_clock = c_function("PyTime_PerfCounterRaw")

    @native
    def now() -> int:
        time = two_words()
        read_clock(time)
        return words(time)[0]


@native
def queue_of(pool: int, thread: int) -> int:
    return pool + WORK_QUEUE_BYTES * (1 + thread)


@native
def wake_children(pool: int, thread: int, team: int) -> None:
    for child in range(2 * thread + 1, min(2 * thread + 3, team)):
        queue = queue_of(pool, child)
        if atomic_read(queue + WORD * ASLEEP) and atomic_swap(queue + WORD * ASLEEP, 0):
            release_lock(words(queue)[SEMAPHORE])


@native
def take_tasks(pool: int, thread: int, owner: int, scratch: int) -> int:
    """Runs what is left on the owner's queue. Returns the size of the team if others may have tasks to spare."""
    queue, others = queue_of(pool, owner), 0
    while True:
        tasks = atomic_read(queue + WORD * RANGE)
        first, stop = tasks >> 32, tasks & 0xFFFFFFFF
        if first == stop:
            return others
        if atomic_swap_if(queue + WORD * RANGE, tasks, tasks + (1 << 32) if thread == owner else tasks - 1):
            row, team = read_row(words(queue)[ROW], 0), words(queue)[TEAM]
            if thread == owner:
                wake_children(pool, thread, team)
            task = first if thread == owner else stop - 1
            invoke(row.kernel, row.words, words(queue)[SLOTS], row.boxes + task * row.box_bytes, scratch)
            others = team if row.tasks > team else 0
            atomic_add(queue + WORD * UNFINISHED, -1)


@native
def width_now(pool: int) -> int:
    """The most threads that a row may have. Once a penalty has run out, that doubles at short intervals."""
    state = words(pool)
    over = now() - state[NARROW_UNTIL]
    return max(state[WIDTH], 1) << (0 if over < 0 else min(1 + over // WIDEN_EVERY, 20))


@native
def note_stall(pool: int, team: int, waited: int) -> None:
    """A worker lost its core in mid-task. If that repeats, a quarter of the threads go unused, for longer each time.

    The first penalty is as short as the stall, so a passing disturbance costs little more than itself.
    """
    state, end = words(pool), now()
    if end - max(state[LAST_STALL], state[NARROW_UNTIL]) < min(16 * waited, LONGEST_PENALTY):
        state[PENALTY] = min(max(2 * state[PENALTY], waited), LONGEST_PENALTY)
        state[WIDTH], state[NARROW_UNTIL] = team * 3 // 4, end + state[PENALTY]
    else:
        state[PENALTY] = 0
    state[LAST_STALL] = end


@native
def run_parallel(pool: int, address: int, begin: int, end: int, team: int, slots: int, scratch: int) -> None:
    """Shares out some of a row's tasks, and returns when they are done."""
    start = now()
    for thread in range(team - 1, -1, -1):
        queue = queue_of(pool, thread)
        first, stop = begin + (end - begin) * thread // team, begin + (end - begin) * (thread + 1) // team
        words(queue)[ROW], words(queue)[SLOTS], words(queue)[TEAM] = address, slots, team
        words(queue)[UNFINISHED] = stop - first
        publish(queue + WORD * RANGE, first << 32 | stop)
    for thread in range(team):
        take_tasks(pool, 0, thread, scratch)
    spins, waiting_since = 0, 0
    for thread in range(team):
        while atomic_read(queue_of(pool, thread) + WORD * UNFINISHED):
            pause()
            spins += 1
            if spins == SPINS_PER_LOOK:
                waiting_since = now()
            elif spins % SPINS_PER_LOOK == 0 and now() - waiting_since > YIELD_AFTER:
                yield_core()
    if waiting_since:
        waited = now() - waiting_since
        if waited > STALL + waiting_since - start:
            note_stall(pool, team, waited)


@native
def charge(clock: int, row: int, column: int, since: int) -> int:
    """Adds the time since then to a row's record, and returns the present."""
    present = now()
    words(clock)[CLOCK_WORDS * row + column] += present - since
    return present


@native
def leave_row(clock: int, row: int, following: int, since: int) -> int:
    """A long row is left and entered again between its waves, which is still one run."""
    if row < 0:
        return now()
    words(clock)[CLOCK_WORDS * row + RUNS] += following != row
    return charge(clock, row, SPENT, since)


def band(block: int, slots: int, box: int, scratch: int) -> int:
    """The kernel that takes one band of rows through several steps of a loop."""
    loop, (own, rows, privates, count, leaps, leap_count, switch, start) = read_band(block, 0), read_share(box, 0)
    clock = words(switch)[0] if switch else 0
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
    since = now() if clock else 0
    for _ in range(min(loop.steps, words(own)[loop.counter])):
        for i in range(loop.row_count):
            row = read_row(rows, i)
            invoke(row.kernel, row.words, own, row.boxes, scratch)
            if clock:
                since = charge(clock, start + i, IN_BAND, since)
        move_slots(own, loop.moves, loop.move_count)
    for i in range(count):
        part = read_private(privates, i)
        copy_bytes(words(slots)[part.slot] + part.offset, part.address, part.nbytes)
    return 0


def run_rows(block: int, number: int) -> int:
    """Runs from a row to the end, or until it is time to poll. Returns the next row, or `~row` of a failed check."""
    run = read_run(block, 0)
    state, progress = words(run.pool), words(run.workspace)
    # The pool serves one caller at a time; any other works alone.
    width = width_now(run.pool) if 1 < run.threads <= state[SIZE] and not state[STOPPING] else 1
    began = now() if run.autotuner and width > 1 and number == 0 else 0
    width = 1 if began and words(run.autotuner)[ALONE] else width
    shares = width > 1 and atomic_swap_if(run.pool + WORD * TAKEN, 0, 1)
    looped, stalled = 0, state[LAST_STALL]
    clock, timed, since = words(run.clock)[0], -1, 0
    while 0 <= number < run.row_count:
        if clock:
            timed, since = number, leave_row(clock, timed, number, since)
        row = read_row(run.rows, number)
        if row.kernel == 0:
            test = read_test(row.words, 0)
            move_slots(run.slots, test.moves, test.move_count)
            held = words(run.slots)[test.slot]
            if test.skip == COUNTED:
                taken = held > 0
            else:
                taken = test.skip == NEVER or (octets(held)[test.offset] != 0) != test.skip
            if taken:
                number = number + test.distance if test.distance else ~number
                looped += test.cycles
                if looped > POLL_CYCLES:
                    break
                continue
            looped += test.cycles  # a loop in bands may take all its steps without a jump
        elif row.jumps:
            words(row.words)[0] = POLL_CYCLES - looped
            number = invoke(row.kernel, row.words, run.slots, row.boxes, run.scratch)
            looped = POLL_CYCLES - words(row.words)[0]
            if looped > POLL_CYCLES:
                break
            continue
        else:
            begin, end = 0, row.tasks
            if row.wave:
                begin, end = progress[NEXT_TASK], min(progress[NEXT_TASK] + row.wave, end)
                progress[NEXT_TASK] = end % row.tasks
            team = min(row.threads, end - begin, width) if shares else 1
            if team > 1:
                run_parallel(run.pool, run.rows + number * ROW_BYTES, begin, end, team, run.slots, run.scratch)
                width = width if state[LAST_STALL] == stalled else width_now(run.pool)
            else:
                for task in range(begin, end):
                    invoke(row.kernel, row.words, run.slots, row.boxes + task * row.box_bytes, run.scratch)
            if end < row.tasks:
                break
        number += 1
        if row.polls:
            break
    if clock:
        leave_row(clock, timed, number, since)
    if shares:
        atomic_swap(run.pool + WORD * TAKEN, 0)
    if began and number == run.row_count:
        note_call(run.autotuner, now() - began)
    return number


def worker(pool: int, thread: int) -> int:
    """Spins while steps keep coming, yields its core when they pause, and then sleeps."""
    queue = queue_of(pool, thread)
    spins, idle_since, scratch = 0, 0, words(queue)[SCRATCH]
    while True:
        tasks = atomic_read(queue + WORD * RANGE)
        if tasks >> 32 != tasks & 0xFFFFFFFF:
            team, distance = take_tasks(pool, thread, thread, scratch), 1
            while distance < team:
                take_tasks(pool, thread, (thread + distance) % team, scratch)
                distance *= 2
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
                atomic_swap(queue + WORD * ASLEEP, 1)
                acquire_lock(words(queue)[SEMAPHORE], 1)
                spins = 0
            elif idle > YIELD_AFTER:
                yield_core()
