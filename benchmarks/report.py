"""From measurements to one table: times, ratios, whether the losses agree, and the machine they come from."""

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

from benchmarks.frameworks import FRAMEWORKS
from benchmarks.measure import Measurement

LOSS_TOLERANCE = 1e-3
# A spinning thread pool that shares its cores with other work can run a hundred times slower.
BUSY_LOAD = 0.2
# A ratio is the shortest time among the first names over the time of the last.
RATIOS = {
    "fastest peer / jitgrad": ([name for name, framework in FRAMEWORKS.items() if framework.is_peer], "jitgrad"),
    "jitgrad-numpy / jitgrad": (["jitgrad-numpy"], "jitgrad"),
    "jitgrad-numpy / numpy": (["jitgrad-numpy"], "numpy"),
}


@dataclass
class Row:
    microseconds: dict[str, float]
    ratios: dict[str, float]
    errors: dict[str, str]
    losses_agree: bool
    rounds: dict[str, list[Measurement]]

    @property
    def passed(self) -> bool:
        """A peer may fail to run a workload; the project's own code may not."""
        return self.losses_agree and all(FRAMEWORKS[name].is_peer for name in self.errors)


def summarize(rounds: dict[str, list[Measurement]]) -> Row:
    errors = {name: run.error for name, runs in rounds.items() for run in runs if run.error}
    finished = {name: runs for name, runs in rounds.items() if name not in errors}
    times = {name: statistics.median(run.microseconds for run in runs) for name, runs in finished.items()}
    losses = [run.losses for runs in finished.values() for run in runs]
    agree = not losses or bool(np.all(np.ptp(losses, axis=0) <= LOSS_TOLERANCE))
    ratios = {
        title: min(times[name] for name in above if name in times) / times[below]
        for title, (above, below) in RATIOS.items()
        if agree and below in times and times.keys() & above
    }
    return Row(times, ratios, errors, agree, rounds)


def table(rows: dict[str, Row], names: list[str]) -> str:
    titles = [title for title, (above, below) in RATIOS.items() if below in names and set(above) & set(names)]
    lines, notes = [["workload", *names, *titles]], []
    for workload, row in rows.items():
        cells = {name: f"{time:,.1f}" for name, time in row.microseconds.items()}
        cells |= {title: f"{ratio:.2f}x" for title, ratio in row.ratios.items()}
        label = workload if row.losses_agree else f"{workload} (does not count)"
        lines.append([label, *(cells.get(column, "-") for column in names + titles)])
        notes += [f"{workload}, {name}: {error}" for name, error in row.errors.items()]
        notes += [
            f"{workload}, {name}: other processes kept the machine busy, so this time may be too long"
            for name, runs in row.rounds.items()
            if statistics.median(run.other_load for run in runs) > BUSY_LOAD
        ]
        if not row.losses_agree:
            notes.append(f"{workload}: the losses differ by more than {LOSS_TOLERANCE}")
            for name in row.microseconds:
                # Rounds that repeat the same losses share a line.
                runs = {" ".join(f"{loss:.5f}" for loss in run.losses) for run in row.rounds[name]}
                notes += [f"  {name:<14} {losses}" for losses in sorted(runs)]
    first_width, *widths = (max(map(len, column)) for column in zip(*lines))
    text = ["  ".join([label.ljust(first_width), *map(str.rjust, cells, widths)]) for label, *cells in lines]
    return "\n".join([*text, "", *notes]).rstrip()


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
    if device == "cuda" and shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        facts["gpu"] = subprocess.run(query, capture_output=True, text=True).stdout.partition("\n")[0]
    packages = ["numpy", "numba", *(FRAMEWORKS[name].package for name in names)]
    return facts | {"python": platform.python_version()} | {package: version(package) for package in packages}
