"""The native entry: a METH_FASTCALL function that checks arguments and guards, makes the results and runs the rows."""

from jitgrad.backends.cpu.blocks import (
    ARENA,
    ARRAY,
    GENERATION,
    HOLDER,
    LOCK,
    NEXT_TASK,
    NOTE,
    REENTERED,
    SAME_ATTRIBUTE,
    SAME_BYTES,
    SAME_ELEMENT,
    SAME_ENTRY,
    SAME_LENGTH,
    SAME_WORD,
    SIZE,
    SKIP,
    STATIC,
    WAITING,
    WORD,
    GuardRow,
    Parameter,
    Result,
)
from jitgrad.backends.cpu.native.intrinsics import (
    atomic_read,
    atomic_swap,
    atomic_swap_if,
    c_function,
    ints,
    invoke,
    native,
    reader,
    words,
)
from jitgrad.backends.cpu.native.runner import move_slots, read_call, read_row, read_test, run_rows, sched_yield
from jitgrad.backends.native.vector import I32

# An object's type is the last word of its header. A scalar's value follows the header, as do an array's fields.
HEADER, TUPLE_ITEMS = object.__basicsize__, tuple.__basicsize__
DATA, RANK, SHAPE, DESCRIPTOR, FLAGS = 0, 1, 2, 5, 6
CONTIGUOUS_AND_ALIGNED = 0x101
GUARD_WORDS, EXPECTED = len(GuardRow._fields), GuardRow._fields.index("expected")

read_parameter, read_guard, read_result = reader(Parameter), reader(GuardRow), reader(Result)
incref, decref = c_function("Py_IncRef"), c_function("Py_DecRef")
get_attribute, get_item, get_length = map(c_function, ("PyObject_GetAttr", "PyObject_GetItem", "PyObject_Size"))
new_tuple, new_int, call_with = map(c_function, ("PyTuple_New", "PyLong_FromSsize_t", "PyObject_CallOneArg"))
release_gil, take_gil = c_function("PyEval_SaveThread"), c_function("PyEval_RestoreThread")
clear_error, check_signals = c_function("PyErr_Clear"), c_function("PyErr_CheckSignals", I32)
next_entry = c_function("PyDict_Next", I32)
memcmp, usleep = c_function("memcmp", I32), c_function("usleep")
this_thread = c_function("PyThread_get_thread_ident")


@native
def holds(block: int) -> bool:
    """Whether every guard finds what it expects."""
    call = read_call(block, 0)
    i = 0
    while i < call.guard_count:
        form, owner, key, expected, position, room = read_guard(call.guards, i)
        i += 1
        if form == SAME_ENTRY:
            words(room)[0] = position
            there = next_entry(owner, room, room + WORD, room + 2 * WORD)
            if there and words(room)[1] == key and words(room)[2] == expected:
                continue
        if form == SKIP:
            if words(owner)[0] == expected:
                i += key
            continue
        if form == SAME_WORD:
            found = words(owner)[0]
        elif form == SAME_ELEMENT:
            length, items = words(owner + HEADER)[0], words(owner + HEADER)[1]
            found = words(items)[key] if key < length else 0
        elif form == NOTE:
            words(call.guards)[GUARD_WORDS * (i - key - 1) + EXPECTED] = words(owner)[0]  # in its `SKIP`
            continue
        elif form == SAME_BYTES:
            found = expected + memcmp(owner, expected, key)
        elif form == SAME_LENGTH:
            found = get_length(owner)
        else:
            found = get_attribute(owner, key) if form == SAME_ATTRIBUTE else get_item(owner, key)
            decref(found)
        if found != expected:
            clear_error()
            return False
    return True


@native
def accepts(block: int, arguments: int, count: int) -> bool:
    call = read_call(block, 0)
    # After a fork the pool is empty, and the general path starts it again.
    if count != call.parameter_count or words(call.pool)[SIZE] < call.threads:
        return False
    for i in range(count):
        parameter, given = read_parameter(call.parameters, i), words(arguments)[i]
        fields = words(given + HEADER)
        if (given if parameter.form == STATIC else fields[-1]) != parameter.expected:
            return False
        if parameter.form == ARRAY:
            rank, flags = ints(given + HEADER)[2 * RANK], ints(given + HEADER)[2 * FLAGS]
            if fields[DESCRIPTOR] != parameter.descriptor or rank != parameter.rank or ~flags & CONTIGUOUS_AND_ALIGNED:
                return False
            for axis in range(rank):
                if words(fields[SHAPE])[axis] != words(parameter.shape)[axis]:
                    return False
    return holds(block)


