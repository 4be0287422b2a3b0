"""Writes the source of a fused kernel, and the block of words that it reads.

The source holds no sizes. It depends on the steps, the number of axes, the axis that vectors run along, and whether
each operand is adjacent in memory along that axis, repeated, or neither.
"""

import functools
from typing import NamedTuple

import numpy as np

from jitgrad.backends.cpu.target import Target
from jitgrad.backends.passes import Writer, expression, plan_passes
from jitgrad.lower.program import STORES, Access, Fused, Step

COLUMN_VECTORS = 2  # walked down wide columns together, which hides the latency of their totals


class Form(NamedTuple):
    steps: tuple[Step, ...]
    kept_rank: int
    rank: int
    chunked_axis: int
    vector_axis: int
    lanes: int
    spacings: tuple[str, ...]


def vector_axis(fused: Fused) -> int:
    """The last kept axis or the last reduced one, whichever has more operands adjacent along it."""
    last_kept = len(fused.kept) - 1
    if not fused.reduced or any(step.op == "scatter" for step in fused.steps):
        return last_kept  # a scatter's lanes must not collide
    if fused.kept[-1] == 1:
        return last_kept + len(fused.reduced)
    moving = [fused.operands[step.operand] for step in fused.steps if step.inner and step.operand >= 0]
    axes = (last_kept + len(fused.reduced), last_kept)
    return min(axes, key=lambda axis: sum(x.strides[axis] not in (0, 1) for x in moving))


def form_of(fused: Fused, target: Target, tile: Access | None = None) -> Form:
    axis, shape = vector_axis(fused), fused.kept + fused.reduced
    dtypes = {step.dtype for step in fused.steps}
    itemsize = 8 if "float64" in dtypes or ("int64" in dtypes and "float32" not in dtypes) else 4
    operands = [*fused.operands, tile] if tile else fused.operands
    spacings = tuple({0: "repeated", 1: "adjacent"}.get(x.strides[axis], "spread") for x in operands)
    lanes = 1 if shape[axis] == 1 else target.lanes(itemsize)
    if (
        fused.reduced
        and axis < len(fused.kept)
        and "spread" not in spacings
        and shape[axis] >= 4 * COLUMN_VECTORS * lanes
    ):
        lanes *= COLUMN_VECTORS
    chunked_axis = len(fused.kept) + fused.chunked_axis if fused.chunk else -1
    return Form(fused.steps, len(fused.kept), len(shape), chunked_axis, axis, lanes, spacings)


def words_of(fused: Fused, tile: Access | None = None) -> list[int]:
    """In the order that the source asks for them: operands, constants, then the bounds of the reduced axes."""
    words = []
    for buffer, offset, strides in [*fused.operands, tile] if tile else fused.operands:
        words += [buffer.number if buffer else 0, offset, *strides]
    words += [int(np.frombuffer(value.tobytes().ljust(8, b"\0"), np.int64)[0]) for value in fused.constants]
    return [*words, *fused.reduced, fused.chunk]


def _statement(steps: tuple[Step, ...], i: int, kept: str, every: str) -> str:
    step = steps[i]
    args = [f"v{arg}" for arg in step.args]
    at = every if step.inner else kept
    if step.op == "product":
        return f"v{i} = tile.load({at})"
    if step.operand < 0:
        value = expression(step.op, *args)
        return f"v{i} = cast({value}, {step.dtype!r})" if step.op == "copy" else f"v{i} = {value}"
    call = f"x{step.operand}.{step.op}({', '.join([*args, at])})"
    return call if step.op in STORES else f"v{i} = {call}"


@functools.lru_cache(maxsize=4096)
def source_of(form: Form) -> str:
    steps, write = form.steps, Writer()
    kept, every = (", ".join(f"i{axis}" for axis in range(rank)) for rank in (form.kept_rank, form.rank))

    def loops(axes: range) -> list[str]:
        walk = {form.vector_axis: f"vectors({{}}, lanes={form.lanes})"} if form.lanes > 1 else {}
        return [f"for i{axis} in {walk.get(axis, 'each({})').format(f'axis{axis}')}" for axis in axes]

    def statements(numbers: list[int]) -> None:
        write(*(_statement(steps, i, kept, every) for i in numbers if steps[i].op != "constant"))

    with write.block("def kernel(frame)"):
        for step in steps:
            if step.operand >= 0 and step.op != "constant":
                kind = "positions" if step.op == "iota" else "operand"
                write(f"x{step.operand} = frame.{kind}({step.dtype!r}, {form.rank}, {form.spacings[step.operand]!r})")
        write(*(f"tile = frame.tile({step.dtype!r}, {form.rank})" for step in steps if step.op == "product"))
        write(*(f"v{i} = frame.constant({step.dtype!r})" for i, step in enumerate(steps) if step.op == "constant"))
        for axis in range(form.rank):
            write(f"axis{axis} = frame.kept({axis})" if axis < form.kept_rank else f"axis{axis} = frame.reduced()")
        if form.chunked_axis >= 0:
            write(f"whole, chunk = axis{form.chunked_axis}, frame.word()")
        with write.block(*loops(range(form.kept_rank))):
            if form.chunked_axis >= 0:
                write(f"axis{form.chunked_axis} = part(whole, i0, chunk)")
            for before, loop, reductions in plan_passes(steps):
                statements(before)
                write(*(f"r{i} = Total({steps[i].op!r}, {steps[i].dtype!r}, {form.lanes})" for i in reductions))
                if loop or reductions:
                    with write.block(*loops(range(form.kept_rank, form.rank))):
                        statements(loop)
                        write(*(f"r{i}.include(v{steps[i].args[0]}, i{form.rank - 1})" for i in reductions))
                finish = "across_lanes" if form.vector_axis >= form.kept_rank else "by_lane"
                write(*(f"v{i} = r{i}.{finish}()" for i in reductions))
    return str(write)
