"""Branches under `vmap`."""

import math

import numpy as np
import pytest
from oracles import assert_same

import jitgrad as jg
from jitgrad.lower.program import Jump


def test_short_sides_run_for_every_example_and_harm_none(backend):
    def root(w, x):
        return math.sqrt(x) * np.log(w * x) if x > 0 else w * x

    xs, both = (
        np.array([4.0, 0.0, -1.0]),
        jg.value_and_grad(lambda w, xs: jg.vmap(root, (None, 0))(w, xs).sum(), (0, 1)),
    )
    compiled = jg.jit(both, backend)
    assert_same(compiled(0.5, xs), (2 * np.log(2) - 0.5, (3.0, np.array([np.log(2) / 4 + 0.5, 0.5, 0.5]))))
    assert not any(isinstance(x, Jump) for x in compiled.program(0.5, xs).instructions)
    with pytest.raises(ValueError, match="math domain error"):
        np.asarray(jg.jit(jg.vmap(lambda x: math.sqrt(x) if x < 3 else x), backend)(xs))
