"""Gives each instruction that computes its code, its words and its tasks."""

import numpy as np

from jitgrad.backends.cpu import (
    attention,
    blocks,
    fourier,
    lapack,
    loader,
    pool,
    routines,
    source,
    sparse,
    target,
    tuning,
    winograd,
)
from jitgrad.backends.cpu.form import Form, form_of
from jitgrad.backends.cpu.tasks import Kernel, Split, Splitter
from jitgrad.graph.attention import OUTPUTS as ATTENTION
from jitgrad.graph.symbolic import derived, has_symbols
from jitgrad.lower.program import Access, Fold, Fused, Matmul, Program, Routine, kernel_of

# Routines with a module of their own, here and under `native`.
OWN_MODULES = {**dict.fromkeys(ATTENTION, attention), "fourier": fourier, "eigh": lapack, "lapack": lapack}
OWN_MODULES |= dict.fromkeys(("sparse_product", "sampled_product"), sparse)
OWN_MODULES |= dict.fromkeys(("winograd", "winograd_transform"), winograd)


def takes_symbols(routine: Routine) -> bool:
    """Whether its planner can work on expressions. Any other routine is planned again for each size."""
    if routine.name in ATTENTION:
        return not has_symbols([shape[-1] for shape in routine.shapes[:3]])
    return routine.name in ("cumulate", "sort", "argsort")


def plan_routine(routine: Routine, kept: blocks.Words) -> Kernel:
    return OWN_MODULES.get(routine.name, routines).plan(routine, kept)


def epilogue_of(matmul: Matmul, width: int) -> tuple[Access, Form]:
    """How the epilogue reads a tile of this width, and the form of its kernel."""
    tile = Access(None, 0, (0,) * (len(matmul.a.strides) - 2) + (width, 1))
    return tile, form_of(matmul.epilogue, target.current(), tile)


def _matrix(access: Access) -> list[int]:
    """The slot, and then in bytes the offset and the last two strides."""
    return [access.memory.number, *(access.itemsize * n for n in (access.offset, *access.strides[-2:]))]


def _offsets(itemsize: int, *fold: int) -> np.ndarray:
    """In bytes, given the lengths of a fold and then its strides."""
    return itemsize * Fold(fold[: len(fold) // 2], fold[len(fold) // 2 :]).positions()


def _streams(matmul: Matmul) -> list[blocks.Stream]:
    """The operands of the epilogue that span a product with no batch axes."""
    operands = dict.fromkeys(matmul.epilogue.operands) if len(matmul.epilogue.kept) == 2 else ()
    return [blocks.Stream(*_matrix(x)) for x in operands if x.buffer and all(x.strides)]


class Planner:
    """Takes a program's instructions in order, as the way that each is split bears on the next."""

    def __init__(self, program: Program, kept: blocks.Words) -> None:
        self._kept, self._splitter = kept, Splitter(kept.at_hand(program), target.current(), pool.shared.limit)

    def plan(self, instruction: Fused | Matmul | Routine) -> Kernel:
        if isinstance(instruction, Routine):
            return plan_routine(instruction, self._kept)
        return self._matmul(instruction) if isinstance(instruction, Matmul) else self._fused(instruction)

    def _code(self, form: Form) -> int:
        return loader.load("fused", source.source_of(form))

    def _split(self, instruction: Fused | Matmul, form: Form) -> Split:
        return self._splitter.split(self._kept.at_hand(instruction), form, kernel_of(instruction).kept)

    def _fused(self, fused: Fused) -> Kernel:
        form = form_of(fused, target.current())
        return Kernel(self._code(form), source.words_of(fused), self._split(fused, form))

    def _matmul(self, matmul: Matmul) -> Kernel:
        kept, size, blocking = self._kept, matmul.dtype.itemsize, tuning.blocking(matmul, target.current())
        a, b, streams = _matrix(matmul.a), _matrix(matmul.b), _streams(matmul)
        if matmul.gathered:
            a[2:] = (kept.data(derived(_offsets, size, *fold.lengths, *fold.strides)) for fold in matmul.gathered)
        tile, form = epilogue_of(matmul, blocking.column_block)
        epilogue = self._code(form), kept.block(source.words_of(matmul.epilogue, tile))
        batch = list(zip(matmul.a.strides[:-2], matmul.b.strides[:-2]))
        words = [*a, *b, len(batch), matmul.depth, *blocking, kept.block(streams), len(streams), *epilogue]
        words = [*blocks.Product._make(words), *(size * stride for pair in batch for stride in pair)]
        code = loader.load("matmul", f"{matmul.dtype} {tuning.variant(matmul, target.current())}")
        return Kernel(code, words, self._split(matmul, form))
