"""One step of `gpt` at each of 200 sequence lengths, all new to the framework: tracing and compiling count."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from time import perf_counter

import numpy as np

from benchmarks import report
from benchmarks.frameworks import FRAMEWORKS
from benchmarks.workloads import WORKLOADS

NAMES = ("jitgrad", "torch", "jax")
LENGTHS = np.random.default_rng(0).permutation(np.arange(9, 209)).tolist()
WORKLOAD = WORKLOADS["gpt"].changed(tokens=max(LENGTHS))


def run(name: str, limit: float) -> tuple[float, list[float]]:
    """The seconds taken and the losses. After `limit` seconds, the remaining lengths are left out."""
    framework = FRAMEWORKS[name]
    module = import_module(framework.module(WORKLOAD.kind))
    step, batch = getattr(module, framework.builder)(WORKLOAD, "cpu"), WORKLOAD.batches()[0]
    start, losses = perf_counter(), []
    for length in LENGTHS:
        losses.append(float(step(*(module.place(x[:, :length].copy(), "cpu") for x in batch))))
        if perf_counter() - start > limit:
            break
    return perf_counter() - start, losses


def table(names: list[str], limit: float = 15) -> tuple[str, bool]:
    """The times, and whether the losses agree."""
    runs = {}
    for name in names:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            runs[name] = process.submit(run, name, limit).result()
    shared = min(WORKLOAD.checked_calls, *(len(losses) for _, losses in runs.values()))
    agree = WORKLOAD.difference([losses[:shared] for _, losses in runs.values()]) <= WORKLOAD.tolerance
    lines = [["gpt_lengths" if agree else "gpt_lengths (the losses differ)", "lengths", "seconds", "ms a length"]]
    for name, (seconds, losses) in runs.items():
        lines.append([name, str(len(losses)), f"{seconds:.1f}", f"{1e3 * seconds / len(losses):,.1f}"])
    return report.aligned(lines), agree
