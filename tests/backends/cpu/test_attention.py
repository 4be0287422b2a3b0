"""The kernels of attention on other processors, and on any number of threads."""

import itertools
import re

import numpy as np
import pytest
from backends.cpu.test_targets import NEON, VECTOR_FMA, assembly
from isolation import isolated
from oracles import normal

import jitgrad as jg
from jitgrad import nn
from jitgrad.backends.cpu import pool


def both_passes(q, k, v, dout, mask=None, **options):
    out, pull = jg.vjp(lambda *x: nn.attention(*x, mask, **options), q, k, v)
    return out, pull(dout)


def arrays(heads, queries, keys, features, values, dtype=np.float32):
    sides = (queries, features), (keys, features), (keys, values), (queries, values)
    return [normal(heads, *side, dtype=dtype, seed=i) for i, side in enumerate(sides)]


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
