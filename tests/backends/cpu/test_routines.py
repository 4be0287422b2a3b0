"""LAPACK beside other libraries, threads and `fork`."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.linalg.cython_lapack
from isolation import TIMEOUT, isolated
from oracles import assert_same, normal

import jitgrad as jg
from jitgrad import system

LAPACK = scipy.show_config("dicts")["Build Dependencies"]["lapack"]["name"]


def openblas():
    libraries = system.dependencies(scipy.linalg.cython_lapack.__file__)
    return next(x for x in libraries if hasattr(x, "scipy_openblas_get_num_threads"))


def invert_everywhere():
    openblas().scipy_openblas_set_num_threads(2)
    invert, before = jg.jit(lambda a: np.linalg.inv(a)), dict(os.environ)
    stacks = [normal(*shape) + 30 * np.eye(shape[-1]) for shape in [(400, 400), (300, 20, 20), (3000, 3, 3)]]
    expected = list(map(np.linalg.inv, stacks))
    with ThreadPoolExecutor(3) as threads:
        assert_same(list(threads.map(invert, stacks * 3)), expected * 3, 1e-10)
    assert os.environ == before and openblas().scipy_openblas_get_num_threads() == 2
    if system.WINDOWS:
        return
    child = os.fork()
    signal.alarm(TIMEOUT)
    assert_same(list(map(invert, stacks)), expected, 1e-10)
    if not child:
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.skipif(LAPACK != "scipy-openblas", reason="it counts OpenBLAS's threads")
def test_lapack_keeps_its_settings_and_survives_threads_and_fork():
    isolated(invert_everywhere, JITGRAD_NUM_THREADS=3)
