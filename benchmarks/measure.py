"""The method: each framework in its own process, one at a time, on the same weights and batches."""

import gc
import multiprocessing
import os
import statistics
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from importlib import import_module
from itertools import cycle, islice
from pathlib import Path
from time import perf_counter, process_time

from benchmarks.frameworks import FRAMEWORKS, Framework
from benchmarks.workloads import Workload

CHECKED_STEPS = 6
FEWEST_TIMED_STEPS = 16
WARM_UP_SHARE = 0.25


@dataclass
class Measurement:
    """One framework on one workload in one round. `losses` run from the start to after the checked steps."""

    microseconds: float | None = None
    losses: list[float] = field(default_factory=list)
    other_load: float = 0.0
    error: str | None = None


# Workload, then framework, then round.
Results = dict[str, dict[str, list[Measurement]]]


def median_step_time(step, batches: Iterator, seconds: float) -> float:
    times = []
    deadline = perf_counter() + seconds
    for x, y in batches:
        start = perf_counter()
        float(step(x, y))
        end = perf_counter()
        times.append(end - start)
        if end > deadline and len(times) >= FEWEST_TIMED_STEPS:
            break
    return statistics.median(times)


def seconds_of_other_work() -> float:
    """CPU time that other processes have used, averaged over the cores, where Linux reports it."""
    stat = Path("/proc/stat")
    if not stat.exists():
        return 0.0
    ticks = sum(map(int, stat.read_text().split()[1:4]))
    return (ticks / os.sysconf("SC_CLK_TCK") - process_time()) / os.cpu_count()


def measure(framework: Framework, workload: Workload, device: str, seconds: float) -> Measurement:
    try:
        module = import_module(framework.module)
        step = getattr(module, framework.builder)(workload, device)
        batches = cycle([[module.place(array, device) for array in batch] for batch in workload.batches()])
        losses = [float(step(x, y)) for x, y in islice(batches, CHECKED_STEPS + 1)]
        gc.collect()
        median_step_time(step, batches, seconds * WARM_UP_SHARE)
        start, other_work = perf_counter(), seconds_of_other_work()
        median = median_step_time(step, batches, seconds)
        return Measurement(1e6 * median, losses, (seconds_of_other_work() - other_work) / (perf_counter() - start))
    except Exception as error:
        return Measurement(error=" ".join(f"{type(error).__name__}: {error}".split())[:200])


def measure_all(workloads: dict[str, Workload], names: list[str], device: str, seconds: float, rounds: int) -> Results:
    """Frameworks take turns within a round, so a slow spell of the machine does not fall on one of them alone."""
    results: Results = {row: {name: [] for name in names} for row in workloads}
    for round_number in range(1, rounds + 1):
        for name in names:
            print(f"round {round_number}/{rounds}  {name:<14}", end="", file=sys.stderr, flush=True)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                for row, workload in workloads.items():
                    try:
                        result = process.submit(measure, FRAMEWORKS[name], workload, device, seconds).result()
                    except BrokenProcessPool:
                        result = Measurement(error="its process died on this workload or an earlier one")
                    results[row][name].append(result)
                    outcome = "failed" if result.error else f"{result.microseconds:,.1f}"
                    print(f"  {row} {outcome}", end="", file=sys.stderr, flush=True)
            print(file=sys.stderr)
    return results
