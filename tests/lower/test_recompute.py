import numpy as np
from backends.numerics import whole_numbers
from lower.checker import checked

import jitgrad as jg

POINTS, MEANS = whole_numbers((50, 7), np.float64), whole_numbers((6, 7), np.float64, seed=1)


def spreads(points, means):
    z = (points[:, None] - means) * means
    return (z * z).sum(2), (z * z.sum(2, keepdims=True)).sum(0), z.max(1)


def test_differences_between_all_pairs_are_never_stored():
    program = checked(jg.jit(spreads, backend="numpy").program(POINTS, MEANS))
    assert all(buffer.nbytes < POINTS.nbytes * len(MEANS) for buffer in program.buffers)


def test_a_value_that_is_computed_again_reads_a_variable_as_it_was(backend):
    def step(means):
        results = spreads(POINTS, means)
        means.assign(means + 1)
        return results

    for found, expected in zip(jg.jit(step, backend=backend)(jg.Variable(MEANS)), spreads(POINTS, MEANS)):
        np.testing.assert_array_equal(np.asarray(found), expected)


def test_a_batch_norm_that_takes_several_kernels_stores_none_of_its_forward_values(backend):
    x, scale = np.random.default_rng(0).normal(size=(2, 4096, 32))
    gradient = jg.grad(lambda x: (jg.nn.relu(jg.nn.batch_norm(x, scale[0], scale[1])) * scale[2]).sum())
    program = checked(jg.jit(gradient, backend="cpu").program(x))
    assert len(program.instructions) > 3
    assert sum(buffer.nbytes >= x.nbytes for buffer in program.of_kind("temporary")) <= 1  # the incoming gradient
    np.testing.assert_allclose(np.asarray(jg.jit(gradient, backend=backend)(x)), gradient(x), atol=1e-12)


def test_the_indices_of_rows_are_wrapped_where_they_are_used(backend):
    def spread(x, edges):
        total = np.zeros_like(x)
        np.add.at(total, edges[1:, 0], x[edges[:-1, 1]] * 2)
        return total, x[edges[2:, 0] - 1]

    x, edges = whole_numbers((12, 8), np.float64), np.random.default_rng(0).integers(-11, 12, (300, 2))
    for indices in (edges, np.asfortranarray(edges), edges.astype(np.int32)):
        for found, expected in zip(jg.jit(spread, backend=backend)(x, indices), spread(x, indices)):
            np.testing.assert_array_equal(found, expected)
    program = checked(jg.jit(lambda x, rows: x[rows] * 2, backend="numpy").program(x, edges[:, 0]))
    assert all(buffer.nbytes < len(edges) for buffer in program.of_kind("temporary"))
