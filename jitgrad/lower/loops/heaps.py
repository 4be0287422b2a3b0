"""Gives the stacks of an `adjoint` node their heap: the backend's own, or else one that the host keeps."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jitgrad.errors import Line
from jitgrad.graph import build
from jitgrad.graph.primitives.routines import HostFunction
from jitgrad.graph.primitives.stacks import Heap
from jitgrad.lower.program import Buffer, Fused, Instruction, Routine, Step, whole
from jitgrad.lower.tuning import Tuning

STACK_ROUTINES = ("clear", "push", "pop")  # their option `heap` tells which belong together


def _on_host(routine: Routine, heap: Heap, due: Buffer) -> Routine:
    count = len(routine.inputs)

    def run(*arrays: np.ndarray) -> None:
        for output, value in zip(arrays[count:], getattr(heap, routine.name)(*arrays[:count])):
            output[...] = value

    function = HostFunction(
        routine.name, run, tuple((shape, x.dtype) for shape, x in zip(routine.made, routine.written))
    )
    inputs, shapes = [whole(due), *routine.inputs], [(), *routine.shapes]
    return replace(routine, name="host", inputs=inputs, shapes=shapes, options={"function": function})


def with_heap(body: Sequence[Instruction], tuning: Tuning, line: Line | None) -> list[Instruction]:
    """The instructions, after one that empties the heap. Those of an inner `adjoint` node have theirs already."""
    heap, due = Heap(), Buffer(-1, "temporary", (), build.BOOL)
    found = [Routine("clear", [], [], [], [], {}, line), *body]
    for i, x in enumerate(found):
        if isinstance(x, Routine) and x.name in STACK_ROUTINES and not x.options:
            found[i] = replace(x, options={"heap": heap}) if tuning.has_heaps else _on_host(x, heap, due)
    steps = Step("constant", "bool", (), 0), Step("store", "bool", (0,), 0)
    return (
        found
        if tuning.has_heaps
        else [Fused(steps, [whole(due)._replace(strides=(0,))], [np.True_], (1,), line=line), *found]
    )
