"""jitgrad, as a user writes it: a loss in plain NumPy, handed to `minimize`."""

from importlib.util import find_spec

import numpy as np

import jitgrad as jg
from benchmarks.workloads import Workload
from jitgrad import nn, optim

ACTIVATIONS = {"relu": nn.relu, "tanh": np.tanh}
LOSSES = {"cross_entropy": nn.cross_entropy, "squared_error": lambda outputs, y: np.mean((outputs - y) ** 2)}
OPTIMIZERS = {"sgd": optim.SGD, "adam": optim.Adam}


def place(array: np.ndarray, device: str):
    if device == "cpu":
        return array
    if find_spec("cupy"):
        import cupy

        return cupy.asarray(array)
    import torch

    return torch.tensor(array, device=device)


def build(workload: Workload, backend: str):
    layers = [[jg.Variable(array) for array in layer] for layer in workload.layers()]

    def loss(x, y):
        for weight, bias, *norm in layers[:-1]:
            x = x @ weight + bias
            x = ACTIVATIONS[workload.activation](nn.batch_norm(x, *norm) if norm else x)
        weight, bias = layers[-1]
        return LOSSES[workload.loss](x @ weight + bias, y)

    return OPTIMIZERS[workload.optimizer](layers, lr=workload.lr).minimize(loss, backend=backend)


def build_reference(workload: Workload, device: str):
    return build(workload, "numpy")
