import collections
import dataclasses
import time
import types

import numpy as np
import pytest

import jitgrad as jg
from jitgrad.trace.inputs import flatten, flatten_in_order

X, Y = np.ones(2), np.zeros(3)
Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass(frozen=True, slots=True)
class Point:
    z: object
    a: object


NESTS = [
    (X, [Y, None]),
    Pair(X, Y),
    {"z": X, "a": Y},
    {"z": X, 1: Y, (2,): None},
    collections.OrderedDict(z=X, a=Y),
    collections.defaultdict(list, z=X, a=Y),
    collections.deque([X, Y], 5),
    Point(X, Y),
    types.SimpleNamespace(z=X, a=Y),
]


@pytest.mark.parametrize("nest", NESTS, ids=lambda nest: type(nest).__name__)
def test_a_nest_is_rebuilt_as_it_was(nest):
    for take_apart in (flatten, flatten_in_order):
        leaves, structure = take_apart(nest)
        assert repr(structure.unflatten(leaves)) == repr(nest)
        assert list(map(id, structure.flatten_up_to(nest))) == list(map(id, leaves))
    assert list(map(id, leaves)) == [id(X), id(Y)]


def test_a_struct_sequence_is_rebuilt():
    leaves, structure = flatten(time.gmtime(0))
    assert structure.unflatten(leaves) == time.gmtime(0)


def test_dicts_match_whatever_their_order():
    (these, first), (those, second) = flatten({"z": 1, "a": 2}), flatten({"a": 2, "z": 1})
    assert first == second and hash(first) == hash(second) and these == those
    assert flatten_in_order({"z": 1, "a": 2})[1] != flatten_in_order({"a": 2, "z": 1})[1]


def test_loops_branches_and_cotangents_pair_a_dicts_values_by_key(transform):
    def function(x):
        carry, _ = jg.scan(lambda c, _: ({"a": c["a"] + 1, "z": c["z"] * 2}, None), {"z": x, "a": x}, length=3)
        chosen = jg.cond(x < 0, lambda: {"z": x, "a": -x}, lambda: {"a": carry["a"], "z": carry["z"]})
        return chosen, jg.vjp(lambda x: {"z": x, "a": 10 * x}, x)[1]({"a": 1.0, "z": 0.0})[0]

    chosen, gradient = transform(function)(np.float64(1))
    assert (list(chosen.items()), gradient) == ([("z", 8), ("a", 4)], 10)


@pytest.mark.parametrize("other", [(X,), [X, Y], {"z": X}, X, None])
def test_another_structure_is_refused(other):
    with pytest.raises(ValueError, match="does not have the structure"):
        flatten((X, Y))[1].flatten_up_to(other)


def test_a_record_that_holds_itself_is_a_leaf():
    record = types.SimpleNamespace(x=X)
    record.again = [record, record]
    assert flatten(record)[1].is_leaf()
