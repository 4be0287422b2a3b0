"""NumPy, with nothing compiled."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.expressions import Feature


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def add_at(x, indices, values):
    x = x.copy()
    np.add.at(x, indices, values)
    return x


def through_file(save, load, *arrays):
    """The arrays, saved as a dict and loaded again."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "arrays.npz")
        save(path, {f"array{i}": array for i, array in enumerate(arrays)})
        return [array for _, array in sorted(load(path).items())]


NAMES = {
    "xp": np,
    "softmax": softmax,
    "add_at": add_at,
    "sort": np.sort,
    "einsum": partial(np.einsum, optimize=True),
    "convolve": partial(np.convolve, mode="valid"),
    "stored": partial(through_file, lambda path, arrays: np.savez(path, **arrays), np.load),
}


def build(feature: Feature, device: str):
    return feature.function(NAMES, partial(np.asarray, order="C"))
