"""autograd, which records NumPy calls as they run."""

import autograd
import autograd.numpy as anp

from benchmarks.derivatives import Derivative
from benchmarks.objectives import Library


def build(workload: Derivative, device: str):
    return workload.transformed(Library(anp), autograd)
