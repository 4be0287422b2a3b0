import numpy as np
import pytest

import jitgrad as jg
from jitgrad.backends.cpu.scatters import rows_of
from jitgrad.lower.program import Fused


def messages(x, weights, sources, targets):
    total = np.zeros_like(x)
    np.add.at(total, targets, weights[..., None] * (x[sources] - x[targets]))
    return total


def graph(nodes, edges, row, dtype=np.float32):
    random = np.random.default_rng(0)
    x, weights = (random.normal(size=shape).astype(dtype) for shape in ((nodes, *row), (edges, *row[:-1])))
    return x, weights, *random.integers(-nodes, nodes, (2, edges))


@pytest.fixture(params=[1, 2, 5])
def threads(request):
    before = jg.get_num_threads()
    jg.set_num_threads(request.param)
    yield
    jg.set_num_threads(before)


@pytest.mark.parametrize(
    ("nodes", "edges", "row"), [(1, 7, (16,)), (3, 513, (37,)), (3000, 40_001, (19,)), (900, 20_000, (3, 16))], ids=str
)
def test_rows_are_added_in_order_however_many_threads_share_them(nodes, edges, row, threads):
    arguments = graph(nodes, edges, row)
    np.testing.assert_array_equal(jg.jit(messages)(*arguments), messages(*arguments))


def test_each_item_of_a_batch_may_have_its_own_edges(threads):
    x, weights, sources, targets = graph(300, 3 * 4000, (8,), np.float64)
    batch = [np.stack([x, -x, x + 1]), *(y.reshape(3, -1) for y in (weights, sources, targets))]
    np.testing.assert_array_equal(jg.jit(jg.vmap(messages))(*batch), list(map(messages, *batch)))


def test_the_number_of_edges_and_the_width_may_change():
    compiled = jg.jit(messages)
    for edges, width in ((30_000, 20), (30_500, 24), (17, 23), (50_000, 70)):
        arguments = graph(500, edges, (width,))
        np.testing.assert_array_equal(compiled(*arguments), messages(*arguments))


def test_neither_messages_nor_their_gradients_are_stored():
    x, *edges = graph(100, 10_000, (64,))
    program = jg.jit(jg.grad(lambda x, *edges: np.sum(messages(x, *edges) ** 2)), backend="numpy").program(x, *edges)
    scatters = [y for y in program.instructions if isinstance(y, Fused) and y.steps[-1].op == "scatter"]
    assert scatters and all(map(rows_of, scatters))
    assert program.arena_bytes < 10_000 * x[0].nbytes / 4


def test_a_large_table_of_few_read_rows_needs_no_stored_gradient(backend):
    random = np.random.default_rng(0)
    table, rows = random.integers(-9, 9, (40_000, 32)).astype(np.float32), np.array([7, -1, 7, 0, 39_999, 7, 123])
    weights = random.integers(-9, 9, (len(rows), 32)).astype(np.float32)
    gradient = np.zeros_like(table)
    np.add.at(gradient, rows, weights)

    def moved(table, rows):
        return np.maximum(table, jg.grad(lambda x: np.sum(x[rows] * weights))(table))

    compiled = jg.jit(moved, backend=backend)
    np.testing.assert_array_equal(np.asarray(compiled(table, rows)), np.maximum(table, gradient))
    assert compiled.program(table, rows).arena_bytes < table.nbytes / 4


def test_elements_are_added_in_order_whatever_the_pattern_of_their_places():
    def added(x, places, values):
        x = x.copy()
        np.add.at(x, places, values)
        return x

    random, ramp = np.random.default_rng(0), np.arange(70)
    places = np.concatenate([ramp, ramp[::-1], np.full(70, 69), random.integers(0, 70, 70), ramp[29:]])
    x, values = (random.normal(size=size).astype(np.float32) for size in (70, len(places)))
    np.testing.assert_array_equal(jg.jit(added, "cpu")(x, places, values), added(x, places, values))
