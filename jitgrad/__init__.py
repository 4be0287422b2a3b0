"""Automatic differentiation for NumPy code, compiled by Numba."""

from jitgrad import nn, optim
from jitgrad.compiled import jit
from jitgrad.errors import BackendError, TraceError
from jitgrad.gradients.transforms import grad, stop_gradient, value_and_grad
from jitgrad.trace.variable import Variable

__all__ = ["BackendError", "TraceError", "Variable", "grad", "jit", "nn", "optim", "stop_gradient", "value_and_grad"]
