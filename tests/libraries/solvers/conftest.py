from functools import partial

import pytest
from oracles import eagerly

import jitgrad as jg
from jitgrad.trace.evaluation import Evaluation


@pytest.fixture(autouse=True)
def no_promotion(request, monkeypatch):
    """A function that a solver calls often is compiled, which only the native cases wait for."""
    if "backend" not in request.fixturenames:
        monkeypatch.setattr(Evaluation, "compiler", lambda *nodes: None)


@pytest.fixture(params=["eager", pytest.param("numpy", marks=pytest.mark.slow)])
def interpreted(request):
    return eagerly if request.param == "eager" else partial(jg.jit, backend="numpy")
