"""Draw sizes at random for each workload, time them beside the peers, and list the worst ratios first.

Widths run from a quarter to ten times the usual, batches from 1 to 4,096, and a quarter of the draws change the dtype.
The exit status is 1 if any case is slower than the fastest peer, or if its results disagree.
"""

import argparse
import contextlib
import math
import statistics
import sys
from dataclasses import asdict
from importlib.util import find_spec

import numpy as np

from benchmarks import report
from benchmarks.derivatives import DERIVATIVES
from benchmarks.frameworks import FRAMEWORKS
from benchmarks.measure import AnyWorkload, measure_all
from benchmarks.workloads import WORKLOADS, Workload

USUAL = WORKLOADS | {name: DERIVATIVES[name] for name in ("rosenbrock", "mixture")}
PEERS = [name for name, framework in FRAMEWORKS.items() if framework.is_peer and "cpu" in framework.devices]
RATIO = "fastest peer / jitgrad"
LARGEST_BATCH = 4096
MOST_FLOPS, MOST_ELEMENTS = 2e10, 1e7  # these bound the time of a case
SMALL_CHOICES = {"colours": (1, 3), "kernel": (3, 5, 7), "pool": (2, 3), "blocks": (1, 2, 4), "heads": (1, 2, 3, 4, 8)}


def _between(random: np.random.Generator, low: float, high: float) -> int:
    return max(1, round(math.exp(random.uniform(math.log(low), math.log(high)))))


def _changes(random: np.random.Generator, workload: AnyWorkload) -> dict:
    changes = {}
    for key, usual in asdict(workload).items():
        if key == "batch" and usual:
            changes[key] = _between(random, 1, LARGEST_BATCH)
        elif key in SMALL_CHOICES:
            changes[key] = int(random.choice(SMALL_CHOICES[key]))
        elif key in ("sizes", "channels"):
            changes[key] = tuple(_between(random, size / 4, size * 10) for size in usual)
        elif type(usual) is int and key != "expansion":
            changes[key] = _between(random, usual / 4, usual * 10)
        elif key == "dtype" and random.random() < 0.25:
            changes[key] = "float64" if usual == "float32" else "float32"
    return changes


def draw(name: str, seed: int) -> tuple[str, AnyWorkload]:
    """A case, and its label."""
    random = np.random.default_rng([seed, *name.encode()])
    while True:
        changes = _changes(random, USUAL[name])
        with contextlib.suppress(ValueError):  # the sizes do not suit each other
            case = USUAL[name].changed(**changes)
            if case.flops <= MOST_FLOPS if isinstance(case, Workload) else math.prod(case.sizes) <= MOST_ELEMENTS:
                settings = (f"{key}={','.join(map(str, np.atleast_1d(value)))}" for key, value in changes.items())
                return " ".join([name, *settings]), case


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="workload", help=f"any of {', '.join(USUAL)} (default: all)")
    parser.add_argument("--draws", type=int, default=4, help="cases for each workload (default: 4)")
    parser.add_argument("--seed", type=int, default=0, help="of the first draw (default: 0)")
    parser.add_argument("--peers", nargs="+", choices=PEERS, help="(default: all that are installed)")
    parser.add_argument("--seconds", type=float, default=0.3, help="time on each case (default: 0.3)")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(USUAL):
        parser.error(f"no workload is called {min(unknown)}")
    seeds = range(arguments.seed, arguments.seed + arguments.draws)
    cases = dict(draw(name, seed) for name in arguments.workloads or USUAL for seed in seeds)
    names = ["jitgrad", *(arguments.peers or [name for name in PEERS if find_spec(FRAMEWORKS[name].package)])]

    results = measure_all(cases, names, "cpu", arguments.seconds, rounds=1)
    rows = {label: report.summarize(cases[label], rounds) for label, rounds in results.items()}
    ratios = {label: row.ratios.get(RATIO, 0.0) for label, row in rows.items()}
    print(report.facts("\nMachine", report.machine(names, "cpu")))
    print("\n" + report.table("median microseconds", {label: rows[label] for label in sorted(rows, key=ratios.get)}))
    if counted := list(filter(None, ratios.values())):
        print(f"\nGeometric mean of {len(counted)} cases: {statistics.geometric_mean(counted):.2f}x")
    return 0 if all(ratio >= 1 for ratio in ratios.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
