"""Time single features beside NumPy, PyTorch and JAX, and list where jitgrad stands worst.

Each library holds its own arrays before the clock starts, and returns C-ordered results. The exit status is 1 if the
results of a row disagree, or if anything but a peer fails to run.
"""

import sys

from benchmarks import lengths, report
from benchmarks.expressions import FEATURES
from benchmarks.selection import Selection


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
    selection = Selection("features", __doc__, FEATURES, seconds=0.1, others=("gpt_lengths",))
    selection.parser.add_argument("--worst", type=int, default=15, help="the number of ratios to list (default: 15)")
    if rows := selection.parse().measure():
        print("\n" + report.table("microseconds a call", rows))
        worst = [
            [feature, name, f"{ratio:.2f}x"] for ratio, feature, name in standings(rows)[: selection.arguments.worst]
        ]
        print("\n" + report.aligned([["worst", "fastest other", "its time / jitgrad"], *worst]))
    passed = all(row.passed for row in rows.values())
    if "gpt_lengths" in selection.rows and (steppers := [x for x in selection.frameworks if x in lengths.NAMES]):
        text, agree = lengths.table(steppers)
        print("\n" + text)
        passed = passed and agree
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
