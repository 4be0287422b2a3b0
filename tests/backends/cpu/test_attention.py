"""The kernels of attention on other processors, at the edges of their arrays, and on any number of threads."""

import itertools
import re

import llvmlite.binding as llvm
import numpy as np
import pytest
from backends.cpu.test_targets import NEON, VECTOR_FMA, assembly, fenced
from backends.isolation import isolated
from oracles import assert_same, normal

import jitgrad as jg
from jitgrad import nn, random
from jitgrad.backends.cpu import attention, pool, target, workspace


def both_passes(q, k, v, dout, mask=None, **options):
    out, pull = jg.vjp(lambda *x: nn.attention(*x, mask, **options), q, k, v)
    return out, pull(dout)


def arrays(heads, queries, keys, features, values, dtype=np.float32):
    sides = (queries, features), (keys, features), (keys, values), (queries, values)
    return [normal(heads, *side, dtype=dtype, seed=i) for i, side in enumerate(sides)]


def exercise(vector_bytes, dtype):
    assert target.current().vector_bytes == vector_bytes
    workspace.aligned_empty = attention.aligned_empty = lambda shape, dtype: fenced(np.zeros(shape, dtype), "end")
    shapes = [(2, 2, 3, 1, 1), (1, 17, 15, 17, 3), (2, 67, 130, 5, 33), (1, 131, 65, 16, 64), (1, 66, 35, 900, 1101)]
    for sizes, side, causal in itertools.product(shapes, ("start", "end"), (False, True)):
        args, found = [fenced(x, side) for x in (*arrays(*sizes, dtype), normal(*sizes[1:3]) > -1)], []
        for backend in ("cpu", "numpy"):
            random.seed(0)
            found.append(jg.jit(both_passes, backend)(*args, causal=causal, dropout_p=np.float32(0.2)))
        assert_same(*found, 300 * np.finfo(dtype).eps)


def test_the_kernels_stay_inside_their_arrays():
    isolated(exercise, target.current().vector_bytes, "float32")


@pytest.mark.parametrize(
    ("cpu", "needs", "vector_bytes", "dtype"), [("haswell", "avx2", 32, "float32"), ("x86-64", "sse2", 16, "float64")]
)
def test_a_narrower_target_is_right_and_stays_inside_its_arrays(cpu, needs, vector_bytes, dtype):
    if not llvm.get_host_cpu_features().get(needs):
        pytest.skip(f"this processor has no {needs}")
    isolated(exercise, vector_bytes, dtype, NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES="")


@pytest.mark.parametrize("names", ["product", "q k v out statistics", "q k v mask out statistics dout dq dk dv"])
def test_the_kernels_are_vectorised_for_arm(names):
    detail = " ".join(f"{name}:{'bool' if name == 'mask' else 'float32'}" for name in names.split())
    assert re.search(VECTOR_FMA[NEON], assembly(NEON, "attention", detail))


def compare_thread_counts():
    for sizes, causal in itertools.product(
        [(1, 700, 650, 8, 8), (3, 130, 1100, 9, 4), (7, 64, 64, 8, 8)], (False, True)
    ):
        found = []
        for pool.shared.limit in (1, 2, 5):
            found.append(jg.jit(both_passes)(*arrays(*sizes), causal=causal))
        np.testing.assert_equal(found[1:], found[:1] * 2)


def test_results_do_not_depend_on_the_number_of_threads():
    isolated(compare_thread_counts, JITGRAD_NUM_THREADS=5)


@pytest.mark.parametrize("causal", [False, True])
def test_a_hidden_block_is_never_read(causal):
    q, k, v, dout = arrays(1, 64, 200, 4, 4)
    v[:, 64:] = np.nan
    out, gradients = jg.jit(both_passes)(q, k, v, dout, None if causal else np.arange(200) < 50, causal=causal)
    assert all(np.isfinite(x).all() for x in (out, *gradients))
