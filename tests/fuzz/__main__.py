"""Runs a range of random programs, and prints each that fails as a script. From tests/: `python -m fuzz 0 1000`.

It also fails if too many of the passes rest on a widened tolerance or a skipped comparison.
"""

import argparse
import sys

from backends.cuda import polling  # noqa: F401
from fuzz.nesting import random_script
from fuzz.search import report
from fuzz.tally import Tally

from jitgrad import backends
from jitgrad.lower import validate

parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
parser.add_argument("start", type=int, help="the first seed")
parser.add_argument("stop", type=int, help="one past the last seed")
parser.add_argument("--backend", choices=[*backends.NAMES, "eager"], default="numpy", help="numpy includes eager code")
parser.add_argument("--largest", type=int, help="skip programs that hold more elements in all, as a simulator must")
parser.add_argument("--tries", type=int, default=150, help="how many smaller scripts to try for each failure")
parser.add_argument("--verbose", action="store_true", help="print each seed first, to find one that crashes")
options = parser.parse_args()

validate.enabled = True
tally = Tally()
for seed in range(options.start, options.stop):
    if options.largest and random_script(seed).size > options.largest:
        continue
    if options.verbose:
        print(f"seed {seed}", file=sys.stderr, flush=True)
    if failure := report(seed, options.backend, tally, options.tries):
        print(failure, flush=True)
print(f"# On {options.backend}, {tally}")
sys.exit(bool(tally["failed"] or tally.too_weak))
