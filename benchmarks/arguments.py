"""One small compiled gradient, with its 60 values passed in each of the ways that users pass them."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from benchmarks.derivatives import BESIDE_JAX, INPUT_COUNT, leaves, spread

SIZE = 60


def of_array(xp, x):
    return xp.sum(xp.tanh(x) * x)


def of_nest(xp, nest):
    return of_array(xp, nest["weight"]) + of_array(xp, nest["biases"][0] * nest["biases"][1])


def of_options(xp, x, mask=None, *, scale=1.0):
    return scale * of_array(xp, x if mask is None else x * mask)


def nested(x):
    return {"weight": x[:40].copy(), "biases": (x[40:50].copy(), x[50:].copy())}


def column(x):
    return np.stack([x, -x, x], axis=1)[:, 0]


def unpickled(x):
    return pickle.loads(pickle.dumps(x))


@dataclass(frozen=True)
class Arguments:
    """The gradient of `objective`, whose first argument is what `form` makes of a vector."""

    objective: Callable = of_array
    form: Callable = np.copy
    options: bool = False  # whether the call also passes None and a keyword

    kind: ClassVar = "arguments"
    title: ClassVar = "compiled call"
    frameworks: ClassVar = BESIDE_JAX
    read: ClassVar = staticmethod(lambda result: result)
    checked_calls: ClassVar = INPUT_COUNT
    fewest_timed_calls: ClassVar = 5
    tolerance: ClassVar = 1e-12
    settling_seconds: ClassVar = 0.0

    def batches(self) -> list[list]:
        return [[self.form(x)] for x in np.random.default_rng(0).normal(size=(INPUT_COUNT, SIZE))]

    def results(self, outputs: list) -> list[np.ndarray]:
        return leaves(outputs)

    def difference(self, runs: list[list[np.ndarray]]) -> float:
        return spread(runs)


ARGUMENTS = {
    "array": Arguments(),
    "nest": Arguments(of_nest, nested),
    "keywords": Arguments(of_options, options=True),
    "column": Arguments(form=column),
    "unpickled": Arguments(form=unpickled),
}
