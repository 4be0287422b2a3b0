"""Time single features beside NumPy, PyTorch and JAX, and list where jitgrad stands worst.

Each library holds its own arrays before the clock starts, and returns C-ordered results. The exit status is 1 if the
results of a row disagree, or if anything but a peer fails to run.
"""

import argparse
import sys
from fnmatch import fnmatch
from importlib.util import find_spec

from benchmarks import report
from benchmarks.expressions import FEATURES
from benchmarks.frameworks import FRAMEWORKS
from benchmarks.measure import measure_all

NAMES = [name for name in FRAMEWORKS if any(name in feature.frameworks for feature in FEATURES.values())]


def standings(rows: dict[str, report.Row]) -> list[tuple[float, str, str]]:
    """Worst first: the time of the fastest of the others over jitgrad's, the feature, and which of them that is."""
    found = []
    for feature, row in rows.items():
        others = {name: time for name, time in row.microseconds.items() if name != "jitgrad"}
        if row.results_agree and others and "jitgrad" in row.microseconds:
            fastest = min(others, key=others.__getitem__)
            found.append((others[fastest] / row.microseconds["jitgrad"], feature, fastest))
    return sorted(found)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.features", description=__doc__)
    add = parser.add_argument
    add("features", nargs="*", metavar="feature", help=f"a name or its start (default: all): {', '.join(FEATURES)}")
    add("--only", nargs="+", choices=NAMES, metavar="FRAMEWORK", help=f"any of {', '.join(NAMES)}")
    add("--seconds", type=float, default=0.1, help="time on each feature, for each framework (default: 0.1)")
    add("--worst", type=int, default=15, help="the number of ratios to list (default: 15)")
    arguments = parser.parse_args()
    features = {}
    for start in arguments.features or [""]:
        matches = {name: feature for name, feature in FEATURES.items() if fnmatch(name, f"{start}*")}
        if not matches:
            parser.error(f"no feature's name starts with {start}")
        features |= matches
    names = arguments.only or [name for name in NAMES if find_spec(FRAMEWORKS[name].package)]
    names = [name for name in names if any(name in feature.frameworks for feature in features.values())]

    results = measure_all(features, names, "cpu", arguments.seconds, rounds=1)
    rows = {name: report.summarize(features[name], rounds) for name, rounds in results.items()}
    print(report.facts("\nMachine", report.machine(names, "cpu")))
    print("\n" + report.table("microseconds a call", rows))
    worst = [[feature, name, f"{ratio:.2f}x"] for ratio, feature, name in standings(rows)[: arguments.worst]]
    print("\n" + report.aligned([["worst", "fastest other", "its time / jitgrad"], *worst]))
    return 0 if all(row.passed for row in rows.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
