import runpy
from pathlib import Path

import numpy as np

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_guided_backpropagation_marks_the_bar(backend):
    row, plain, guided = runpy.run_path(str(EXAMPLES / "guided_backpropagation.py"))["main"](100, backend)
    assert guided.mean(1).argmax() == row
    assert not np.allclose(plain, guided)


def test_binary_weights_learn_with_the_estimator(backend):
    before, after = runpy.run_path(str(EXAMPLES / "straight_through.py"))["main"](16, 50, backend)
    assert before < 0.75
    assert after > 0.99
