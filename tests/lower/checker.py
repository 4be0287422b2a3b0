"""Checks what every Program promises its backend, by following each element of each buffer."""

import itertools

import numpy as np

from jitgrad.lower.program import Buffer, Check, Fused, Matmul, Routine, kernel_of


def positions(access, shape):
    steps = (i * stride for i, stride in zip(np.indices(shape, sparse=True), access.strides, strict=True))
    return np.broadcast_to(access.offset + sum(steps), shape)


def shifts(fused, step):
    """All that an index can add to a position. It is clipped, and then multiplied by a stride."""
    scaled = fused.steps[step.args[-1]]
    capped = fused.steps[scaled.args[0]]
    floored = fused.steps[capped.args[0]]
    assert (floored.op, capped.op, scaled.op) == ("maximum", "minimum", "multiply")
    low, high, stride = (fused.constants[fused.steps[x.args[1]].operand] for x in (floored, capped, scaled))
    return np.arange(low, high + 1) * stride


def touches(instruction):
    """An (op, access, positions) for each access to memory."""
    if isinstance(instruction, Check):
        return [("load", access, np.array(access.offset)) for access in instruction.accesses]
    if isinstance(instruction, Routine):
        reads = [("factor", x, positions(x, shape)) for x, shape in zip(instruction.inputs, instruction.shapes)]
        writes = [("store", x, positions(x, shape)) for x, shape in zip(instruction.outputs, instruction.made)]
        return [touch for touch in reads + writes if touch[2].size]
    if isinstance(instruction, Matmul):
        *batch, rows, columns = instruction.epilogue.kept
        sides = (instruction.a, (rows, instruction.depth)), (instruction.b, (instruction.depth, columns))
        left, right = (positions(x, (*batch, *shape)) for x, shape in sides)
        if instruction.gathered:
            left = left + np.add.outer(*(fold.positions() for fold in instruction.gathered))
        return [("factor", instruction.a, left), ("factor", instruction.b, right), *touches(instruction.epilogue)]
    found = []
    for step in instruction.steps:
        if step.op in ("load", "store", "gather", "scatter", "put"):
            access = instruction.operands[step.operand]
            at = positions(access, instruction.kept + instruction.reduced)
            assert access.buffer.dtype == step.dtype
            if step.op in ("gather", "scatter", "put"):
                at = np.unique(at)[:, None] + shifts(instruction, step)
            found.append((step.op, access, at))
    return found


def check_memory(program):
    ready = {x: np.full(x.shape, x.kind not in ("result", "temporary")).ravel() for x in program.buffers}
    for number, instruction in enumerate(program.instructions):
        touched = touches(instruction)
        stores = [(access, at) for op, access, at in touched if op == "store"]
        for op, access, at in touched:
            where = op, access, number, program
            assert at.min() >= 0 and at.max() < ready[access.buffer].size, f"outside its buffer: {where}"
            assert op == "store" or ready[access.buffer][at].all(), f"read before it is written: {where}"
            for store, written in stores:
                if store.buffer is access.buffer and not (op in ("load", "store") and access == store):
                    assert not np.intersect1d(at, written).size, f"races with a store: {where}"
        for op, access, at in touched:
            if op == "store":
                ready[access.buffer][at] = True
    assert all(ready[result].all() for result in program.of_kind("result")), f"a result is not filled: {program}"


def check_arena(program):
    uses = {}
    for number, instruction in enumerate(program.instructions):
        for access in instruction.accesses:
            if access.buffer and access.buffer.kind == "temporary":
                uses.setdefault(access.buffer, []).append(number)
    assert all(x.offset >= 0 and x.offset + x.nbytes <= program.arena_bytes for x in uses)
    for a, b in itertools.combinations(uses, 2):
        if uses[a][0] <= uses[b][-1] and uses[b][0] <= uses[a][-1]:
            assert a.offset + a.nbytes <= b.offset or b.offset + b.nbytes <= a.offset, f"{a} overlaps {b}: {program}"


def is_whole(kernel, buffer):
    return 4 * kernel.size > np.prod(buffer.shape)


def check_state(program):
    """Only what is written in small parts may be used again, and only what an undo log holds may precede a check."""
    changed, replaced = set(), set()
    logs = program.undo.logs if program.undo else []
    undone = {x for log in logs for x in vars(log).values() if isinstance(x, Buffer)}
    for number, instruction in enumerate(program.instructions):
        if isinstance(instruction, Check):
            assert number < program.commit and changed <= undone, f"a Variable changes before a check: {program}"
            assert all(access.buffer.kind == "temporary" for access in instruction.accesses)
        assert not replaced & {x.buffer for x in instruction.accesses}, f"a changed Variable is used again: {program}"
        assert all(buffer.kind not in ("argument", "captured") for buffer in instruction.written)
        changed |= {buffer for buffer in instruction.written if buffer.kind == "variable"}
        if isinstance(instruction, Fused | Matmul):
            replaced |= {
                x for x in changed - undone if x in instruction.written and is_whole(kernel_of(instruction), x)
            }


def checked(program):
    assert [buffer.number for buffer in program.buffers] == list(range(len(program.buffers)))
    check_memory(program)
    check_arena(program)
    check_state(program)
    return program
