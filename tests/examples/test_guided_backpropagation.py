import numpy as np


def test_guided_backpropagation_marks_the_bar(example, backend):
    row, plain, guided = example.main(100, backend)
    assert guided.mean(1).argmax() == row
    assert not np.allclose(plain, guided)
