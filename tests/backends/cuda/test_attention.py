"""The kernels of attention, with no GPU."""

import numpy as np
import pytest
from isolation import simulated
from oracles import assert_same, normal

import jitgrad as jg
from jitgrad import nn, random

pytest.importorskip("numba_cuda")

BAND = abs(np.arange(35)[:, None] - np.arange(19) - 5) < 4
CASES = {
    "causal heads": (np.float32, (1, 18, 2, 3), (1, 21, 2, 3), 5, None, {"causal": True}),
    "hidden tiles": (np.float64, (35, 1, 2), (19, 1, 2), 2, BAND, {}),
    "wide with dropout": (np.float32, (3, 1, 34), (5, 1, 34), 33, normal(5), {"dropout_p": 0.3}),
}


def simulate(case):
    from jitgrad.backends.cuda import attention

    attention.THREADS_ACROSS = {"float32": 4, "float64": 4}  # so that a short sequence has several tiles
    dtype, queries, keys, values, mask, options = CASES[case]

    def function(q, k, v, dout, mask):
        out, pull = jg.vjp(lambda *x: nn.attention(*(y.swapaxes(-3, -2) for y in x), mask, **options), q, k, v)
        return out, pull(dout.swapaxes(-3, -2))

    shapes = queries, keys, (*keys[:-1], values), (*queries[:-1], values)
    args, found = [normal(*shape, dtype=dtype, seed=i) for i, shape in enumerate(shapes)], []
    for backend in ("cuda", "numpy"):
        random.seed(0)
        found.append(jg.jit(function, backend)(*args, mask))
    assert_same(*found, 100 * np.finfo(dtype).eps)


@pytest.mark.parametrize("case", CASES)
def test_both_passes_match_numpy_under_the_simulator(case):
    simulated(simulate, case)


@pytest.mark.parametrize(
    ("role", "dtype", "features", "others"),
    [
        ("out", "float32", 128, {"mask": "bool"}),
        ("dq", "float64", 16, {"mask": "float64"}),
        ("dk", "float32", 64, {"query_bits": "uint32", "key_bits": "uint32", "rate": "float32"}),
    ],
)
@pytest.mark.slow
def test_kernels_assemble_and_keep_to_registers(role, dtype, features, others):
    from jitgrad.backends.cuda import attention
    from jitgrad.backends.cuda.native import compiler

    names = "q", "k", "v", "out", "statistics", "dout", "means", "result"
    text = compiler.ptx(attention.kernel_of(role, dict.fromkeys(names, dtype) | others, features, 2)[0], (9, 0))
    assert " 0 bytes stack frame" in compiler.assemble(text, (9, 0))[1]
    assert dtype == "float64" or ".f64" not in text
