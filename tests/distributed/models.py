"""Small models and data for the ranks, and comparisons between them."""

import numpy as np

import jitgrad as jg
from jitgrad import distributed, nn


def examples(count, seed=0):
    random = np.random.default_rng(seed)
    return random.normal(size=(count, 4)), random.integers(3, size=count)


def network(seed, *middle):
    jg.random.seed(seed)
    return nn.Sequential(nn.Linear(4, 8, dtype=np.float64), *middle, nn.Tanh(), nn.Linear(8, 3, dtype=np.float64))


def noisy_network(seed):
    return network(seed, nn.BatchNorm1d(8, dtype=np.float64), nn.Dropout(0.3))


def loss_of(model):
    return lambda x, y, weight=1.0: nn.cross_entropy(model(x), y) * weight


def bits(*objects):
    return [{key: x.tobytes() for key, x in each.state_dict().items()} for each in objects]


def assert_alike(value):
    assert all(other == value for other in distributed.gather(value))


def assert_close(model, expected):
    for key, value in expected.state_dict().items():
        np.testing.assert_allclose(model.state_dict()[key], value, rtol=1e-9, atol=1e-12, err_msg=key)
