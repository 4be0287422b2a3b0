import numpy as np
import pytest
from oracles import assert_same, normal, raises_here

import jitgrad as jg
from jitgrad import nn, random

DRAWS = [
    ("uniform_", {"a": -1, "b": 3}),
    ("normal_", {"mean": 1, "std": 0.1}),
    ("trunc_normal_", {"std": 0.5, "a": -0.2, "b": 1}),
    ("trunc_normal_", {"a": 1, "b": 3}),
    ("xavier_uniform_", {"gain": 2}),
    ("xavier_normal_", {}),
    ("kaiming_uniform_", {"a": 2}),
    ("kaiming_normal_", {"mode": "fan_out", "nonlinearity": "tanh"}),
    ("orthogonal_", {"gain": 3}),
]


def assert_same_distribution(ours, theirs):
    """The largest gap between the distribution functions is one that chance gives once in a million."""
    ours, theirs = np.sort(ours, None), np.sort(theirs, None)
    assert np.abs(np.searchsorted(theirs, ours) - np.arange(ours.size)).max() < 3.8 * ours.size**0.5


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)


@pytest.mark.parametrize(("name", "options"), DRAWS)
def test_an_initialiser_draws_from_pytorchs_distribution(name, options, torch):
    weight = jg.Variable(np.zeros((70, 110, 3), np.float32))
    assert getattr(nn.init, name)(weight, **options) is weight
    assert_same_distribution(weight.numpy(), getattr(torch.nn.init, name)(torch.empty(weight.shape), **options).numpy())


@pytest.mark.parametrize("name", ["Linear", "Embedding"])
def test_a_layer_starts_from_pytorchs_distribution(name, torch):
    ours, theirs = getattr(nn, name)(11, 3000).state_dict(), getattr(torch.nn, name)(11, 3000).state_dict()
    for key, value in theirs.items():
        assert_same_distribution(ours[key], value.numpy())


def test_a_seed_fixes_the_initial_values():
    states = []
    for seed in (1, 1, 2):
        random.seed(seed)
        states.append(nn.Linear(3, 2).weight.numpy())
    assert (states[0] == states[1]).all() and (states[0] != states[2]).all()


def test_orthogonal_rows_or_columns_have_unit_length():
    wide, tall = nn.init.orthogonal_(np.empty((3, 7))), nn.init.orthogonal_(np.empty((7, 3)))
    assert_same((wide @ wide.T, tall.T @ tall), (nn.init.eye_(np.empty((3, 3))), np.eye(3)))


def test_filling_a_part_of_a_variable_is_an_error_as_it_would_be_lost():
    with raises_here(TypeError, "whole Variable"):
        nn.init.ones_(jg.Variable(normal(4))[:2])
