"""Describes a Fourier transform to its kernel, and splits it into tasks.

The kernel copies a group of sequences to scratch memory, one in each lane of a few vectors. There, a pass for each
factor of the length joins short transforms into longer ones, in place.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from jitgrad.backends.cpu import blocks, loader, pool, target, tasks
from jitgrad.backends.cpu.fourier_lengths import roots_of_unity, small_factors
from jitgrad.lower.layout import ceiling
from jitgrad.lower.program import Routine

_GROUP_BYTES = 256  # of a row that a group of columns takes at once
_CYCLES_PER_STEP = 2  # for a vector of elements, in a pass or a copy


class Job(NamedTuple):
    """The kernel's words. They go on with the slot and byte offset of each input and output."""

    inputs: int
    outputs: int
    inverse: int
    length: int
    given: int  # elements of each sequence in the inputs
    kept: int  # and in the outputs
    width: int  # the distance between them
    lines: int  # sequences in each matrix, or in all if they are rows
    group: int  # vectors of sequences
    groups: int  # in each matrix
    pitch: int  # the bytes of scratch memory for one vector of sequences
    places: int  # the address of each element's byte offset in that memory
    passes: int
    pass_count: int


class Pass(NamedTuple):
    code: int
    span: int  # the length of the transforms that it joins
    length: int
    twiddles: int


def _radices(length: int) -> list[int]:
    """Even ones come last, which keeps the highest frequency of real data exactly real."""
    odd = [prime for prime in small_factors(length) if prime > 2]
    fours, twos = divmod((length & -length).bit_length() - 1, 2)
    return odd[::-1] + ([8] + [4] * (fours - 1) if twos and fours else [2] * twos + [4] * fours)


def _passes(length: int, dtype: np.dtype, kept: blocks.Words) -> tuple[list[Pass], np.ndarray]:
    """The passes, and where the first wants each element."""
    passes, places = [], np.zeros(1, np.int64)
    for radix in _radices(length):
        span = len(places)
        twiddles = roots_of_unity(np.outer(np.arange(span), np.arange(1, radix)), span * radix)
        code = loader.load("fourier", f"{dtype} {radix} {int(span > 1)}")
        passes.append(Pass(code, span, length, kept.data(twiddles.view(np.float64).astype(dtype))))
        places = np.add.outer(places, span * np.arange(radix)).ravel()
    return passes, places


def plan(routine: Routine, kept: blocks.Words) -> tasks.Kernel:
    (*batch, given, width), options, dtype = routine.shapes[0], routine.options, routine.inputs[0].memory.dtype
    length, vector_bytes, lanes = (
        options["length"],
        target.current().vector_bytes,
        target.current().lanes(dtype.itemsize),
    )
    matrices, lines = (1, math.prod(batch)) if width == 1 else (math.prod(batch), width)
    passes, places = _passes(length, dtype, kept)
    # The last vector of a row may reach past its end, into spare places.
    places, pitch = (
        2 * vector_bytes * np.append(places, length + np.arange(lanes)),
        2 * vector_bytes * (length + lanes + 1),
    )
    vectors = ceiling(lines, lanes)
    group = 1 if width == 1 else min(_GROUP_BYTES // vector_bytes, vectors, blocks.SCRATCH_BYTES // pitch)
    groups = ceiling(vectors, group)
    job = Job(
        *(len(routine.inputs), len(routine.written), options["inverse"], length, given, options["kept"], width, lines),
        *(group, groups, pitch, kept.data(places), kept.block(passes), len(passes)),
    )
    operands = [word for x in routine.accesses for word in (x.memory.number, x.itemsize * x.offset)]

    count, cycles = matrices * groups, _CYCLES_PER_STEP * matrices * vectors * length * (len(passes) + 4)
    threads = max(1, min(pool.shared.limit, count, int(math.sqrt(cycles / tasks.CYCLES_PER_THREAD) / 2)))
    shares = min(count, tasks.task_count(cycles, threads))
    boxes: list[tuple[int, ...]] = list(itertools.pairwise(count * i // shares for i in range(shares + 1)))
    code = loader.load("fourier", f"{dtype} {'rows' if width == 1 else 'columns'}")
    return tasks.Kernel(code, [*job, *operands], tasks.Split(boxes, threads, cycles))
