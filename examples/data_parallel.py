"""Trains a small network on several processes: `mpiexec -n 2 python examples/data_parallel.py`.

It also runs alone. Given a path, it keeps a checkpoint there, and a job that was stopped goes on from it.
"""

import sys

import numpy as np

import jitgrad as jg
from jitgrad import distributed, nn, optim


def spirals(count, seed):
    """Every rank makes the same data, and `fit` shares out each batch."""
    rng = np.random.default_rng(seed)
    labels, radius = rng.integers(3, size=count), rng.uniform(0.1, 1, count)
    angle = 2 * np.pi * labels / 3 + 5 * radius + rng.normal(0, 0.2, count)
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], 1).astype(np.float32), labels


def main(checkpoint=None, epochs=10, backend="cpu"):
    jg.random.seed(0)
    model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3))
    optimizer = distributed.DataParallel(optim.Adam(model, lr=0.01))

    def loss(x, y):
        logits = model(x)
        return nn.cross_entropy(logits, y), {"accuracy": logits.argmax(1) == y}

    options = {"batch_size": 128, "validation": spirals(1000, seed=1), "checkpoint": checkpoint, "backend": backend}
    history = jg.fit(model, loss, optimizer, spirals(5000, seed=0), epochs=epochs, **options)
    if distributed.rank() == 0:
        print(f"Ranks: {distributed.size()}. Held-out accuracy: {history['val_accuracy'][-1]:.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
