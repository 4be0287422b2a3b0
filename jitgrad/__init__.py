"""Automatic differentiation for NumPy code, compiled by Numba."""

import jitgrad.gradients.linalg  # noqa: F401
from jitgrad import nn, optim
from jitgrad.compiled import jit
from jitgrad.errors import BackendError, TraceError
from jitgrad.gradients.batching import *  # noqa: F403
from jitgrad.gradients.checking import *  # noqa: F403
from jitgrad.gradients.checkpoint import *  # noqa: F403
from jitgrad.gradients.control import *  # noqa: F403
from jitgrad.gradients.custom import *  # noqa: F403
from jitgrad.gradients.jacobians import *  # noqa: F403
from jitgrad.gradients.tape import *  # noqa: F403
from jitgrad.gradients.transforms import grad, stop_gradient, value_and_grad
from jitgrad.trace.flat import *  # noqa: F403
from jitgrad.trace.variable import Variable

__all__ = ["BackendError", "TraceError", "Variable", "grad", "jit", "nn", "optim", "stop_gradient", "value_and_grad"]
