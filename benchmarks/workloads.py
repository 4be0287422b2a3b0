"""The workloads that train: each as data, with the start weights and batches that every framework receives."""

import operator
from abc import ABC, abstractmethod
from dataclasses import dataclass, fields, replace
from itertools import pairwise
from typing import ClassVar, Self

import numpy as np

BATCH_COUNT = 8
BETA1, BETA2, ADAM_EPSILON = 0.9, 0.999, 1e-8
NORM_EPSILON = 1e-5

Batch = tuple[np.ndarray, np.ndarray]
Layer = list[np.ndarray]


def uniform(random: np.random.Generator, fan_in: int, *shapes: int | tuple[int, ...]) -> Layer:
    return [random.uniform(-1, 1, shape) / np.sqrt(fan_in) for shape in shapes]


def linear(random: np.random.Generator, inputs: int, outputs: int) -> Layer:
    """A weight in PyTorch's layout, and a bias."""
    return uniform(random, inputs, (outputs, inputs), outputs)


def norm(width: int) -> Layer:
    return [np.ones(width), np.zeros(width)]


def scores(random: np.random.Generator, x: np.ndarray, outputs: int) -> np.ndarray:
    """Targets follow from the inputs, so the loss falls within a few steps and a wrong update shows in it."""
    return x @ random.standard_normal((x.shape[-1], outputs)) / np.sqrt(x.shape[-1])


def training_flops(multiplications: list[int]) -> int:
    """From the forward multiplications of each layer."""
    return 2 * (3 * sum(multiplications) - multiplications[0])


def with_changes(workload, changes: dict):
    """`dataclasses.replace`, with a ValueError for a name that the workload lacks."""
    if unknown := changes.keys() - {field.name for field in fields(workload)}:
        raise ValueError(f"has no {min(unknown)}")
    return replace(workload, **changes)


