"""What `jg.fit` adds to bare steps of softmax regression, on data of MNIST's size: `python -m benchmarks.fit`."""

import statistics
import time
from collections import defaultdict

import numpy as np

import jitgrad as jg
from jitgrad import nn, optim

EXAMPLES, BATCH = 60_000, 100


def main(epochs: int = 15) -> None:
    """Each epoch of `fit` is followed by one of each plain loop, so that all meet the same noise."""
    random, starts = np.random.default_rng(0), range(0, EXAMPLES, BATCH)
    x, y = random.random((EXAMPLES, 784), np.float32), random.integers(10, size=EXAMPLES)
    model = [jg.Variable(np.zeros(shape, np.float32)) for shape in [(784, 10), 10]]

    def loss(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return nn.cross_entropy(x @ model[0] + model[1], y)

    optimizer = optim.SGD(model, lr=0.01)
    step, ready = optimizer.minimize(loss), [(x[i : i + BATCH], y[i : i + BATCH]) for i in starts]
    seconds, last = defaultdict(list), time.perf_counter()

    def lap(name: str) -> None:
        nonlocal last
        earlier, last = last, time.perf_counter()
        seconds[name].append(last - earlier)

    for shuffle in (True, False):

        def plain_loops(history: jg.History, shuffle: bool = shuffle) -> None:
            lap(f"fit, shuffle={shuffle}")
            for batch in ready:
                float(step(*batch))
            lap("steps on ready batches")
            order = random.permutation(EXAMPLES)
            for i in starts:
                rows = order[i : i + BATCH]
                float(step(x[rows], y[rows]))
            lap("steps on x[order[i:j]]")

        jg.fit(model, loss, optimizer, (x, y), epochs=epochs, batch_size=BATCH, shuffle=shuffle, callback=plain_loops)
    for name, times in seconds.items():
        print(f"{name:24}{statistics.median(times) / len(starts) * 1e6:6.1f} us a step")


if __name__ == "__main__":
    main()
