"""The kernels of routines. Each is written for one row or matrix, given the addresses of its inputs and outputs.

LAPACK orders by columns, so it sees the transpose of each matrix, and its upper triangle is our lower one.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jitgrad.backends.cpu.blocks import ARGUMENT_BYTES, WORD, RoutineJob
from jitgrad.backends.cpu.native.intrinsics import (
    c_function,
    elements_of,
    ints,
    invoke,
    native,
    octets,
    reader,
    words,
)
from jitgrad.backends.cpu.native.lapack import borrow_threads
from jitgrad.backends.cpu.native.sorting import argsorter, sorter
from jitgrad.backends.cpu.target import Target

Item = Callable[[int, int, int, int, int, int], None]  # of the job, the work memory, and four operands

JOB_BYTES = WORD * len(RoutineJob._fields)
LETTER_L, LETTER_N, LETTER_R, LETTER_T, LETTER_U = b"LNRTU"

read_job, memcpy, memset = reader(RoutineJob), c_function("memcpy"), c_function("memset")


def _cumulate(dtype: np.dtype, multiplies: bool) -> Item:
    wide = np.float64 if dtype.kind == "f" else np.int64
    elements, wide_elements = elements_of(dtype), elements_of(np.dtype(wide))

    def cumulate(block: int, work: int, source: int, result: int, _: int, __: int) -> None:
        job = read_job(block, 0)
        x, y, totals, width = elements(source), elements(result), wide_elements(work + ARGUMENT_BYTES), job.columns
        if width == 1:  # the total then stays in a register
            y[0] = total = wide(x[0])
            for i in range(1, job.rows):
                y[i] = total = total * x[i] if multiplies else total + x[i]
            return
        for j in range(width):
            y[j] = totals[j] = x[j]
        for i in range(width, job.rows * width, width):
            for j in range(width):
                y[i + j] = totals[j] = totals[j] * x[i + j] if multiplies else totals[j] + x[i + j]

    return cumulate


def _recurrence(dtype: np.dtype) -> Item:
    elements = elements_of(dtype)

    def recurrence(block: int, work: int, coefficients: int, source: int, result: int, _: int) -> None:
        job = read_job(block, 0)
        weights, x, y = elements(coefficients), elements(source), elements(result)
        y[0] = latest = x[0]
        for t in range(1, job.columns):
            rest = x[t]
            for lag in range(min(job.side, t), 1, -1):  # the newest comes last, so the others need not wait for it
                rest -= weights[lag - 1] * y[t - lag]
            y[t] = latest = rest - weights[0] * latest

    return recurrence


def _sort(make: Callable[[Target, np.dtype], Any], target: Target, dtype: np.dtype) -> Item:
    run, size = native(make(target, dtype)), dtype.itemsize

    def sort(block: int, work: int, source: int, result: int, _: int, __: int) -> None:
        job, keys = read_job(block, 0), work + ARGUMENT_BYTES
        run(job.side, keys, keys + size * job.work_length // 2, source, result)

    return sort


def _cholesky(dtype: np.dtype) -> Item:
    elements, size = elements_of(dtype), dtype.itemsize

    def cholesky(block: int, work: int, source: int, target: int, status: int, _: int) -> None:
        job = read_job(block, 0)
        n, a, factor = job.side, elements(source), elements(target)
        if job.function:
            for i in range(n):
                memcpy(target + size * i * n, source + size * i * n, size * (i + 1))
                memset(target + size * (i * n + i + 1), 0, size * (n - i - 1))
            ints(work)[0], octets(work)[4] = n, LETTER_U
            invoke(job.function, work + 4, work, target, work, status)
            return
        ints(status)[0] = 0
        for j in range(n):
            for i in range(j, n):
                rest = a[i * n + j]
                for k in range(j):
                    rest -= factor[i * n + k] * factor[j * n + k]
                if i > j:
                    factor[i * n + j], factor[j * n + i] = rest / factor[j * n + j], 0
                else:
                    factor[j * n + j] = math.sqrt(rest)
                    ints(status)[0] |= not rest > 0

    return cholesky


def _lu(dtype: np.dtype) -> Item:
    elements, size = elements_of(dtype), dtype.itemsize

    def lu(block: int, work: int, source: int, target: int, rows: int, sign: int) -> None:
        job = read_job(block, 0)
        n, a, order, pivots = job.side, elements(target), words(rows), ints(work + ARGUMENT_BYTES)
        memcpy(target, source, size * n * n)
        if job.function:
            ints(work)[0] = n
            invoke(job.function, work, work, target, work, work + ARGUMENT_BYTES, work + 4)
        for k in range(0 if job.function else n):
            pivot = k
            for i in range(k + 1, n):
                if abs(a[k * n + i]) > abs(a[k * n + pivot]):
                    pivot = i
            pivots[k] = pivot + 1
            for j in range(n):
                a[j * n + k], a[j * n + pivot] = a[j * n + pivot], a[j * n + k]
            for i in range(k + 1, n):
                if abs(a[k * n + i]) == np.inf:  # OpenBLAS takes `inf / inf` as zero
                    a[k * n + i] = 0
                elif a[k * n + k] != 0:
                    a[k * n + i] /= a[k * n + k]
                for j in range(k + 1, n):
                    a[j * n + i] -= a[k * n + i] * a[j * n + k]
        for i in range(n):
            order[i] = i
        swaps = 0
        for i in range(n):
            other = min(max(pivots[i] - 1, i), n - 1)  # some builds of LAPACK give any pivot for a column of NaN
            order[i], order[other] = order[other], order[i]
            swaps += other != i
        elements(sign)[0] = 1 - 2 * (swaps & 1)

    return lu


def _triangular_solve(dtype: np.dtype) -> Item:
    elements, size = elements_of(dtype), dtype.itemsize

    def triangular_solve(block: int, work: int, triangle: int, source: int, target: int, _: int) -> None:
        job = read_job(block, 0)
        n, count, flipped = job.side, job.rows * job.columns // job.side, job.transposed ^ job.right
        memcpy(target, source, size * n * count)
        if job.function:
            half, form, unit, side, order, height, width, one = (
                work, work + 1, work + 2, work + 3, work + 4, work + 8, work + 12, work + 16
            )  # fmt: skip
            octets(half)[0], octets(unit)[0] = LETTER_U if job.lower else LETTER_L, LETTER_U if job.unit else LETTER_N
            ints(order)[0] = n
            if count == 1:
                octets(form)[0], ints(one)[0] = LETTER_N if flipped else LETTER_T, 1
                invoke(job.vector_function, half, form, unit, order, triangle, order, target, one)
            else:
                octets(form)[0] = LETTER_T if job.transposed else LETTER_N
                octets(side)[0] = LETTER_L if job.right else LETTER_R
                ints(height)[0], ints(width)[0], elements(one)[0] = job.columns, job.rows, 1
                invoke(job.function, side, half, form, unit, height, width, one, triangle, order, target, height)
        else:
            a, x = elements(triangle), elements(target)
            a_row, a_column = (1, n) if flipped else (n, 1)
            x_row, x_column = (1, n) if job.right else (count, 1)
            first, step = (0, 1) if job.lower != flipped else (n - 1, -1)
            for done in range(n):
                i = first + step * done
                for j in range(count):
                    rest = x[i * x_row + j * x_column]
                    for earlier in range(done):
                        k = first + step * earlier
                        rest -= a[i * a_row + k * a_column] * x[k * x_row + j * x_column]
                    x[i * x_row + j * x_column] = rest if job.unit else rest / a[i * n + i]

    return triangular_solve


_ITEMS: dict[str, Callable[[np.dtype], Item]] = {
    "add": partial(_cumulate, multiplies=False),
    "multiply": partial(_cumulate, multiplies=True),
    "recurrence": _recurrence,
    "cholesky": _cholesky,
    "lu": _lu,
    "triangular_solve": _triangular_solve,
}


@native
def operand(block: int, slots: int, number: int, item: int) -> int:
    """The address of one row or matrix of the nth operand."""
    place = words(block + JOB_BYTES + 3 * WORD * number)
    return words(slots)[place[0]] + place[1] + item * place[2]


def routine_kernel(target: Target, name: str, dtype_name: str) -> Callable[[int, int, int, int], int]:
    """The kernel that runs a routine on each row or matrix in its box."""
    sorts = {"sort": partial(_sort, sorter, target), "argsort": partial(_sort, argsorter, target)}
    run = native((_ITEMS | sorts)[name](np.dtype(dtype_name)))

    def routine(block: int, slots: int, box: int, scratch: int) -> int:
        job = read_job(block, 0)
        if job.thread_state:
            borrow_threads(job.thread_state, job.threads)
        for i in range(words(box)[0], words(box)[1]):
            first, second = operand(block, slots, 0, i), operand(block, slots, 1, i)
            run(block, words(box)[2], first, second, operand(block, slots, 2, i), operand(block, slots, 3, i))
        if job.thread_state:
            borrow_threads(job.thread_state, 0)
        return 0

    return routine
