"""The workloads that take one derivative: a call has NumPy arrays for its inputs and for its results."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np

from benchmarks import objectives
from benchmarks.workloads import Dense, with_changes

INPUT_COUNT = 2
TOLERANCES = {"float32": 1e-3, "float64": 1e-8}

EVERY_COMPILER = ("jitgrad", "jitgrad-numpy", "torch", "torch-compile", "jax", "pytensor")
BESIDE_JAX = ("jitgrad", "jax")
EAGER = ("jitgrad-grad", "jitgrad-tape", "autograd", "torch")
BESIDE_PYTORCH = ("jitgrad-grad", "jitgrad-tape", "torch")
BESIDE_COMPILED = ("jitgrad", "jitgrad-grad")
TITLES = {EAGER: "eager gradient", BESIDE_PYTORCH: "eager gradient", BESIDE_COMPILED: "eager loop"}
SETTLING_SECONDS = 1.5  # eager code that is repeated for half a second goes native


def leaves(results) -> list[np.ndarray]:
    """Copies of the arrays in nested tuples, lists and dicts."""
    if isinstance(results, dict):
        return leaves([results[key] for key in sorted(results)])
    if isinstance(results, tuple | list):
        return [leaf for result in results for leaf in leaves(result)]
    if not isinstance(results, np.ndarray | np.generic):
        raise TypeError(f"a result is a {type(results).__name__}, not a NumPy array")
    return [np.array(results)]


def spread(runs: list[list[np.ndarray]]) -> float:
    """The widest spread of any element, as a share of the largest element of the same result."""
    if len({tuple(array.shape for array in run) for run in runs}) > 1:
        return np.inf
    return float(np.max([np.ptp(same, axis=0).max() / (np.abs(same).max() or 1) for same in zip(*runs)]))


@dataclass(frozen=True)
class Derivative:
    """A function of `objectives`, and what to take of it: "value", "value_and_grad", "per_example" or "hessian".

    `inputs(random, *sizes)` gives the parameters and then the data. A network has a `batch`, which comes before its
    layer sizes.
    """

    objective: Callable
    inputs: Callable
    sizes: tuple[int, ...]
    frameworks: tuple[str, ...]
    transform: str = "value_and_grad"
    batch: int | None = None
    dtype: str = "float64"

    kind: ClassVar = "derivatives"
    read: ClassVar = tuple
    checked_calls: ClassVar = INPUT_COUNT
    fewest_timed_calls: ClassVar = 5

    @property
    def title(self) -> str:
        return TITLES.get(self.frameworks, "derivative")

    @property
    def settling_seconds(self) -> float:
        return SETTLING_SECONDS if "jitgrad-grad" in self.frameworks else 0.0

    @property
    def tolerance(self) -> float:
        return TOLERANCES[self.dtype]

    @property
    def parameter_count(self) -> int:
        return len(self._draw(0)[0])

    def _draw(self, seed: int):
        return self.inputs(np.random.default_rng(seed), *([self.batch] if self.batch else []), *self.sizes)

    def batches(self) -> list[list[np.ndarray]]:
        draws = map(self._draw, range(INPUT_COUNT))
        return [list(map(self._cast, parameters + data)) for parameters, data in draws]

    def _cast(self, value) -> np.ndarray:
        is_labels = isinstance(value, np.ndarray) and value.dtype.kind == "i"
        return value if is_labels else np.asarray(value, self.dtype)

    def changed(self, **changes) -> "Derivative":
        if self.batch:
            Dense(self.sizes, batch=self.batch).changed(**changes)
        elif "batch" in changes:
            raise ValueError("has no batch")
        elif len(changes.get("sizes", self.sizes)) != len(self.sizes):
            raise ValueError(f"takes sizes like {','.join(map(str, self.sizes))}")
        return with_changes(self, changes)

    def transformed(self, library: objectives.Library, transforms):
        """The derivative, by a module whose transforms have JAX's names."""
        function, count = partial(self.objective, library), self.parameter_count
        if self.transform in ("value", "hessian"):
            single = transforms.hessian(function) if self.transform == "hessian" else function
            return lambda *inputs: (single(*inputs),)
        function = transforms.value_and_grad(function, tuple(range(count)) if count > 1 else 0)
        if self.transform == "per_example":
            return transforms.vmap(function, in_axes=(None,) * count + (0, 0))
        return function

    def results(self, outputs: list) -> list[np.ndarray]:
        arrays = leaves(outputs)
        if others := {array.dtype.name for array in arrays} - {self.dtype}:
            raise TypeError(f"a result is {others.pop()}, not {self.dtype}")
        return arrays

    def difference(self, runs: list[list[np.ndarray]]) -> float:
        return spread(runs)


_rosenbrock = partial(Derivative, objectives.rosenbrock, objectives.rosenbrock_inputs)
_mlp = partial(Derivative, objectives.mlp, objectives.mlp_inputs, dtype="float32")

DERIVATIVES = {
    "rosenbrock": _rosenbrock((1000,), EVERY_COMPILER),
    "mixture": Derivative(objectives.mixture, objectives.mixture_inputs, (10_000, 8, 10), EVERY_COMPILER),
    "ode": Derivative(objectives.ode, objectives.ode_inputs, (1000,), BESIDE_JAX),
    "per_example": _mlp((16, 64, 64, 1), BESIDE_JAX, "per_example", batch=128),
    "hessian": _rosenbrock((100,), BESIDE_JAX, "hessian"),
    "gp": Derivative(objectives.gaussian_process, objectives.gaussian_process_inputs, (2000,), BESIDE_JAX),
    "eager_small": _mlp((16, 64, 64, 1), EAGER, batch=32),
    "eager_large": _mlp((1024, 1024, 1024, 10), EAGER, batch=512),
    "eager_loop": Derivative(objectives.scalar_loop, objectives.scalar_loop_inputs, (100,), EAGER),
}
