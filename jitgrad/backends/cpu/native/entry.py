"""The native entry: a builtin function that takes `args` and `kwargs`, and returns the output or NotImplemented.

It looks for a way to call that matches the arguments and whose guards hold, makes the results, and has the rows run.
"""

import numpy as np

from jitgrad.backends.cpu.blocks import (
    ARENA,
    ARRAY,
    BUSY,
    GENERATION,
    LOCK,
    NEXT_TASK,
    NOTE,
    REENTERED,
    RESIZING,
    SAME_ATTRIBUTE,
    SAME_BYTES,
    SAME_ELEMENT,
    SAME_ELEMENTS,
    SAME_ENTRY,
    SAME_ITEM,
    SAME_KEYS,
    SAME_LENGTH,
    SAME_WORD,
    SCALAR,
    SIZE,
    SKIP,
    STAGING,
    WAITING,
    WORD,
    Call,
    Entry,
    GuardRow,
    Patch,
    Row,
    Run,
    Sizes,
    Source,
    Test,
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
    yield_core,
)
from jitgrad.backends.cpu.native.nests import (
    DATA,
    DTYPE,
    HEADER,
    SHAPE,
    TUPLE_ITEMS,
    build,
    call_with,
    call_without,
    decref,
    incref,
    matches,
    new_tuple,
    next_entry,
    read_pattern,
)
from jitgrad.backends.cpu.native.slots import move_slots
from jitgrad.backends.native.vector import I32, llvm_type

FLAGS, CONTIGUOUS_AND_ALIGNED = 12, 0x101  # an int of an array, and its bits
GUARD_WORDS, EXPECTED = len(GuardRow._fields), GuardRow._fields.index("expected")
ENTRY_WORDS, LATEST = len(Entry._fields), Entry._fields.index("latest")
THREAD_BITS = 48  # of a lock's word. A thread's identity is an address or a small number

read_entry, read_call, read_run, read_guard, read_row, read_test = map(reader, (Entry, Call, Run, GuardRow, Row, Test))
read_sizes, read_source, read_patch = map(reader, (Sizes, Source, Patch))
as_word = c_function("PyLong_AsSsize_t")
get_attribute, get_item, get_length = map(c_function, ("PyObject_GetAttr", "PyDict_GetItem", "PyObject_Size"))
new_int = c_function("PyLong_FromSsize_t")
this_thread = c_function("PyThread_get_thread_ident", llvm_type(np.dtype("long")))
release_gil, take_gil = c_function("PyEval_SaveThread"), c_function("PyEval_RestoreThread")
clear_error, check_signals = c_function("PyErr_Clear"), c_function("PyErr_CheckSignals", I32)
error_occurred, error_matches = c_function("PyErr_Occurred"), c_function("PyErr_ExceptionMatches", I32)
memcmp = c_function("memcmp", I32)


@native
def holds(guards: int, count: int) -> bool:
    """Whether every guard finds what it expects. If not, a lookup may have set an exception."""
    i = 0
    while i < count:
        form, owner, key, expected, position, room = read_guard(guards, i)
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
            words(guards)[GUARD_WORDS * (i - key - 1) + EXPECTED] = words(owner)[0]  # in its `SKIP`
            continue
        elif form == SAME_BYTES:
            found = expected + memcmp(owner, expected, key)
        elif form == SAME_LENGTH:
            found = get_length(owner)
        elif form in (SAME_ITEM, SAME_ENTRY):
            found = get_item(owner, key)
        elif form == SAME_ELEMENTS:
            found = expected + (
                words(owner + HEADER)[0] != key or memcmp(words(owner + HEADER)[1], expected, WORD * key) != 0
            )
        elif form == SAME_KEYS:
            found, words(room)[0] = expected + (words(owner + HEADER)[0] != key), 0
            for j in range(key if found == expected else 0):
                next_entry(owner, room, room + WORD, room + 2 * WORD)
                found += words(room)[1] != words(expected)[j]
        else:
            found = get_attribute(owner, key) if form == SAME_ATTRIBUTE else call_without(owner)
            decref(found)
        if found != expected:
            return False
    return True


