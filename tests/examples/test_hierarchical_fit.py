import numpy as np
import pytest

pytest.importorskip("scipy")


def test_the_estimates_are_within_three_standard_errors_of_the_truth(example):
    estimates, errors = example.main(groups=200)
    for name, truth in example.TRUTH.items():
        assert np.all(abs(estimates[name] - truth) < 3 * errors[name])
        assert np.all(errors[name] < 0.15)
