"""Runs a range of random programs, and prints each that fails as a script. From tests/: `python -m fuzz 0 1000`.

A gradient at an exact tie follows a convention that differences cannot see, so such a program may fail and be right.
"""

import argparse
import sys
from collections import Counter

from backends.cuda import polling  # noqa: F401
from fuzz.nesting import random_script
from fuzz.search import report

from jitgrad import backends

parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
parser.add_argument("start", type=int, help="the first seed")
parser.add_argument("stop", type=int, help="one past the last seed")
parser.add_argument("--backend", choices=backends.NAMES, default="numpy")
parser.add_argument("--largest", type=int, help="skip programs that hold more elements in all, as a simulator must")
parser.add_argument("--tries", type=int, default=150, help="how many smaller scripts to try for each failure")
parser.add_argument("--verbose", action="store_true", help="print each seed first, to find one that crashes")
options = parser.parse_args()

counts = Counter()
for seed in range(options.start, options.stop):
    if options.largest and random_script(seed).size > options.largest:
        continue
    if options.verbose:
        print(f"seed {seed}", file=sys.stderr, flush=True)
    if failure := report(seed, options.backend, counts, options.tries):
        print(failure, flush=True)
    counts.update(programs=1, failures=int(bool(failure)))
print(f"# {counts['programs']} programs on {options.backend}, of which {counts['failures']} failed")
print(f"# {counts['vague']} of {counts['elements']} elements, in {counts['vague_programs']} programs, passed 1% off")
sys.exit(bool(counts["failures"]))