@native
def attach_arena(block: int) -> int:
    """Readies the workspace, whose lock the caller holds, for a run of this program. Returns the arena's array."""
    run = read_run(block, 0)
    slots, workspace = words(run.slots), words(run.workspace)
    workspace[NEXT_TASK] = 0
    arena = words(workspace[ARENA])[0]
    if slots[run.arena_slot] != words(arena + HEADER)[DATA]:
        slots[run.arena_slot] = words(arena + HEADER)[DATA]
        move_slots(run.slots, run.placings, run.placing_count)
    return arena


@native
def call_back(function: int, cause: int) -> bool:
    """Hands what stopped the program to Python. If it returns False, an exception is set."""
    number = new_int(cause)
    result = call_with(function, number)
    decref(number)
    decref(result)
    return result != 0


@native
def resized(block: int, arguments: int) -> bool:
    """Whether the table admits the sizes of the objects that matched, and now has them. If not, it may have raised."""
    call = read_call(block, 0)
    run = read_run(call.run, 0)
    sizes = read_sizes(run.sizes, 0)
    for i in range(sizes.symbol_count):
        row, axis = read_source(call.sources, i)
        value = words(arguments)[row]
        words(sizes.wanted)[i] = as_word(value) if axis < 0 else words(words(value + HEADER)[SHAPE])[axis]
    if error_occurred():
        return False
    if memcmp(sizes.wanted, sizes.current, WORD * sizes.symbol_count) == 0:
        return True
    if not call_back(call.on_stop, RESIZING) or memcmp(sizes.wanted, sizes.current, WORD * sizes.symbol_count):
        return False
    for i in range(sizes.patch_count):
        address, number = read_patch(sizes.patches, i)
        words(address)[0] = words(sizes.values)[number]
    words(run.slots)[run.arena_slot] = 0  # so that the temporaries are placed again
    return True


@native
def execute(start: int, block: int, arguments: int, outputs: int) -> bool:
    """Runs on the objects that matched, and puts the results among the outputs. If it fails, an exception is set."""
    entry, call = read_entry(start, 0), read_call(block, 0)
    run = read_run(call.run, 0)
    for i in range(call.argument_count):
        pattern, value = read_pattern(call.arguments, i), words(arguments)[i]
        if pattern.form == SCALAR:
            words(run.slots)[pattern.number] = value + HEADER
        elif pattern.form == ARRAY:
            unlike = words(value + HEADER)[DTYPE] ^ pattern.operand
            if unlike | ~ints(value + HEADER)[FLAGS] & CONTIGUOUS_AND_ALIGNED:
                incref(pattern.operand)
                words(arguments)[i] = plain = invoke(entry.from_array, value, pattern.operand, CONTIGUOUS_AND_ALIGNED)
                decref(value)
                if not plain:
                    return False
            words(run.slots)[pattern.number] = words(words(arguments)[i] + HEADER)[DATA]
    for i in range(call.output_count):
        form, kind, dtype, slot, rank, shape = read_pattern(call.outputs, i)
        if form == ARRAY:
            incref(dtype)
            words(outputs)[i] = array = invoke(entry.new_array, kind, dtype, rank, shape, 0, 0, 0, 0)
            if not array:
                return False
            words(run.slots)[slot] = words(array + HEADER)[DATA]
    if call.stages and not call_back(call.on_stop, STAGING):
        return False
    number = 0
    while True:
        thread = release_gil() if call.releases_gil else 0
        number = invoke(entry.run_rows, call.run, number)
        if thread:
            take_gil(thread)
        if number == run.row_count:
            return True
        if number < 0:
            if not call_back(call.on_stop, ~number):
                return False
            number = ~number + 1
        elif check_signals():
            return False


