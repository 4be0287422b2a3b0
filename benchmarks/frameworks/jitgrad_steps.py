"""jitgrad, as a user writes it: a loss in plain NumPy, handed to `minimize`."""

from importlib.util import find_spec

import numpy as np

import jitgrad as jg
from benchmarks.workloads import Convolutional, Dense, Recurrent, Transformer, Workload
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


def dense(workload: Dense, layers, x):
    for weight, bias, *norm in layers[:-1]:
        x = x @ weight + bias
        x = ACTIVATIONS[workload.activation](nn.batch_norm(x, *norm) if norm else x)
    weight, bias = layers[-1]
    return x @ weight + bias


def linear(x, weight, bias):
    return x @ weight.T + bias


def convolutional(workload: Convolutional, layers, x):
    for weight, bias in layers[:-1]:
        x = nn.max_pool2d(nn.relu(nn.conv2d(x, weight, bias, padding=workload.kernel // 2)), workload.pool)
    return linear(x.reshape(len(x), -1), *layers[-1])


def transformer(workload: Transformer, layers, tokens):
    (embedding, positions), *blocks, last_norm, head = layers
    x = embedding[tokens] + positions[: tokens.shape[1]]
    for block in blocks:
        first_norm, joint, projection, second_norm, up, down = zip(block[::2], block[1::2])
        parts = np.split(linear(nn.layer_norm(x, *first_norm), *joint), 3, axis=-1)
        q, k, v = (part.reshape(*tokens.shape, workload.heads, -1).swapaxes(1, 2) for part in parts)
        x = x + linear(nn.attention(q, k, v, causal=True).swapaxes(1, 2).reshape(x.shape), *projection)
        x = x + linear(nn.gelu(linear(nn.layer_norm(x, *second_norm), *up), approximate="tanh"), *down)
    return linear(nn.layer_norm(x, *last_norm), *head)


def recurrent(workload: Recurrent, layers, xs):
    (input_weight, hidden_weight, input_bias, hidden_bias), head = layers

    def cell(state, x):
        h, c = state
        gates = linear(x, input_weight, input_bias) + linear(h, hidden_weight, hidden_bias)
        i, f, g, o = np.split(gates, 4, axis=-1)
        c = nn.sigmoid(f) * c + nn.sigmoid(i) * np.tanh(g)
        return (nn.sigmoid(o) * np.tanh(c), c), None

    zeros = np.zeros((xs.shape[1], workload.hidden), xs.dtype)
    (h, _), _ = jg.scan(cell, (zeros, zeros), xs)
    return linear(h, *head)


NETWORKS = {Dense: dense, Convolutional: convolutional, Transformer: transformer, Recurrent: recurrent}


def build(workload: Workload, backend: str):
    layers = [[jg.Variable(array) for array in layer] for layer in workload.layers()]
    network = NETWORKS[type(workload)]

    def loss(x, y):
        return LOSSES[workload.loss](network(workload, layers, x), y)

    return OPTIMIZERS[workload.optimizer](layers, lr=workload.lr).minimize(loss, backend=backend)


def build_reference(workload: Workload, device: str):
    return build(workload, "numpy")
