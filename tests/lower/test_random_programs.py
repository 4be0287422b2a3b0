import pytest
from lower.random_programs import SPLITTING, assert_agrees_with_plain_numpy

from jitgrad import backends


@pytest.mark.parametrize("first", range(0, 600, 100))
def test_lowering_keeps_the_meaning_of_random_programs(first):
    for seed in range(first, first + 100):
        assert_agrees_with_plain_numpy(seed, ["numpy"], longest=40)


@pytest.mark.parametrize("seed", range(1000, 1040))
def test_a_random_program_agrees_with_the_numpy_backend_and_plain_numpy(backend, seed):
    assert_agrees_with_plain_numpy(seed, {backend, "numpy"})


@pytest.mark.parametrize("seed", range(2000, 2020))
def test_splitting_every_reduction_and_product_changes_no_result(backend, seed, monkeypatch):
    tuning = SPLITTING
    if backend == "numpy":  # it runs a reduction whole
        tuning = backends.load(backend).TUNING._replace(matmul_parts=SPLITTING.matmul_parts)
    monkeypatch.setattr(backends.load(backend), "TUNING", tuning)
    assert_agrees_with_plain_numpy(seed, [backend])
