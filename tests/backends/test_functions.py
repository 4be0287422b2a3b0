import numpy as np
import pytest
from backends.numerics import FLOATS, ULPS, assert_accurate

import jitgrad as jg


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", ULPS)
def test_a_function_is_within_a_few_ulps_over_its_whole_range(backend, name, dtype):
    assert_accurate(backend, name, dtype)


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64, np.uint32, np.uint64])
def test_integer_division_never_traps(backend, dtype):
    info = np.iinfo(dtype)
    near_inexact = [2**53 - 1, 2**53 + 1, -(2**53) - 1, 2**52]  # a float64 holds only some of these
    values = np.concatenate(
        [np.array([info.min, info.max], dtype), np.array([0, 1, 7, -1, -7, *near_inexact]).astype(dtype)]
    )
    found = jg.jit(lambda a, b: (a // b, a % b), backend=backend)(values[:, None], values)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal([np.asarray(x) for x in found], np.divmod(values[:, None], values))
