import numpy as np
from lower.checker import checked

import jitgrad as jg
from jitgrad.lower.memory import ALIGNMENT

X = np.ones((32, 32), np.float32)


def layers(x, weights, count):
    for _ in range(count):
        x = np.tanh(x @ weights)
    return x


def test_a_chain_of_any_length_needs_room_for_two_temporaries():
    program = checked(jg.jit(layers, backend="numpy").program(X, X, 20))
    assert len(program.of_kind("temporary")) == 19
    assert program.arena_bytes == 2 * X.nbytes


def test_a_gradient_keeps_its_activations_and_little_more():
    gradient = jg.jit(jg.grad(lambda w, x: layers(x, w, 20).sum()), backend="numpy")
    assert checked(gradient.program(X, X)).arena_bytes <= 24 * X.nbytes


def test_temporaries_are_aligned():
    program = jg.jit(layers, backend="numpy").program(X[:3, :5], X[:5, :5], 5)
    assert all(buffer.offset % ALIGNMENT == 0 for buffer in program.of_kind("temporary"))
