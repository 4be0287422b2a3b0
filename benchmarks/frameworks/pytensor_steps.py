"""PyTensor: one function with updates, in Numba mode, with static shapes and unchecked inputs."""

from itertools import chain

import numpy as np
import pytensor
import pytensor.tensor as pt

from benchmarks.workloads import ADAM_EPSILON, BETA1, BETA2, NORM_EPSILON, Dense


def place(array: np.ndarray, device: str):
    return array


def shared(array: np.ndarray):
    return pytensor.shared(array, shape=array.shape)


def cross_entropy(logits, labels):
    return -pt.special.log_softmax(logits, axis=1)[np.arange(labels.type.shape[0]), labels].mean()


def batch_norm(x, scale, bias):
    centered = x - x.mean(axis=0)
    return centered * (scale / pt.sqrt(pt.sqr(centered).mean(axis=0) + NORM_EPSILON)) + bias


def sgd(parameters, gradients, lr):
    for parameter, gradient in zip(parameters, gradients):
        yield parameter, parameter - lr * gradient


def adam(parameters, gradients, lr):
    count = shared(np.ones((), pytensor.config.floatX))
    yield count, count + 1
    correction = pt.sqrt(1 - BETA2**count)
    rate = lr * correction / (1 - BETA1**count)
    for parameter, gradient in zip(parameters, gradients):
        mean, square = (shared(np.zeros_like(parameter.get_value())) for _ in range(2))
        new_mean = BETA1 * mean + (1 - BETA1) * gradient
        new_square = BETA2 * square + (1 - BETA2) * gradient * gradient
        yield mean, new_mean
        yield square, new_square
        yield parameter, parameter - rate * new_mean / (pt.sqrt(new_square) + ADAM_EPSILON * correction)


ACTIVATIONS = {"relu": lambda x: pt.maximum(x, 0), "tanh": pt.tanh}
LOSSES = {"cross_entropy": cross_entropy, "squared_error": lambda outputs, y: pt.sqr(outputs - y).mean()}
OPTIMIZERS = {"sgd": sgd, "adam": adam}


def build(workload: Dense, device: str):
    # Python floats take this dtype, so they do not widen the graph.
    pytensor.config.floatX = workload.dtype
    layers = [[shared(array) for array in layer] for layer in workload.layers()]
    x, y = inputs = [pt.tensor(dtype=array.dtype, shape=array.shape) for array in workload.batches()[0]]
    for weight, bias, *norm in layers[:-1]:
        x = x @ weight + bias
        x = ACTIVATIONS[workload.activation](batch_norm(x, *norm) if norm else x)
    weight, bias = layers[-1]
    loss = LOSSES[workload.loss](x @ weight + bias, y)

    parameters = list(chain(*layers))
    updates = OPTIMIZERS[workload.optimizer](parameters, pytensor.grad(loss, parameters), workload.lr)
    return pytensor.function(inputs, loss, updates=list(updates), mode="NUMBA", trust_input=True)