@native
def acquire(workspace: int, generation: int, on_stop: int) -> bool:
    """Takes the workspace's lock. If it returns False, a Python exception is set.

    One word says both that it is held and by whom, so no thread can see one without the other. A newcomer lets a
    waiting caller go first: otherwise a thread that steps in a loop, and gives up the GIL only while it holds the lock,
    would keep it for ever.
    """
    lock, own = workspace + WORD * LOCK, generation << THREAD_BITS | this_thread() & ((1 << THREAD_BITS) - 1)
    defers = words(workspace)[WAITING] != 0
    while True:
        holder = atomic_read(lock)
        if holder == own:
            return call_back(on_stop, REENTERED)
        if not defers and holder >> THREAD_BITS != generation and atomic_swap_if(lock, holder, own):
            return True
        words(workspace)[WAITING], defers = not defers, False
        if not call_back(on_stop, BUSY):
            return False


def direct(block: int, run_rows: int, addresses: int, count: int) -> int:
    """The entry for native callers, which pass the addresses of the arguments and the results, and need no GIL.

    Returns zero, or one if a Variable is on a GPU, or `~row` of a failed check, with its value in `addresses`.
    """
    call = read_call(block, 0)
    run = read_run(call.run, 0)
    for i in range(call.guard_count):
        if words(read_guard(call.guards, i).owner)[0]:
            return 1
    held = words(run.pool)[GENERATION] << THREAD_BITS
    while atomic_swap(run.workspace + WORD * LOCK, held) == held:
        yield_core()
    attach_arena(call.run)
    for i in range(count):
        words(run.slots)[i] = words(addresses)[i]
    number = 0
    while 0 <= number < run.row_count:
        number = invoke(run_rows, call.run, number)
    if number < 0 and not read_row(run.rows, ~number).kernel:
        test = read_test(read_row(run.rows, ~number).words, 0)
        words(addresses)[0] = words(words(run.slots)[test.value_slot])[0]
    atomic_swap(run.workspace + WORD * LOCK, 0)
    return min(number, 0)


def entry(owner: int, given: int, count: int) -> int:
    start = words(words(owner + TUPLE_ITEMS)[0] + HEADER)[DATA]
    entry = read_entry(start, 0)
    for attempt in range(entry.latest, entry.latest + entry.call_count * (count == 2)):
        number = attempt if attempt < entry.call_count else attempt - entry.call_count
        block = words(start)[ENTRY_WORDS + number]
        call = read_call(block, 0)
        run = read_run(call.run, 0)
        objects = new_tuple(call.argument_count + call.output_count)
        if not objects:
            return 0
        arguments, outputs = objects + TUPLE_ITEMS, objects + TUPLE_ITEMS + WORD * call.argument_count
        for i in range(count):
            words(arguments)[i] = words(given)[i]
            incref(words(given)[i])
        # After a fork the pool is empty, and Python starts it again.
        found = words(run.pool)[SIZE] >= run.threads and matches(call.arguments, call.argument_count, arguments)
        found, output = found and holds(call.guards, call.guard_count), 0
        if found and acquire(run.workspace, words(run.pool)[GENERATION], call.on_stop):
            succeeded = found = not run.sizes or resized(block, arguments)
            arena = attach_arena(call.run)
            incref(arena)  # another thread may replace it with a larger one
            if found:
                words(start)[LATEST] = number
                succeeded = execute(start, block, arguments, outputs)
            atomic_swap(run.workspace + WORD * LOCK, 0)
            decref(arena)
            if succeeded and build(call.outputs, call.output_count, outputs, entry.as_scalar):
                output, words(outputs)[0] = words(outputs)[0], 0
        decref(objects)
        if found or (error_occurred() and not error_matches(entry.exception)):  # such as an interrupt
            return output
        clear_error()
    incref(entry.declined)
    return entry.declined
