"""Runs random functions with branches and loops, and prints faults. From tests/: `python -m fuzz.control 0 99`."""

import argparse
import collections
import sys
import tempfile
from pathlib import Path

from backends.cuda import polling  # noqa: F401
from fuzz.control.judge import report

from jitgrad import backends
from jitgrad.lower import validate

parser = argparse.ArgumentParser(prog="python -m fuzz.control", description=__doc__)
parser.add_argument("start", type=int, help="the first seed")
parser.add_argument("stop", type=int, help="one past the last seed")
parser.add_argument("--backend", choices=backends.NAMES, default="numpy")
parser.add_argument("--tries", type=int, default=150, help="how many smaller functions to try for each failure")
options = parser.parse_args()

validate.enabled = True
counts = collections.Counter()
with tempfile.TemporaryDirectory() as folder:
    for seed in range(options.start, options.stop):
        if failure := report(seed, options.backend, Path(folder), counts, options.tries):
            print(failure, flush=True)
print(f"# On {options.backend}:", ", ".join(f"{count} {what}" for what, count in counts.most_common()))
sys.exit(bool(counts["failed"]))
