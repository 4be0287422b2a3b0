import numpy as np
import pytest
from oracles import assert_same

from jitgrad.graph import build
from jitgrad.graph.elementwise import ELEMENTWISE, REDUCTIONS, neutral
from jitgrad.graph.evaluate import evaluate
from jitgrad.graph.node import Node, ancestors
from jitgrad.graph.primitive import PRIMITIVES
from jitgrad.graph.primitives.leaves import Table


def data(values):
    array = np.array(values)
    return Node("captured", (), array.shape, array.dtype, {"source": Table(array)})


def test_a_shared_node_is_computed_once(monkeypatch):
    calls = []
    monkeypatch.setattr(PRIMITIVES["add"], "evaluate", lambda a, b: calls.append(a) or a + b)
    node = data(1)
    for _ in range(40):
        node = build.elementwise("add", node, node)
    assert evaluate(node) == 2**40
    assert len(calls) == 40


def test_a_node_cannot_change():
    node = build.reduce("sum", data([1.0]), (0,))
    for name in ("inputs", "line", "shape", "value"):
        with pytest.raises(AttributeError, match="immutable"):
            setattr(node, name, None)
    with pytest.raises(TypeError):
        node.attributes["axes"] = ()


def test_ancestors_come_inputs_first():
    x = data(1.0)
    y = build.elementwise("exp", x)
    z = build.elementwise("add", y, x)
    assert ancestors([z, x]) == [x, y, z]
    assert ancestors([z], lambda node: node is not y) == [x, z]


@pytest.mark.parametrize(("add", "expected"), [(False, [20, 2, 10, 4]), (True, [21, 2, 13, 4])])
def test_place_writes_or_adds_in_a_copy(add, expected):
    base = data([1, 2, 3, 4])
    assert_same(evaluate(build.place(base, data([10, 20]), (range(2, -1, -2),), add)), np.array(expected))
    assert evaluate(base).tolist() == [1, 2, 3, 4]


def test_gather_and_scatter_clip_their_indices():
    x, index = data([1, 2, 3]), data([-5, 9, 2])
    assert evaluate(build.gather(x, index, 0)).tolist() == [1, 3, 3]
    assert evaluate(build.scatter(x, index, x, 0)).tolist() == [2, 2, 8]


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("dtype", ["float32", "int8", "uint64", "bool"])
def test_a_neutral_value_changes_nothing(reduction, dtype):
    x = np.array([-100, 0, 1, 100]).astype(dtype)
    assert_same(ELEMENTWISE[REDUCTIONS[reduction]].function(x, neutral(reduction, x.dtype)), x)
