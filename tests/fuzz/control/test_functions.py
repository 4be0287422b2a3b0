"""A seeded sample of the random functions. `python -m fuzz.control`, from tests/, runs any range of them."""

import collections

from fuzz.control.judge import report


def test_random_branches_and_loops_mean_what_they_do_in_python(tmp_path):
    counts = collections.Counter()
    for seed in range(15):
        assert not (failure := report(seed, "numpy", tmp_path, counts)), failure
    assert counts["has control in its graph"] >= 10 and counts["fell back"] <= 8, counts
