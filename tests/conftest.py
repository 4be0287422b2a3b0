import os
from functools import partial

import pytest
from oracles import eagerly

import jitgrad as jg

BACKENDS = os.environ.get("JITGRAD_TEST_BACKENDS", "numpy,cpu").split(",")


@pytest.fixture(params=BACKENDS)
def backend(request):
    """The name of each backend under test."""
    return request.param


@pytest.fixture(params=["eager", *BACKENDS])
def transform(request):
    """Each way to run a function on traced arrays: eagerly, and compiled for each backend."""
    return eagerly if request.param == "eager" else partial(jg.jit, backend=request.param)
