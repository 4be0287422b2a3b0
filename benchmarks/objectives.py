"""Functions to differentiate, each written once over a library's operations, and the inputs that go with them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.workloads import Dense


@dataclass(frozen=True)
class Library:
    """An array namespace, and the library's own form of what NumPy lacks or a library may fuse."""

    xp: Any
    logsumexp: Callable | None = None
    scan: Callable | None = None
    cholesky: Callable | None = None
    solve_lower: Callable | None = None
    affine: Callable = lambda bias, x, weight: x @ weight + bias
    squared_error: Callable | None = None
    relu: Callable | None = None
    softmax: Callable | None = None
    cross_entropy: Callable | None = None


def rosenbrock(library, x):
    return library.xp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def rosenbrock_inputs(random, variables):
    return [random.uniform(-1, 1, variables)], []


def mixture(library, logits, means, log_scales, points):
    """The negative log likelihood of Gaussians with diagonal covariances, but for a constant."""
    xp = library.xp
    z = (points[:, None, :] - means) * xp.exp(-log_scales)
    log_weights = logits - library.logsumexp(logits, 0)
    log_densities = log_weights - xp.sum(log_scales, 1) - 0.5 * xp.sum(z**2, 2)
    return -xp.sum(library.logsumexp(log_densities, 1))


def mixture_inputs(random, points, dimensions, parts):
    means, log_scales = random.normal(size=(parts, dimensions)), random.normal(0, 0.2, (parts, dimensions))
    return [random.normal(size=parts), means, log_scales], [random.normal(0, 1.5, (points, dimensions))]


def ode(library, parameters, observed):
    """The misfit of logistic growth, stepped by Euler's method, to an observation at each step."""
    start, rate, capacity, dt = parameters[0], parameters[1], parameters[2], 5 / len(observed)

    def step(y, _):
        y = y + dt * rate * y * (1 - y / capacity)
        return y, y

    _, path = library.scan(step, start, None, length=len(observed))
    return library.xp.mean((path - observed) ** 2)


def ode_inputs(random, steps):
    return [random.uniform(0.9, 1.1, 3) * [0.1, 1, 2]], [np.linspace(0, 2, steps) + random.normal(0, 0.1, steps)]


def gaussian_process(library, parameters, x, y):
    """The negative log marginal likelihood, but for a constant, in the logs of an RBF kernel's three parameters."""
    xp = library.xp
    variance, length, noise = (xp.exp(parameters[i]) for i in range(3))
    covariance = variance * xp.exp((x[:, None] - x) ** 2 * (-0.5 / length**2))
    factor = library.cholesky(covariance + noise * xp.eye(len(x), dtype=x.dtype))
    return 0.5 * xp.sum(library.solve_lower(factor, y) ** 2) + xp.sum(xp.log(xp.diagonal(factor)))


def gaussian_process_inputs(random, points):
    # The range is a few length scales, so no covariance is subnormal: some libraries flush those and others do not.
    x = random.uniform(-3, 3, points)
    return [random.normal([0, 0, -2], 0.1)], [x, np.sin(2 * x) + random.normal(0, 0.3, points)]


def mlp(library, *arrays):
    *parameters, x, y = arrays
    for i in range(0, len(parameters), 2):
        x = library.affine(parameters[i + 1], library.xp.tanh(x) if i else x, parameters[i])
    if library.squared_error:
        return library.squared_error(x, y)
    # autograd's gradients of `mean` and `**` widen float32, which would double its work.
    return library.xp.sum(library.xp.square(x - y)) / math.prod(y.shape)


def mlp_inputs(random, batch, *sizes):
    parameters = [array for layer in Dense(sizes, batch=batch).layers() for array in layer]
    return parameters, [random.normal(size=(batch, size)) for size in (sizes[0], sizes[-1])]


def scalar_loop(library, x, rate, steps):
    """Python's `for` and `if` on scalars, so the time is all in recording operations and walking back over them."""
    for _ in range(int(steps)):
        x = x - 0.01 * rate * x if x > 1 else x + 0.01 * library.xp.sin(rate * x)
    return x


def scalar_loop_inputs(random, steps):
    return [random.uniform(1.4, 1.6), random.uniform(0.9, 1.1)], [steps]


def classifier(library, *arrays):
    *parameters, x, labels = arrays
    for i in range(0, len(parameters), 2):
        x = library.affine(parameters[i + 1], library.relu(x) if i else x, parameters[i])
    return library.cross_entropy(x, labels)


def classifier_inputs(random, batch, *sizes):
    parameters, (x, _) = mlp_inputs(random, batch, *sizes)
    return parameters, [x, random.integers(sizes[-1], size=batch)]


def attention_block(library, query, key, value, projection, x, heads=4):
    """Attention as it is written by hand, with a residual connection."""
    batch, tokens, width = x.shape
    q, k, v = ((x @ weight).reshape(batch, tokens, heads, -1).swapaxes(1, 2) for weight in (query, key, value))
    weights = library.softmax(q @ k.swapaxes(-1, -2) / math.sqrt(width // heads))
    y = x + (weights @ v).swapaxes(1, 2).reshape(batch, tokens, width) @ projection
    return (y * y).mean()


def attention_inputs(random, batch, tokens, width):
    return list(random.normal(0, width**-0.5, (4, width, width))), [random.normal(size=(batch, tokens, width))]


def mixed_scalars(library, x, y, steps):
    """A step is 25 operations on scalars, of 21 kinds."""
    xp = library.xp
    for _ in range(int(steps)):
        a = xp.sin(x) * xp.cos(y) + xp.exp(-xp.square(x))
        b = xp.log1p(xp.abs(a - y)) / xp.sqrt(1 + x**2)
        x = xp.tanh(xp.maximum(a, b)) + xp.arctan(0.5 * y)
        y = xp.where(a > b, xp.log(xp.cosh(a)), xp.expm1(b)) * 0.9
    return x


def mixed_scalars_inputs(random, steps):
    return list(random.uniform(0.5, 1.5, 2)), [steps]
