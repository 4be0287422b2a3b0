import functools
import tracemalloc

import numpy as np
from oracles import assert_same, normal

import jitgrad as jg
from jitgrad import optim


def test_gradients_are_unchanged_to_second_order_for_all_that_the_function_reads(transform):
    v, data = jg.Variable(normal(3, 3)), normal(3, seed=1)

    def loss(wrap, x, v):
        outer = np.cos(x)

        def block(x, label):
            inner = wrap(np.tanh)(x @ v) * outer * data
            return {"y": np.sin(inner), "same": x, "best": inner.argmax(), "label": label, "unused": inner}

        found = wrap(block)(x * outer, label="text")
        assert found["label"] == "text"
        return (found["y"] * found["same"]).sum() * (found["best"] + 1)

    def derivatives(wrap, x):
        first = jg.grad(functools.partial(loss, wrap), (0, 1))
        return first(x, v), jg.grad(lambda x, v: sum((g * g).sum() for g in first(x, v)), (0, 1))(x, v)

    x = normal(3)
    assert_same(transform(functools.partial(derivatives, jg.checkpoint))(x), derivatives(lambda f: f, x), 1e-12)


def test_effects_happen_once_and_the_recomputation_sees_the_old_state(transform):
    count = jg.Variable(2.0)

    @jg.checkpoint
    def counted(x):
        y = x * x * count
        count.assign(count + 1)
        return y * count

    assert_same(transform(jg.grad(counted))(1.0), 12.0)
    assert count.numpy() == 3


def test_it_works_inside_loops_and_batches_and_keeps_the_mask_of_where(transform):
    root = jg.checkpoint(np.sqrt)

    def loss(xs):
        looped = jg.scan(lambda total, x: (total + root(x + 1), None), 0.0, xs)[0]
        return looped + jg.vmap(root)(xs + 1).sum() + np.where(xs > 0, root(xs), 0).sum()

    assert_same(transform(jg.grad(loss))(np.array([0.0, 3.0])), np.array([1, 0.5 + 0.5 / np.sqrt(3)]))


def deep_loss(weights, wrap):
    def block(x, weights):
        for w in weights:
            x = np.tanh(x @ w)
        return x

    def loss(x):
        for first in range(0, len(weights), 8):
            x = wrap(block)(x, weights[first : first + 8])
        return (x * x).mean()

    return loss


def test_a_deep_network_needs_a_third_of_the_arena(backend):
    weights = [jg.Variable(normal(64, 64, dtype=np.float32)) for _ in range(64)]
    x = np.zeros((8192, 64), np.float32)
    steps = [
        optim.SGD(weights).minimize(deep_loss(weights, wrap), backend=backend) for wrap in (lambda f: f, jg.checkpoint)
    ]
    stored, recomputed = (step.program(x).arena_bytes for step in steps)
    assert stored >= 3 * recomputed


def test_eager_code_needs_less_memory_too():
    weights, x, peaks = [normal(8, 8) / 3] * 64, normal(2000, 8), []
    for wrap in (lambda f: f, jg.checkpoint):
        tracemalloc.start()
        jg.grad(deep_loss(weights, wrap))(x)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[0] > 1.5 * peaks[1]
