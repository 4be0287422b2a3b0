"""Train a classifier on MNIST, using only jitgrad's public interface."""

import math
import time
from collections.abc import Callable
from importlib import resources
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

import jitgrad as jg
from jitgrad import nn, optim
from jitgrad.mnist import idx

PIXELS = math.prod(idx.IMAGE_SHAPE)
BATCH_SIZE = 100
# A step can take microseconds, so the progress bar and the learning rate change only between groups of steps.
STEPS_PER_UPDATE = 50

Batch = tuple[np.ndarray, np.ndarray]
Trained = tuple[Callable[[Any], Any], float]  # a function from rows of pixels to logits, and its steps a second


class Recipe(NamedTuple):
    """A model, as a function from rows of pixels to logits, and how to train it.

    `schedule` gives the learning rate from the fraction of the steps done; with none, the rate is constant.
    """

    logits: Callable[[Any], Any]
    optimizer: optim.SGD | optim.Adam
    steps: int
    schedule: Callable[[float], float] | None = None


def softmax_regression(examples: int) -> Recipe:
    """The model of TensorFlow's MNIST tutorial: zero start and 1,000 steps of SGD, however many the examples."""
    weight = jg.Variable(np.zeros((PIXELS, idx.CLASSES), np.float32))
    bias = jg.Variable(np.zeros(idx.CLASSES, np.float32))
    return Recipe(lambda x: x @ weight + bias, optim.SGD([weight, bias], lr=0.5), steps=1000)


def multilayer_perceptron(examples: int) -> Recipe:
    """A 784-256-128-10 ReLU network: seeded He initialisation and five epochs of Adam."""
    random = np.random.default_rng(0)
    shapes = list(pairwise([PIXELS, 256, 128, idx.CLASSES]))
    weights = [jg.Variable(random.normal(0, math.sqrt(2 / m), (m, n)).astype(np.float32)) for m, n in shapes]
    biases = [jg.Variable(np.zeros(n, np.float32)) for _, n in shapes]

    def logits(x: Any) -> Any:
        for weight, bias in zip(weights[:-1], biases[:-1]):
            x = nn.relu(x @ weight + bias)
        return x @ weights[-1] + biases[-1]

    # At a constant rate the last few batches sway the accuracy around 97%; falling to zero settles it above 98%.
    def schedule(done: float) -> float:
        return 2e-3 * (1 - done)

    steps = 5 * math.ceil(examples / BATCH_SIZE)
    return Recipe(logits, optim.Adam(weights + biases, lr=schedule(0)), steps, schedule)


def train_in_order(name: str, digits: idx.Digits, backend: str) -> Trained:
    """Follow a recipe with a loop of bare steps, on batches in file order."""
    recipe = RECIPES[name](len(digits.labels))
    step = recipe.optimizer.minimize(lambda x, y: nn.cross_entropy(recipe.logits(x), y), backend=backend)
    first, *rest = batches(digits, recipe.steps)
    start = time.perf_counter()
    float(step(*first))
    print(f"first step, with compilation: {time.perf_counter() - start:.2f} s", flush=True)
    return recipe.logits, len(rest) / _time_steps(recipe, step, rest)


def train_cnn(digits: idx.Digits, backend: str) -> Trained:
    """Fit two 5 x 5 convolutions and a dense layer: three shuffled epochs of Adam, with warm-up and cosine decay."""
    jg.random.seed(0)
    model = nn.Sequential(
        nn.Unflatten(1, (1, *idx.IMAGE_SHAPE)),
        *(nn.Conv2d(1, 16, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, idx.CLASSES)),
    )
    epochs, steps, ends = 3, math.ceil(len(digits.labels) / BATCH_SIZE), []
    schedule = optim.WarmupCosineLR(steps // 4, epochs * steps)
    jg.fit(
        model,
        lambda x, y: nn.cross_entropy(model(x), y),
        optim.Adam(model, lr=6e-3, schedule=schedule),
        (_pixel_rows(digits.images), digits.labels),
        epochs=epochs,
        batch_size=BATCH_SIZE,
        callback=lambda history: ends.append(time.perf_counter()),
        progress=True,
        backend=backend,
    )
    return model.eval(), (epochs - 1) * steps / (ends[-1] - ends[0])  # the first epoch includes compilation


RECIPES = {"softmax": softmax_regression, "mlp": multilayer_perceptron}
MODELS = [*RECIPES, "cnn"]


def run(model: str, backend: str, folder: Path | None) -> None:
    """Train `model` on the IDX files in `folder`, or on the packaged subset, and print how it went."""
    source = folder or resources.files("jitgrad.mnist") / "data"
    train, test = idx.load(source, "train"), idx.load(source, "t10k")
    origin = folder or "the packaged subset of MNIST (--data DIR reads the full set)"
    print(f"data: {len(train.labels):,} training and {len(test.labels):,} test images from {origin}")

    print(f"compiling {model} for the {backend} backend", flush=True)
    logits, speed = train_cnn(train, backend) if model == "cnn" else train_in_order(model, train, backend)

    predict, starts = jg.jit(logits, backend=backend), range(BATCH_SIZE, len(test.labels), BATCH_SIZE)
    predictions = np.concatenate([np.asarray(predict(x)).argmax(1) for x in np.split(_pixel_rows(test.images), starts)])
    print(f"test accuracy: {np.mean(predictions == test.labels):.2%}")
    print(f"steps a second: {speed:,.0f}")


def batches(digits: idx.Digits, count: int) -> list[Batch]:
    """Cut `count` batches in file order, wrapping round.

    A batch that runs past the last image is filled from the first ones, so all have one shape and compile once.
    """
    examples = len(digits.labels)
    size = min(BATCH_SIZE, examples)
    rows = np.arange(examples + size) % examples
    x, y = _pixel_rows(digits.images[rows]), digits.labels[rows].astype(np.int64)
    starts = (number * size % examples for number in range(count))
    return [(x[start : start + size], y[start : start + size]) for start in starts]


def _pixel_rows(images: np.ndarray) -> np.ndarray:
    return images.reshape(-1, PIXELS) / np.float32(255)


def _time_steps(recipe: Recipe, step: Callable[..., Any], remaining: list[Batch]) -> float:
    """Run the steps after the first under a progress bar, and return the seconds they take."""
    with tqdm(desc="training", initial=1, total=recipe.steps, unit="step") as progress:
        start = time.perf_counter()
        for offset in range(0, len(remaining), STEPS_PER_UPDATE):
            if recipe.schedule:
                recipe.optimizer.lr = recipe.schedule(offset / recipe.steps)
            group = remaining[offset : offset + STEPS_PER_UPDATE]
            for x, y in group:
                loss = step(x, y)
            progress.update(len(group))
        # Reading a loss waits for the device: once is needed for an honest time, and more would stall it.
        float(loss)
        return time.perf_counter() - start
