"""The method: each framework in its own process, one at a time, on the same inputs."""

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

from benchmarks.arguments import Arguments
from benchmarks.derivatives import Derivative
from benchmarks.frameworks import FRAMEWORKS, Framework
from benchmarks.programs import Program
from benchmarks.workloads import Workload

WARM_UP_SHARE = 0.25

AnyWorkload = Workload | Derivative | Arguments | Program


@dataclass
class Measurement:
    """One framework on one workload in one round. `results` are those of its first calls."""

    microseconds: float | None = None
    results: list = field(default_factory=list)
    other_load: float = 0.0
    error: str | None = None


# Workload, then framework, then round.
Results = dict[str, dict[str, list[Measurement]]]


def median_call_time(workload: AnyWorkload, call, batches: Iterator, seconds: float) -> float:
    times, read = [], workload.read
    deadline = perf_counter() + seconds
    for batch in batches:
        start = perf_counter()
        read(call(*batch))
        end = perf_counter()
        times.append(end - start)
        if end > deadline and len(times) >= workload.fewest_timed_calls:
            break
    return statistics.median(times)


def seconds_of_other_work() -> float:
    """CPU time that other processes have used, averaged over the cores, where Linux reports it."""
    stat = Path("/proc/stat")
    if not (stat.exists() and hasattr(os, "sysconf")):
        return 0.0
    ticks = sum(map(int, stat.read_text().split()[1:4]))
    return (ticks / os.sysconf("SC_CLK_TCK") - process_time()) / os.cpu_count()


def measure(framework: Framework, workload: AnyWorkload, device: str, seconds: float) -> Measurement:
    try:
        if isinstance(workload, Program):
            module, call = None, getattr(workload.module, framework.function)()
        else:
            module = import_module(framework.module(workload.kind))
            call = getattr(module, framework.builder)(workload, device)
        place = getattr(module, "place", lambda array, device: array)
        inputs = [tuple(place(array, device) for array in batch) for batch in workload.batches()]
        batches = cycle(inputs)
        if workload.settling_seconds:  # so that the results which are checked come from the code which is timed
            median_call_time(workload, call, batches, workload.settling_seconds)
        checked = islice(cycle(inputs), workload.checked_calls)
        results = workload.results([workload.read(call(*batch)) for batch in checked])
        gc.collect()
        median_call_time(workload, call, batches, seconds * WARM_UP_SHARE)
        start, other_work = perf_counter(), seconds_of_other_work()
        median = median_call_time(workload, call, batches, seconds)
        return Measurement(1e6 * median, results, (seconds_of_other_work() - other_work) / (perf_counter() - start))
    except Exception as error:
        return Measurement(error=" ".join(f"{type(error).__name__}: {error}".split())[:200])


def measure_all(
    workloads: dict[str, AnyWorkload], names: list[str], device: str, seconds: float, rounds: int
) -> Results:
    """Frameworks take turns within a round, so a slow spell of the machine does not fall on one of them alone."""
    results: Results = {row: {} for row in workloads}
    for round_number in range(1, rounds + 1):
        for name in names:
            print(f"round {round_number}/{rounds}  {name:<14}", end="", file=sys.stderr, flush=True)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                for row, workload in workloads.items():
                    if name not in workload.frameworks:
                        continue
                    try:
                        result = process.submit(measure, FRAMEWORKS[name], workload, device, seconds).result()
                    except BrokenProcessPool:
                        result = Measurement(error="its process died on this workload or an earlier one")
                    results[row].setdefault(name, []).append(result)
                    outcome = "failed" if result.error else f"{result.microseconds:,.1f}"
                    print(f"  {row} {outcome}", end="", file=sys.stderr, flush=True)
            print(file=sys.stderr)
    return results
