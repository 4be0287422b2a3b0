"""Time whole programs beside the fastest other way to write each.

The exit status is 1 if the results of a row disagree, or if anything but a peer fails to run.
"""

import statistics
import sys

from benchmarks import report
from benchmarks.programs import PROGRAMS
from benchmarks.selection import Selection


def main() -> int:
    selection = Selection("programs", __doc__, PROGRAMS, seconds=1.0).parse()
    rows = selection.measure()
    print("Median microseconds a call\n\n" + report.tables(rows))
    if ratios := [ratio for row in rows.values() for ratio in row.ratios.values()]:
        print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.2f}x")
    return 0 if all(row.passed for row in rows.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
