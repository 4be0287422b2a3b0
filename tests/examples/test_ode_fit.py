import runpy
from pathlib import Path

import numpy as np
import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "ode_fit.py"


def test_the_fit_recovers_the_rates():
    pytest.importorskip("scipy")
    example = runpy.run_path(str(EXAMPLE))
    np.testing.assert_allclose(example["main"](steps=100), example["TRUE_RATES"], rtol=0.05)
