"""From measurements to tables: times, ratios, whether the results agree, and the machine they come from."""

import os
import platform
import re
import shutil
import statistics
import subprocess
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import numpy as np

from benchmarks import peak
from benchmarks.frameworks import FRAMEWORKS
from benchmarks.measure import AnyWorkload, Measurement
from benchmarks.workloads import Workload

# A spinning thread pool that shares its cores with other work can run a hundred times slower.
BUSY_LOAD = 0.2
PEAK = "peak GFLOP/s"
# A ratio is the shortest time among the first names over the time of the last.
RATIOS = {
    "fastest peer / jitgrad": ([name for name, framework in FRAMEWORKS.items() if framework.is_peer], "jitgrad"),
    "jitgrad-numpy / jitgrad": (["jitgrad-numpy"], "jitgrad"),
    "jitgrad-numpy / numpy": (["jitgrad-numpy"], "numpy"),
    "jitgrad-grad / jitgrad": (["jitgrad-grad"], "jitgrad"),
    "torch / jitgrad-grad": (["torch"], "jitgrad-grad"),
    "torch / jitgrad-tape": (["torch"], "jitgrad-tape"),
    "autograd / jitgrad-grad": (["autograd"], "jitgrad-grad"),
    "autograd / jitgrad-tape": (["autograd"], "jitgrad-tape"),
}


@dataclass
class Row:
    workload: AnyWorkload
    microseconds: dict[str, float]
    ratios: dict[str, float]
    errors: dict[str, str]
    difference: float
    results_agree: bool
    rounds: dict[str, list[Measurement]]

    @property
    def passed(self) -> bool:
        """A peer may fail to run a workload; the project's own code may not."""
        return self.results_agree and all(FRAMEWORKS[name].is_peer for name in self.errors)


def summarize(workload: AnyWorkload, rounds: dict[str, list[Measurement]]) -> Row:
    errors = {name: run.error for name, runs in rounds.items() for run in runs if run.error}
    finished = {name: runs for name, runs in rounds.items() if name not in errors}
    times = {name: statistics.median(run.microseconds for run in runs) for name, runs in finished.items()}
    results = [run.results for runs in finished.values() for run in runs]
    difference = workload.difference(results) if results else 0.0
    agree = difference <= workload.tolerance
    ratios = {
        title: min(times[name] for name in above if name in times) / times[below]
        for title, (above, below) in RATIOS.items()
        if agree and below in times and times.keys() & above
    }
    return Row(workload, times, ratios, errors, difference, agree, rounds)


def digest(result) -> float:
    """One number to show for a result: itself, or the norm of an array."""
    return float(np.linalg.norm(result) if np.ndim(result) else result)


def aligned(lines: list[list[str]]) -> str:
    first_width, *widths = (max(map(len, column)) for column in zip(*lines))
    return "\n".join("  ".join([label.ljust(first_width), *map(str.rjust, cells, widths)]) for label, *cells in lines)


def table(heading: str, rows: dict[str, Row]) -> str:
    names = [name for name in FRAMEWORKS if any(name in row.rounds for row in rows.values())]
    titles = [title for title, (above, below) in RATIOS.items() if below in names and set(above) & set(names)]
    lines, notes = [[heading, *names, *titles]], []
    for workload, row in rows.items():
        cells = {name: f"{time:,.1f}" for name, time in row.microseconds.items()}
        cells |= {title: f"{ratio:.2f}x" for title, ratio in row.ratios.items()}
        label = workload if row.results_agree else f"{workload} (does not count)"
        lines.append([label, *(cells.get(column, "-") for column in names + titles)])
        notes += [f"{workload}, {name}: {error}" for name, error in row.errors.items()]
        notes += [
            f"{workload}, {name}: other processes kept the machine busy, so this time may be too long"
            for name, runs in row.rounds.items()
            if statistics.median(run.other_load for run in runs) > BUSY_LOAD
        ]
        if not row.results_agree:
            notes.append(f"{workload}: the results differ by {row.difference:.2g}, more than {row.workload.tolerance}")
            for name in row.microseconds:
                # Rounds that repeat the same results share a line.
                runs = {" ".join(f"{digest(result):.6g}" for result in run.results) for run in row.rounds[name]}
                notes += [f"  {name:<14} {results}" for results in sorted(runs)]
    return "\n".join([aligned(lines), "", *notes]).rstrip()


def tables(rows: dict[str, Row]) -> str:
    groups: dict[str, dict[str, Row]] = {}
    for name, row in rows.items():
        groups.setdefault(row.workload.title, {})[name] = row
    return "\n\n".join(table(heading, group) for heading, group in groups.items())


def above_peak(rows: dict[str, Row], gigaflops: float) -> list[str]:
    """A note for each peer whose products are quicker than the peak allows, which is given for float32."""
    notes = []
    for label, row in rows.items():
        for name, time in row.microseconds.items() if isinstance(row.workload, Workload) else ():
            rate, most = row.workload.flops / time / 1e3, gigaflops * 4 / np.dtype(row.workload.dtype).itemsize
            if FRAMEWORKS[name].is_peer and rate > most:
                cause = "it uses wider vectors or less arithmetic"
                notes.append(f"{label}, {name}: {rate:.0f} GFLOP/s is above the peak of {most:.0f}, so {cause}")
    return notes


def serialized(value) -> float | str:
    """What stands in JSON for an array or a function."""
    return value.__name__ if callable(value) else digest(value)


def facts(heading: str, facts: dict) -> str:
    return f"{heading}: " + ", ".join(f"{key} {value}" for key, value in facts.items())


def version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def machine(names: list[str], device: str) -> dict[str, str | int]:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    facts = {
        "cpu": model[1] if model else platform.processor() or platform.machine(),
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
    }
    if device == "cpu":
        facts[PEAK] = peak.gigaflops(facts["cores"])
    if device == "cuda" and shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        facts["gpu"] = subprocess.run(query, capture_output=True, text=True).stdout.partition("\n")[0]
    packages = ["numpy", "numba", *(FRAMEWORKS[name].package for name in names)]
    return facts | {"python": platform.python_version()} | {package: version(package) for package in packages}
