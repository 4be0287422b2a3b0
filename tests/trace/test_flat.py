import pickle

import numpy as np
from oracles import assert_same, normal, raises_here

import jitgrad as jg
from jitgrad import nn


def test_unravel_restores_shapes_and_dtypes():
    w, b = normal(2, 3), normal(2, dtype=np.float32)
    vector, unravel = jg.ravel({"w": jg.Variable(w), "b": b, "rest": (1.5, [2.0, 3.0], None)})
    assert_same(vector, np.concatenate([w.ravel(), b, [1.5, 2, 3]]))
    nest = unravel(vector)
    vector[:] = 0
    assert_same(nest, {"w": w, "b": b, "rest": (1.5, np.array([2.0, 3.0]), None)})


def test_the_vector_has_the_order_of_each_dict_and_of_a_module():
    vector, unravel = jg.ravel({"z": 1.0, "a": {"y": 2.0, "b": 3.0}})
    assert vector.tolist() == [1, 2, 3]
    nest = pickle.loads(pickle.dumps(unravel))(vector)
    assert list(nest) == ["z", "a"] and list(nest["a"].items()) == [("y", 2), ("b", 3)]
    layer = nn.Linear(2, 3)
    assert_same(jg.ravel(layer)[0], np.concatenate([x.numpy().ravel() for x in layer.parameters()]))


def test_gradients_pass_both_ways(transform):
    vector, unravel = jg.ravel({"a": normal(2, 2), "b": 1.0})
    assert_same(transform(jg.grad(lambda x: (jg.ravel(unravel(x))[0] ** 2).sum()))(vector), 2 * vector)


def test_integers_and_vectors_of_the_wrong_length_are_refused():
    with raises_here(TypeError, "'mean'.*int64"):
        jg.ravel({"mean": 0})
    with raises_here(ValueError, r"shape \(2,\), not \(3,\)"):
        jg.ravel(np.ones(2))[1](np.ones(3))
