"""A seeded sample of the random functions. `python -m fuzz.control`, from tests/, runs any range of them."""

import collections

import pytest
from fuzz.control.judge import report


@pytest.mark.parametrize("first", [0, 12])
def test_random_branches_and_loops_mean_what_they_do_in_python(first, tmp_path):
    counts = collections.Counter()
    for seed in range(first, first + 12):
        assert not (failure := report(seed, "numpy", tmp_path, counts)), failure
    assert counts["has control in its graph"] >= 8 and counts["fell back"] <= 6, counts
