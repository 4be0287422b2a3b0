"""A NumPy step with its gradients derived by hand, which shows whether jitgrad's `numpy` backend is a fair baseline."""

from itertools import chain

import numpy as np

from benchmarks.workloads import ADAM_EPSILON, BETA1, BETA2, NORM_EPSILON, Dense


def place(array: np.ndarray, device: str):
    return array


def cross_entropy(logits, labels):
    chosen = np.arange(len(labels)), labels
    shifted = logits - logits.max(axis=1, keepdims=True)
    gradient = np.exp(shifted)
    totals = gradient.sum(axis=1)
    gradient /= totals[:, None]
    gradient[chosen] -= 1
    return np.mean(np.log(totals) - shifted[chosen]), gradient / len(labels)


def squared_error(outputs, targets):
    error = outputs - targets
    return np.mean(error * error), error * (2 / error.size)


def batch_norm(x, scale, bias):
    centered = x - x.mean(axis=0)
    inverse_deviation = 1 / np.sqrt(np.mean(centered * centered, axis=0) + NORM_EPSILON)
    normal = centered * inverse_deviation

    def backward(dy):
        dscale, dbias = (dy * normal).sum(axis=0), dy.sum(axis=0)
        return (dy - dbias / len(x) - normal * (dscale / len(x))) * (scale * inverse_deviation), dscale, dbias

    return normal * scale + bias, backward


def sgd(parameters, lr):
    def update(gradients):
        for parameter, gradient in zip(parameters, gradients):
            parameter -= lr * gradient

    return update


def adam(parameters, lr):
    moments = [(np.zeros_like(parameter), np.zeros_like(parameter)) for parameter in parameters]
    count = 0

    def update(gradients):
        nonlocal count
        count += 1
        correction = (1 - BETA2**count) ** 0.5
        for parameter, gradient, (mean, square) in zip(parameters, gradients, moments):
            mean *= BETA1
            mean += (1 - BETA1) * gradient
            square *= BETA2
            square += (1 - BETA2) * gradient * gradient
            parameter -= lr * correction / (1 - BETA1**count) * mean / (np.sqrt(square) + ADAM_EPSILON * correction)

    return update


# An activation is its function and its slope as a function of its output.
ACTIVATIONS = {"relu": (lambda x: np.maximum(x, 0), lambda y: y > 0), "tanh": (np.tanh, lambda y: 1 - y * y)}
LOSSES = {"cross_entropy": cross_entropy, "squared_error": squared_error}
OPTIMIZERS = {"sgd": sgd, "adam": adam}


def build(workload: Dense, device: str):
    layers = workload.layers()
    activate, slope = ACTIVATIONS[workload.activation]
    update = OPTIMIZERS[workload.optimizer](list(chain(*layers)), workload.lr)

    def step(x, y):
        tape = []
        for weight, bias, *norm in layers:
            inputs = activate(x) if tape else x
            x = inputs @ weight
            x += bias
            x, norm_backward = batch_norm(x, *norm) if norm else (x, None)
            tape.append((inputs, weight, norm_backward))
        loss, delta = LOSSES[workload.loss](x, y)

        gradients = []
        while tape:
            inputs, weight, norm_backward = tape.pop()
            delta, *norm_gradients = norm_backward(delta) if norm_backward else [delta]
            gradients[:0] = inputs.T @ delta, delta.sum(axis=0), *norm_gradients
            if tape:
                delta = delta @ weight.T
                delta *= slope(inputs)
        update(gradients)
        return loss

    return step
