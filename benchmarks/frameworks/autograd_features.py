"""autograd, for the eager gradients."""

import autograd
import autograd.numpy

from benchmarks.expressions import Feature


def build(feature: Feature, device: str):
    return feature.function({"xp": autograd.numpy, "grad": autograd.grad})
