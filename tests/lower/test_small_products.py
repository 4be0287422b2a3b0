"""Small complex matrices that act on axes of a large array."""

import numpy as np
import pytest
from oracles import assert_same, normal

import jitgrad as jg
from jitgrad.lower.program import Fused, Matmul

STATE, GATE = normal(2, 3, 2, 2, 5, 2, dtype=complex), normal(2, 2, 2, 2, dtype=complex)
PRODUCTS = [
    "np.moveaxis(np.tensordot(g[0, 0], s, (1, 5)), 0, 5)",
    "np.tensordot(g, np.tensordot(g[1, 0], s, (1, 3)), ((2, 3), (3, 1)))",
    "np.tensordot(s.conj(), g[0, 1].conj(), (2, 0))",
    "np.einsum('ab,xby->xay', g[0, 0], s.reshape(6, 2, 20))",
    "g.reshape(4, 2, 2) @ s.reshape(4, 30, 2).mT, g[0, 0] @ s.reshape(5, 2, 24)",
    "s.reshape(3, 80) @ s.reshape(80, 3), s.T.reshape(2, 3, 40) @ s.reshape(2, 40, 3).conj()",
    "s.reshape(60, 4)[::2] @ g.reshape(4, 4).real, s.real.reshape(80, 3) @ g.reshape(4, 4)[1:, 1:]",
    "s.transpose(1, 4, 0, 2, 3, 5).reshape(2, 120).T @ g[1, 1], s.reshape(15, 16) @ g.ravel()",
]


@pytest.mark.sampled(every=8)
@pytest.mark.parametrize("source", PRODUCTS)
def test_values_and_gradients_are_those_of_eager_code(backend, source):
    def loss(g, s):
        return sum((y * normal(*y.shape, dtype=complex)).real.sum() for y in function(g, s))

    function = eval(f"lambda g, s: ({source},)")
    assert_same(jg.jit(function, backend=backend)(GATE, STATE), function(GATE, STATE), 1e-13)
    assert_same(jg.jit(jg.grad(loss, (0, 1)), backend=backend)(GATE, STATE), jg.grad(loss, (0, 1))(GATE, STATE), 1e-12)


def test_each_gate_of_a_circuit_is_one_kernel():
    def circuit(gate, state):
        for wire in range(6):
            state = np.moveaxis(np.tensordot(gate, state, (1, wire)), 0, wire)
        return abs(state).max()

    instructions = jg.jit(circuit, backend="numpy").program(GATE[0, 0], normal(*[2] * 6, dtype=complex)).instructions
    assert len(instructions) == 7
    assert not any(isinstance(x, Matmul) for x in instructions)


@pytest.mark.parametrize("source", ["z * w", "np.exp(z) / w + 1", "z[:, None] * w @ w", "np.vdot(z, w).real"])
def test_both_parts_share_their_kernels(source):
    z = normal(50, dtype=complex)
    instructions = jg.jit(eval(f"lambda z, w: {source}"), backend="numpy").program(z, z).instructions
    assert sum(isinstance(x, Fused) and x.size >= z.size for x in instructions) == 1


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_a_complex_result_of_any_length_is_stored_whole(backend, dtype):
    product = jg.jit(lambda z, w: z * w, backend=backend)
    for length in (3, 16, 37):
        z = normal(length, dtype=dtype)
        assert_same(product(z, z + 1), z * (z + 1))
