import numpy as np
import pytest


@pytest.mark.slow
def test_the_fit_recovers_the_rates(example):
    np.testing.assert_allclose(example.main(), example.TRUE_RATES, rtol=0.05)
