"""Runs random programs at changing sizes, and prints each that fails. From tests/: `python -m fuzz.sizes 0 100`."""

import argparse
import sys
import traceback

from fuzz.sizes.programs import assert_right, source_of

from jitgrad import backends
from jitgrad.lower import validate

parser = argparse.ArgumentParser(prog="python -m fuzz.sizes", description=__doc__)
parser.add_argument("start", type=int, help="the first seed")
parser.add_argument("stop", type=int, help="one past the last seed")
parser.add_argument("--backend", choices=backends.NAMES, default="numpy")
options = parser.parse_args()

validate.enabled = True
failed = 0
for seed in range(options.start, options.stop):
    try:
        assert_right(seed, options.backend)
    except Exception:
        failed += 1
        print(f"# Seed {seed}\n{source_of(seed)}\n{traceback.format_exc(-3)}", flush=True)
print(f"# {failed} of {options.stop - options.start} failed")
sys.exit(bool(failed))