@native
def attach_arena(block: int) -> int:
    """Readies the workspace, whose lock the caller holds, for a run of this program. Returns the arena's array."""
    call = read_call(block, 0)
    slots, workspace = words(call.slots), words(call.workspace)
    workspace[NEXT_TASK] = 0
    arena = words(workspace[ARENA])[0]
    if slots[call.arena_slot] != words(arena + HEADER)[DATA]:
        slots[call.arena_slot] = words(arena + HEADER)[DATA]
        move_slots(call.slots, call.placings, call.placing_count)
    return arena


@native
def call_back(block: int, cause: int) -> bool:
    """Hands a row that stopped the program to Python. If it returns False, an exception is set."""
    number = new_int(cause)
    result = call_with(read_call(block, 0).on_failure, number)
    decref(number)
    decref(result)
    return result != 0


@native
def execute(block: int, arguments: int, items: int) -> bool:
    """Fills the items of a tuple with the results. If it returns False, a Python exception is set."""
    call = read_call(block, 0)
    slots = words(call.slots)
    for i in range(call.parameter_count):
        parameter, value = read_parameter(call.parameters, i), words(arguments)[i] + HEADER
        if parameter.form != STATIC:
            slots[parameter.slot] = words(value)[DATA] if parameter.form == ARRAY else value
    for i in range(call.result_count):
        result = read_result(call.results, i)
        incref(result.descriptor)
        array = invoke(call.new_array, call.array_type, result.descriptor, result.rank, result.shape, 0, 0, 0, 0)
        if not array:
            return False
        words(items)[i], slots[result.slot] = array, words(array + HEADER)[DATA]
    number = 0
    while True:
        thread = release_gil() if call.releases_gil else 0
        number = run_rows(block, number)
        if thread:
            take_gil(thread)
        if number == call.row_count:
            break
        if number < 0:
            if not call_back(block, ~number):
                return False
            number = ~number + 1
        elif check_signals():
            return False
    for i in range(call.result_count):
        words(items)[i] = invoke(call.as_scalar, words(items)[i])
        if not words(items)[i]:
            return False
    return True


@native
def acquire(block: int) -> bool:
    """Takes the workspace's lock. If it returns False, a Python exception is set.

    A newcomer lets a waiting caller go first: otherwise a thread that steps in a loop, and gives up the GIL only while
    it holds the lock, would keep it for ever.
    """
    call = read_call(block, 0)
    workspace = words(call.workspace)
    defers = workspace[WAITING] != 0
    while True:
        holder, generation = atomic_read(call.workspace + WORD * LOCK), words(call.pool)[GENERATION]
        if holder == generation and workspace[HOLDER] == this_thread():
            return call_back(block, REENTERED)
        if not defers and holder != generation and atomic_swap_if(call.workspace + WORD * LOCK, holder, generation):
            workspace[HOLDER] = this_thread()
            return True
        workspace[WAITING], defers = not defers, False
        thread = release_gil()
        usleep(20)
        take_gil(thread)
        if check_signals():
            return False


def direct(block: int, addresses: int) -> int:
    """The entry for native callers, which pass the addresses of the arguments and the results, and need no GIL.

    Returns zero, or one if a Variable is on a GPU, or `~row` of a failed check, with its value in `addresses`.
    """
    call = read_call(block, 0)
    for i in range(call.guard_count):
        if words(read_guard(call.guards, i).owner)[0]:
            return 1
    generation = words(call.pool)[GENERATION]
    while atomic_swap(call.workspace + WORD * LOCK, generation) == generation:
        sched_yield()
    attach_arena(block)
    for i in range(call.parameter_count + call.result_count):
        words(call.slots)[i] = words(addresses)[i]
    number = 0
    while 0 <= number < call.row_count:
        number = run_rows(block, number)
    if number < 0:
        test = read_test(read_row(call.rows, ~number).words, 0)
        words(addresses)[0] = words(words(call.slots)[test.value_slot])[0]
    atomic_swap(call.workspace + WORD * LOCK, 0)
    return min(number, 0)


def entry(owner: int, arguments: int, count: int) -> int:
    block = words(words(owner + TUPLE_ITEMS)[0] + HEADER)[DATA]
    call = read_call(block, 0)
    if not accepts(block, arguments, count):
        incref(call.declined)
        return call.declined
    if not acquire(block):
        return 0
    arena = attach_arena(block)
    incref(arena)  # another thread may replace it with a larger one
    results = new_tuple(call.result_count)
    succeeded = results != 0 and execute(block, arguments, results + TUPLE_ITEMS)
    atomic_swap(call.workspace + WORD * LOCK, 0)
    decref(arena)
    if succeeded and not call.single:
        return results
    only = words(results + TUPLE_ITEMS)[0] if succeeded else 0
    incref(only)
    decref(results)
    return only
