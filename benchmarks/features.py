"""Time single features beside NumPy, PyTorch and JAX, and list where jitgrad stands worst.

Each library holds its own arrays before the clock starts, and returns C-ordered results. The exit status is 1 if the
results of a row disagree, or if anything but a peer fails to run.
"""

import argparse
import sys
from importlib.util import find_spec

from benchmarks import lengths, report
from benchmarks.expressions import FEATURES, Feature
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


def time_features(features: dict[str, Feature], names: list[str], seconds: float, listed: int) -> bool:
    names = [name for name in names if any(name in feature.frameworks for feature in features.values())]
    results = measure_all(features, names, "cpu", seconds, rounds=1)
    rows = {name: report.summarize(features[name], rounds) for name, rounds in results.items()}
    print("\n" + report.table("microseconds a call", rows))
    worst = [[feature, name, f"{ratio:.2f}x"] for ratio, feature, name in standings(rows)[:listed]]
    print("\n" + report.aligned([["worst", "fastest other", "its time / jitgrad"], *worst]))
    return all(row.passed for row in rows.values())


def main() -> int:
    every = [*FEATURES, "gpt_lengths"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.features", description=__doc__)
    add = parser.add_argument
    add("starts", nargs="*", metavar="feature", help=f"a name or its start (default: all): {', '.join(every)}")
    add("--only", nargs="+", choices=NAMES, metavar="FRAMEWORK", help=f"any of {', '.join(NAMES)}")
    add("--seconds", type=float, default=0.1, help="time on each feature, for each framework (default: 0.1)")
    add("--worst", type=int, default=15, help="the number of ratios to list (default: 15)")
    arguments = parser.parse_args()
    for start in arguments.starts:
        if not any(name.startswith(start) for name in every):
            parser.error(f"no feature's name starts with {start}")
    chosen = [name for name in every if name.startswith(tuple(arguments.starts) or "")]
    names = arguments.only or [name for name in NAMES if find_spec(FRAMEWORKS[name].package)]

    print(report.facts("Machine", report.machine(names, "cpu")), flush=True)
    features = {name: FEATURES[name] for name in chosen if name in FEATURES}
    passed = not features or time_features(features, names, arguments.seconds, arguments.worst)
    if "gpt_lengths" in chosen and (steppers := [name for name in names if name in lengths.NAMES]):
        text, agree = lengths.table(steppers)
        print("\n" + text)
        passed = passed and agree
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
