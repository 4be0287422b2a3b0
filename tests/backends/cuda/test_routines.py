"""The kernels of scans and sorts, with no GPU."""

import numpy as np
import pytest
from isolation import simulated
from oracles import assert_same, normal

import jitgrad as jg

pytest.importorskip("numba_cuda")


def simulate():
    from jitgrad.backends.cuda import routines

    routines.LONGEST_WALK = 8  # so that a short row has parts, and parts of parts

    def function(x, counts):
        scans = np.cumsum(x[:1]), np.cumprod(counts, 1), np.cumsum(counts, 0)
        return *scans, np.argsort(x, stable=True), np.argsort(counts, stable=True), np.sort(x)

    x = np.round(normal(2, 70, dtype=np.float32) * 2)
    x[1, ::9] = np.nan
    args = x, np.arange(21).reshape(3, 7) % 4 + 1
    assert_same(jg.jit(function, "cuda")(*args), function(*args))


def test_scans_and_sorts_match_numpy_under_the_simulator():
    simulated(simulate)


@pytest.mark.parametrize(
    ("recipe", "words"),
    [
        ("scan('add', 'float32', 'float64')", 9),
        ("scan('multiply', 'int64', 'int64')", 9),
        ("sort('float64')", 8),
        ("fold('float32')", 8),
        ("repair('float32')", 5),
        ("poison('float32')", 5),
        ("permutation('float32')", 5),
    ],
)
def test_kernels_assemble_and_keep_to_registers(recipe, words):
    from jitgrad.backends.cuda import routines
    from jitgrad.backends.cuda.native import compiler

    kernel = routines.launch(recipe, 1, *[0] * words).kernel
    assert " 0 bytes stack frame" in compiler.assemble(compiler.ptx(kernel, (9, 0)), (9, 0))[1]