@dataclass(frozen=True, kw_only=True)
class Workload(ABC):
    """A network, its loss and its optimizer. Each size is a field, which `changed` replaces."""

    batch: int
    loss: str = "cross_entropy"
    optimizer: str = "adam"
    lr: float = 1e-3
    dtype: str = "float32"

    kind: ClassVar = "steps"
    title: ClassVar = "training step"
    frameworks: ClassVar = ("jitgrad", "jitgrad-numpy", "torch", "torch-compile", "torch-graph", "jax")
    read: ClassVar = float
    checked_calls: ClassVar = 7  # the losses from the start to after six steps
    fewest_timed_calls: ClassVar = 16
    tolerance: ClassVar = 1e-3
    settling_seconds: ClassVar = 0.0  # of calls before the checked ones

    @abstractmethod
    def draw_layers(self, random: np.random.Generator) -> list[Layer]:
        """The start of each layer's parameters."""

    @abstractmethod
    def draw_batches(self, random: np.random.Generator) -> Batch:
        """Inputs and targets, with the batches stacked on a first axis."""

    @property
    @abstractmethod
    def flops(self) -> float:
        """The arithmetic of a step's matrix products. The first layer's input needs no gradient."""

    def _cast(self, array: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(array, self.dtype if array.dtype.kind == "f" else None)

    def layers(self) -> list[Layer]:
        return [list(map(self._cast, layer)) for layer in self.draw_layers(np.random.default_rng(0))]

    def batches(self) -> list[Batch]:
        return list(zip(*map(self._cast, self.draw_batches(np.random.default_rng(1)))))

    def changed(self, **changes) -> Self:
        """A copy with other sizes, or a ValueError if they do not suit this network."""
        return with_changes(self, changes)

    def results(self, losses: list[float]) -> list[float]:
        return losses

    def difference(self, runs: list[list[float]]) -> float:
        """The widest spread of the losses at any step."""
        return float(np.ptp(runs, axis=0).max())


@dataclass(frozen=True)
class Dense(Workload):
    """A stack of dense layers: each a weight (inputs, outputs), a bias, and batch norm's scale and bias if any."""

    sizes: tuple[int, ...]
    activation: str = "relu"
    batch_norm: bool = False

    frameworks: ClassVar = (*Workload.frameworks, "numpy", "pytensor")

    def __post_init__(self):
        if len(self.sizes) < 2:
            raise ValueError("takes at least the input and output sizes, as in 300,13")

    @property
    def flops(self):
        return training_flops([self.batch * inputs * outputs for inputs, outputs in pairwise(self.sizes)])

    def draw_layers(self, random):
        layers = [uniform(random, inputs, (inputs, outputs), outputs) for inputs, outputs in pairwise(self.sizes)]
        if self.batch_norm:
            for layer, width in zip(layers[:-1], self.sizes[1:]):
                layer += norm(width)
        return layers

    def draw_batches(self, random):
        x = random.standard_normal((BATCH_COUNT, self.batch, self.sizes[0]))
        y = scores(random, x, self.sizes[-1])
        return x, y.argmax(axis=-1) if self.loss == "cross_entropy" else y


@dataclass(frozen=True)
class Convolutional(Workload):
    """Padded convolutions, each with ReLU and max pooling, then a linear layer; in PyTorch's layouts."""

    height: int = 28
    width: int = 28
    colours: int = 1
    channels: tuple[int, ...] = (16, 32)
    kernel: int = 5
    pool: int = 2
    classes: int = 10

    def __post_init__(self):
        if self.kernel % 2 == 0:
            raise ValueError("takes an odd kernel, so that padding keeps the size of the image")
        if not self.features:
            raise ValueError("has no pixel left after pooling")

    @property
    def features(self) -> int:
        shrinkage = self.pool ** len(self.channels)
        return self.channels[-1] * (self.height // shrinkage) * (self.width // shrinkage)

    @property
    def flops(self):
        pixels = [(self.height // self.pool**i) * (self.width // self.pool**i) for i in range(len(self.channels))]
        weights = [inputs * outputs * self.kernel**2 for inputs, outputs in pairwise((self.colours, *self.channels))]
        return self.batch * training_flops([*map(operator.mul, pixels, weights), self.features * self.classes])

    def draw_layers(self, random):
        convolutions = [
            uniform(random, inputs * self.kernel**2, (outputs, inputs, self.kernel, self.kernel), outputs)
            for inputs, outputs in pairwise((self.colours, *self.channels))
        ]
        return [*convolutions, linear(random, self.features, self.classes)]

    def draw_batches(self, random):
        x = random.standard_normal((BATCH_COUNT, self.batch, self.colours, self.height, self.width))
        return x, scores(random, x.reshape(BATCH_COUNT, self.batch, -1), self.classes).argmax(axis=-1)


@dataclass(frozen=True)
class Transformer(Workload):
    """Token and position embeddings, pre-norm causal blocks, a last norm and a linear head; in PyTorch's layouts.

    A block is one layer of twelve arrays: a norm, the joint query, key and value, their projection, a norm, and the
    two halves of the feed-forward network.
    """

    blocks: int = 2
    width: int = 64
    heads: int = 4
    expansion: int = 4
    tokens: int = 64
    vocabulary: int = 65

    def __post_init__(self):
        if self.width % self.heads:
            raise ValueError(f"cannot share a width of {self.width} among {self.heads} heads")

    @property
    def flops(self):
        block = (4 + 2 * self.expansion) * self.width + self.tokens  # causal attention needs half of its scores
        return self.batch * self.tokens * self.width * training_flops([0, self.blocks * block, self.vocabulary])

    def draw_layers(self, random):
        width, hidden = self.width, self.expansion * self.width
        layers = [[random.standard_normal((rows, width)) for rows in (self.vocabulary, self.tokens)]]
        for _ in range(self.blocks):
            attention = norm(width) + linear(random, width, 3 * width) + linear(random, width, width)
            layers.append(attention + norm(width) + linear(random, width, hidden) + linear(random, hidden, width))
        return [*layers, norm(width), linear(random, width, self.vocabulary)]

    def draw_batches(self, random):
        # Each token is a small step from the one before, which there is time to start learning.
        steps = random.integers(1, 4, (BATCH_COUNT, self.batch, self.tokens + 1))
        text = (
            random.integers(self.vocabulary, size=(BATCH_COUNT, self.batch, 1)) + steps.cumsum(-1)
        ) % self.vocabulary
        return text[..., :-1], text[..., 1:]


@dataclass(frozen=True)
class Recurrent(Workload):
    """An LSTM with PyTorch's four parameters, and a linear head on its last state. Time is the first axis."""

    inputs: int = 16
    hidden: int = 64
    steps: int = 50
    classes: int = 10

    # torch.compile raises on PyTorch's own LSTM.
    frameworks: ClassVar = tuple(name for name in Workload.frameworks if name != "torch-compile")

    @property
    def flops(self):
        gates = 4 * self.hidden * self.steps
        return self.batch * training_flops([gates * self.inputs, gates * self.hidden, self.hidden * self.classes])

    def draw_layers(self, random):
        gates = 4 * self.hidden
        cell = uniform(random, self.hidden, (gates, self.inputs), (gates, self.hidden), gates, gates)
        return [cell, linear(random, self.hidden, self.classes)]

    def draw_batches(self, random):
        x = random.standard_normal((BATCH_COUNT, self.steps, self.batch, self.inputs))
        return x, scores(random, x[:, -3:].sum(axis=1), self.classes).argmax(axis=-1)


WORKLOADS = {
    "softmax": Dense((784, 10), batch=100, optimizer="sgd", lr=0.1),
    "tiny": Dense((16, 64, 64, 1), batch=32, activation="tanh", loss="squared_error"),
    "mlp": Dense((784, 256, 128, 10), batch=64),
    "mlp_bn": Dense((784, 256, 128, 10), batch=64, batch_norm=True),
    "wide": Dense((1024, 1024, 1024, 10), batch=512),
    "cnn": Convolutional(batch=64),
    "gpt": Transformer(batch=16),
    "lstm": Recurrent(batch=32),
}
