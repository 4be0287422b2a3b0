"""The kernel that calls any of LAPACK's functions, for each matrix in its box."""

import numpy as np

from jitgrad.backends.cpu.blocks import WORD, LapackJob, LapackPlace, LapackThreads
from jitgrad.backends.cpu.native.intrinsics import (
    atomic_swap,
    c_function,
    indirect_call,
    invoke,
    native,
    pause,
    publish,
    reader,
    staged,
    words,
)
from jitgrad.backends.native.vector import INDEX, Pointer, Value
from jitgrad.graph.lapack import MOST_ARGUMENTS

JOB_BYTES = WORD * len(LapackJob._fields)
LOCK, CALLERS, BEFORE, GET, SET = map(int, LapackThreads)

read_job, read_place, memcpy = reader(LapackJob), reader(LapackPlace), c_function("memcpy")


@staged
def invoke_with(function: Value, arguments: Value) -> None:
    """A C function does not mind more arguments than it takes."""
    indirect_call(function, *[(Pointer(arguments, INDEX) + i).load() for i in range(MOST_ARGUMENTS)])


@native
def borrow_threads(address: int, count: int) -> None:
    """Lets OpenBLAS use so many threads at most. A count of zero ends the loan."""
    state = words(address)
    while atomic_swap(address + WORD * LOCK, 1):
        pause()
    if not state[CALLERS]:
        state[BEFORE] = np.int32(invoke(state[GET]))
    state[CALLERS] += 1 if count else -1
    if count or not state[CALLERS]:
        invoke(state[SET], min(count, state[BEFORE]) if count else state[BEFORE])
    publish(address + WORD * LOCK, 0)


def lapack(block: int, slots: int, box: int, scratch: int) -> int:
    job, work, shortcut = read_job(block, 0), words(box)[2], words(box)[3]
    if job.thread_state:
        borrow_threads(job.thread_state, job.threads)
    for i in range(words(box)[0], words(box)[1]):
        for k in range(job.arguments):
            place, source = read_place(block + JOB_BYTES, 2 * k), read_place(block + JOB_BYTES, 2 * k + 1)
            address = (work if place.slot < 0 else words(slots)[place.slot]) + place.offset + i * place.stride
            if source.stride:
                memcpy(address, words(slots)[source.slot] + source.offset + i * source.stride, source.stride)
            words(scratch)[k] = address
        if not (shortcut and invoke(shortcut, scratch, scratch + WORD * MOST_ARGUMENTS)):
            invoke_with(job.function, scratch)
    if job.thread_state:
        borrow_threads(job.thread_state, 0)
    return 0
