"""The norms of images, whose gradients come from two sums."""

import numpy as np
import pytest
from oracles import assert_same, fetched, normal

import jitgrad as jg
from jitgrad import nn
from jitgrad.lower.program import Fused

NORMS = {"batch": nn.batch_norm, "group": lambda x, *affine: nn.group_norm(x, 2, *affine)}


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_has_second_derivatives(name):
    jg.check_grads(lambda *xs: np.sin(NORMS[name](*xs)), (normal(2, 4, 3), normal(4), normal(4, seed=1)), 2)


@pytest.mark.parametrize("name", NORMS)
def test_a_large_mean_costs_only_its_own_rounding(transform, name):
    x = normal(4, 4, 40).astype(np.float32) + 1000
    np.testing.assert_allclose(fetched(transform(NORMS[name])(x)), NORMS[name](x - np.float64(1000)), atol=2e-4)


def test_an_example_that_is_dropped_may_hold_nan(transform):
    gradients = jg.grad(lambda x, *affine: (nn.relu(nn.group_norm(x, 2, *affine))[1:] ** 2).sum(), (0, 1, 2))
    x, affine = normal(3, 4, 5), (normal(4), normal(4, seed=1))
    expected, x[0] = gradients(x, *affine), np.nan
    assert_same(transform(gradients)(x, *affine), expected)


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_its_activation_and_their_gradients_take_four_sums_over_the_image(name):
    def both(x, seed, *affine):
        y, pullback = jg.vjp(lambda x, *affine: nn.relu(NORMS[name](np.moveaxis(x, -1, 1), *affine)), x, *affine)
        return np.moveaxis(y, 1, -1), pullback(np.moveaxis(seed, -1, 1))

    x, scale = normal(8, 32, 32, 16, dtype=np.float32), normal(16, dtype=np.float32)
    program = jg.jit(both).program(x, x, scale, scale)
    passes = [step for step in program.instructions if isinstance(step, Fused) and step.size == x.size]
    assert sum(step.reduces for kernel in passes for step in kernel.steps) == 4
    assert len(passes) <= 5
