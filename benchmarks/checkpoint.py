"""Compare the value and gradient of a deep network with and without `checkpoint` around groups of its layers.

The exit status is 1 if the two disagree.
"""

import argparse
import statistics
import sys
from functools import partial
from itertools import cycle

import numpy as np

import jitgrad as jg
from benchmarks import report
from benchmarks.__main__ import positive_integer
from benchmarks.derivatives import DERIVATIVES
from benchmarks.measure import median_call_time


def apply(layers, x):
    for weight, bias in layers:
        x = np.tanh(x @ weight + bias)
    return x


def loss(apply_group, groups, x, y):
    for group in groups:
        x = apply_group(group, x)
    return np.mean((x - y) ** 2)


def draw_inputs(layers: int, group: int, width: int, batch: int):
    random = np.random.default_rng(0)

    def normal(scale, *shape):
        return scale * random.standard_normal(shape, np.float32)

    # At this scale neither values nor gradients fade with depth.
    start = [(normal(width**-0.5, width, width), normal(0.01, width)) for _ in range(layers)]
    return [start[i : i + group] for i in range(0, layers, group)], normal(1, batch, width), normal(1, batch, width)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.checkpoint", description=__doc__)
    for name, default in {"layers": 64, "group": 8, "width": 256, "batch": 4096, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=positive_integer, default=default, help=f"(default: {default})")
    parser.add_argument("--seconds", type=float, default=1.0, help="time on each form, for each round (default: 1)")
    arguments = parser.parse_args()
    inputs = draw_inputs(arguments.layers, arguments.group, arguments.width, arguments.batch)
    # Calls are read, counted and compared as those of any float32 network.
    method = DERIVATIVES["eager_large"]

    forms = {"plain": apply, "checkpoint": jg.checkpoint(apply)}
    calls = {name: jg.jit(jg.value_and_grad(partial(loss, form))) for name, form in forms.items()}
    difference = method.difference([method.results(call(*inputs)) for call in calls.values()])
    rounds = [
        [median_call_time(method, call, cycle([inputs]), arguments.seconds) for call in calls.values()]
        for _ in range(arguments.rounds)
    ]
    times = [statistics.median(column) for column in zip(*rounds)]
    arenas = [call.program(*inputs).arena_bytes for call in calls.values()]

    print(report.facts("Machine", report.machine(["jitgrad"], "cpu")))
    print(report.facts("Median of a call", vars(arguments)) + "\n")
    lines = [[name, f"{1e3 * time:,.1f}", f"{arena / 2**20:,.1f}"] for name, time, arena in zip(calls, times, arenas)]
    print(report.aligned([["", "milliseconds", "arena MiB"], *lines]))
    print(f"\ntime, checkpoint / plain: {times[1] / times[0]:.2f}x (target: at most 1.4x)")
    print(f"arena, plain / checkpoint: {arenas[0] / arenas[1]:.2f}x (target: at least 3x)")
    if difference <= method.tolerance:
        return 0
    print(f"These do not count: the results differ by {difference:.2g}, more than {method.tolerance}")
    return 1


if __name__ == "__main__":
    sys.exit(main())
