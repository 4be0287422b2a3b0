"""The workloads that train: each as data, with the start weights and batches that every framework receives."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import ClassVar

import numpy as np

BATCH_COUNT = 8
BETA1, BETA2, ADAM_EPSILON = 0.9, 0.999, 1e-8
NORM_EPSILON = 1e-5

Batch = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Workload:
    """A stack of dense layers, its loss and its optimizer."""

    sizes: tuple[int, ...]
    batch: int
    activation: str = "relu"
    batch_norm: bool = False
    loss: str = "cross_entropy"
    optimizer: str = "adam"
    lr: float = 1e-3
    dtype: str = "float32"

    kind: ClassVar = "steps"
    title: ClassVar = "training step"
    frameworks: ClassVar = (
        "jitgrad",
        "jitgrad-numpy",
        "numpy",
        "torch",
        "torch-compile",
        "torch-graph",
        "jax",
        "pytensor",
    )
    read: ClassVar = float
    checked_calls: ClassVar = 7  # the losses from the start to after six steps
    fewest_timed_calls: ClassVar = 16
    tolerance: ClassVar = 1e-3

    def layers(self) -> list[list[np.ndarray]]:
        """Each layer's start: weight (inputs, outputs), bias, and batch norm's scale and bias if it has one."""
        random = np.random.default_rng(0)
        layers = []
        for depth, (inputs, outputs) in enumerate(pairwise(self.sizes), start=1):
            layer = [random.uniform(-1, 1, shape) / np.sqrt(inputs) for shape in [(inputs, outputs), outputs]]
            if self.batch_norm and depth < len(self.sizes) - 1:
                layer += [np.ones(outputs), np.zeros(outputs)]
            layers.append([array.astype(self.dtype) for array in layer])
        return layers

    def batches(self) -> list[Batch]:
        # Targets follow from the inputs, so the loss falls within a few steps and a wrong update shows in it.
        random = np.random.default_rng(1)
        inputs, outputs = self.sizes[0], self.sizes[-1]
        x = random.standard_normal((BATCH_COUNT, self.batch, inputs))
        scores = x @ random.standard_normal((inputs, outputs)) / np.sqrt(inputs)
        y = scores.argmax(axis=-1) if self.loss == "cross_entropy" else scores.astype(self.dtype)
        return list(zip(x.astype(self.dtype), y))

    def changed(self, **changes) -> "Workload":
        if len(changes.get("sizes", self.sizes)) < 2:
            raise ValueError("takes at least the input and output sizes, as in 300,13")
        return replace(self, **changes)

    def results(self, losses: list[float]) -> list[float]:
        return losses

    def difference(self, runs: list[list[float]]) -> float:
        """The widest spread of the losses at any step."""
        return float(np.ptp(runs, axis=0).max())


WORKLOADS = {
    "softmax": Workload((784, 10), batch=100, optimizer="sgd", lr=0.1),
    "tiny": Workload((16, 64, 64, 1), batch=32, activation="tanh", loss="squared_error"),
    "mlp": Workload((784, 256, 128, 10), batch=64),
    "mlp_bn": Workload((784, 256, 128, 10), batch=64, batch_norm=True),
    "wide": Workload((1024, 1024, 1024, 10), batch=512),
}
