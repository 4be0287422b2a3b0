import numpy as np
import pytest
from oracles import normal

import jitgrad as jg
from jitgrad.lower.program import Fused


@pytest.mark.parametrize("rows", [1024, 1027])
@pytest.mark.parametrize("transposed", [False, True])
def test_one_kernel_reads_a_large_matrix_at_four_places(rows, transposed):
    w, x = normal(rows, 256), normal(rows if transposed else 256)
    f = jg.jit(lambda w, x: x @ w if transposed else w @ x, "numpy")
    np.testing.assert_allclose(f(w, x), f.function(w, x), atol=1e-11)
    kernels = [y for y in f.program(w, x).instructions if isinstance(y, Fused)]
    assert max(sum(access.memory.shape == w.shape for access in y.operands) for y in kernels) == 4
