"""A seeded sample of the programs. `python -m fuzz.sizes`, from tests/, runs any range of them."""

import pytest
from fuzz.sizes.programs import assert_right


@pytest.mark.sampled(every=10)
@pytest.mark.parametrize("seed", range(20))
def test_random_programs_are_right_at_every_size(backend, seed):
    assert_right(seed, backend)


def test_borders_may_be_equal_at_some_sizes_only():
    assert_right(487, "cpu")
