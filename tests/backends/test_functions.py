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


@pytest.mark.parametrize("dtype", [np.int32, np.uint32])
def test_division_of_many_integers_by_one(backend, dtype):
    info, divide = np.iinfo(dtype), jg.jit(lambda a, b: (a // b, a % b), backend=backend)
    for divisor in np.array([1, 3, 7, 49, 103, 65_537, info.max, info.min + 1, -1, -49]).astype(dtype):
        multiples = np.linspace(info.min, info.max, 50).astype(np.int64) // int(divisor) * int(divisor)
        values = np.concatenate([multiples - 1, multiples, multiples + 1, [info.min, info.max]]).astype(dtype)
        with np.errstate(over="ignore"):
            np.testing.assert_array_equal(divide(values, divisor), np.divmod(values, divisor))
