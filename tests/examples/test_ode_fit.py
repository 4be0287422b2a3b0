import numpy as np
import pytest

pytest.importorskip("scipy")


def test_the_fit_recovers_the_rates(example):
    np.testing.assert_allclose(example.main(steps=100), example.TRUE_RATES, rtol=0.05)
