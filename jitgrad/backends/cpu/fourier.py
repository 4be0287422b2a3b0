"""Describes a Fourier transform to its kernel, and splits it into tasks.

The kernel copies a group of sequences to scratch memory, one in each lane of a few vectors. There, a pass for each
factor of the length joins short transforms into longer ones, in place.
"""

import itertools
import math

import numpy as np

from jitgrad.backends.cpu import blocks, loader, pool, target, tasks
from jitgrad.backends.cpu.fourier_blocks import Job, Pass
from jitgrad.backends.cpu.fourier_lengths import roots_of_unity, small_factors
from jitgrad.lower.layout import ceiling
from jitgrad.lower.program import Routine

_GROUP_BYTES = 256  # of a row that a group of columns takes at once
_CACHED_BYTES = 24 << 10  # of the first-level cache
_CYCLES_PER_STEP = 2  # for a vector of elements, in a pass or a copy


def _radices(length: int) -> list[int]:
    """Even ones come last, which keeps the middle frequency of real data exactly real."""
    odd = [prime for prime in small_factors(length) if prime > 2]
    fours, twos = divmod((length & -length).bit_length() - 1, 2)
    return odd[::-1] + ([8] + [4] * (fours - 1) if twos and fours else [2] * twos + [4] * fours)


def _table(twiddles: np.ndarray, dtype: np.dtype, kept: blocks.Words) -> int:
    return kept.data(twiddles.view(np.float64).astype(dtype))


def _complex(length: int, dtype: np.dtype, kept: blocks.Words) -> tuple[list[Pass], np.ndarray]:
    """The passes, and where the first wants each element. The early ones finish a cache's worth at a time."""
    passes, places = list[Pass](), np.zeros(1, np.int64)
    for radix in _radices(length):
        span = len(places)
        twiddles = roots_of_unity(np.outer(np.arange(span), np.arange(1, radix)), span * radix)
        code = loader.load("fourier", f"{dtype} {radix} {int(span > 1)}")
        passes.append(Pass(code, 0, length, span, _table(twiddles, dtype, kept)))
        places = np.add.outer(places, span * np.arange(radix)).ravel()
    block = max(
        n for n in [1, length, *(x.span for x in passes)] if n * 2 * target.current().vector_bytes <= _CACHED_BYTES
    )
    early = [x._replace(start=i, stop=i + block) for i in range(0, length, block) for x in passes if x.span < block]
    return early + [x for x in passes if x.span >= block], places


def _steps(routine: Routine, dtype: np.dtype, kept: blocks.Words) -> tuple[list[Pass], np.ndarray, np.ndarray]:
    """The passes, and the vector of scratch memory that holds each element before them, and after them.

    The inverse transform is the forward one with time reversed. A real sequence of even length is a complex one of
    half that length, whose frequencies one more pass mixes in pairs.
    """
    length, options, given = routine.options["length"], routine.options, routine.shapes[0][-2]
    half, odd = divmod(length, 2)
    times = np.arange(length) * (-1 if options["inverse"] else 1) % length
    from_real = len(routine.inputs) == 1 and options["kept"] <= half + 1
    if odd or not (from_real or (options["is_real"] and given <= half + 1)):
        passes, places = _complex(length, dtype, kept)
        return passes, 2 * places[times], 2 * np.arange(length)
    passes, places = _complex(half, dtype, kept)
    frequencies = np.append(np.arange(half) if from_real else places, half)
    twiddles = roots_of_unity(np.arange(half // 2 + 1), length) * (-0.5j if from_real else 0.5j)
    code = loader.load("fourier", f"{dtype} {'from_real' if from_real else 'to_real'}")
    mixing = Pass(code, 1, half // 2 + 1, half, _table(twiddles, dtype, kept), kept.data(frequencies))
    if from_real:
        return [*passes, mixing], 2 * places[times // 2] + times % 2, 2 * frequencies
    return [mixing, *passes], 2 * frequencies, times


def plan(routine: Routine, kept: blocks.Words) -> tasks.Kernel:
    (*batch, given, width), dtype = routine.shapes[0], routine.inputs[0].memory.dtype
    vector_bytes, lanes = target.current().vector_bytes, target.current().lanes(dtype.itemsize)
    matrices, lines = (1, math.prod(batch)) if width == 1 else (math.prod(batch), width)
    passes, entries, exits = _steps(routine, dtype, kept)
    size = int(max(entries.max(), exits.max())) // 2 + 1  # in complex elements
    # A short row reaches past its end, into a spare element. An odd pitch keeps a group apart in the cache.
    tables = [kept.data(vector_bytes * np.append(x, [2 * size] * lanes)) for x in (entries, exits)]
    vectors, pitch = ceiling(lines, lanes), 2 * vector_bytes * (size + 1 | 1)
    group = 1 if width == 1 else min(_GROUP_BYTES // vector_bytes, vectors, blocks.SCRATCH_BYTES // pitch)
    groups, inputs = ceiling(vectors, group), len(routine.inputs)
    clears = given < len(entries) or (inputs == 1 and not (entries % 2).any())
    sizes = inputs, len(routine.written), given, routine.options["kept"], width, lines, group, groups, pitch
    job = Job._make([*sizes, clears, *tables, kept.block(passes), len(passes)])
    operands = [word for x in routine.accesses for word in (x.memory.number, x.itemsize * x.offset)]

    count = matrices * groups
    cycles = _CYCLES_PER_STEP * matrices * vectors * (4 * size + sum(x.stop - x.start for x in passes))
    threads = max(1, min(pool.shared.limit, count, int(math.sqrt(cycles / tasks.CYCLES_PER_THREAD) / 2)))
    shares = min(count, tasks.task_count(cycles, threads))
    boxes: list[tuple[int, ...]] = list(itertools.pairwise(count * i // shares for i in range(shares + 1)))
    code = loader.load("fourier", f"{dtype} {'rows' if width == 1 else 'columns'}")
    return tasks.Kernel(code, [*job, *operands], tasks.Split(boxes, threads, cycles))
