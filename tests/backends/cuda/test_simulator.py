"""The public interface with no GPU: under Numba's simulator, or else with a clear error."""

import sys

import numpy as np
import pytest
from backends.cuda.scenarios import SCENARIOS
from isolation import isolated, simulated

import jitgrad as jg


def simulate(number):
    SCENARIOS[number]()


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.slow
def test_under_the_simulator(scenario):
    simulated(simulate, SCENARIOS.index(scenario))


def try_without(module):
    if module:
        sys.modules[module] = None
    state = jg.Variable(np.ones(2))
    with pytest.raises(jg.BackendError) as caught:
        jg.jit(lambda: state.assign(state * 2), "cuda")()
    assert state.numpy().tolist() == [1, 1]
    print(caught.value)


def test_a_missing_extra_is_named():
    assert "needs the `cuda` extra" in isolated(try_without, "cuda")


def test_a_missing_gpu_is_named():
    pytest.importorskip("numba_cuda")
    assert "no usable NVIDIA GPU" in isolated(try_without, "", CUDA_VISIBLE_DEVICES="")
