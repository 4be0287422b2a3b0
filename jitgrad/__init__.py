"""Automatic differentiation for NumPy code, compiled by Numba."""

import importlib as _importlib
from typing import TYPE_CHECKING as _TYPE_CHECKING

from jitgrad import libraries, linalg, nn, optim, porting_hints, random  # noqa: F401
from jitgrad.autodiff.batching import vmap
from jitgrad.autodiff.callback import callback
from jitgrad.autodiff.checking import check_grads
from jitgrad.autodiff.checkpoint import checkpoint
from jitgrad.autodiff.control import cond, scan, while_loop
from jitgrad.autodiff.custom import custom_gradient
from jitgrad.autodiff.jacobians import hessian, hvp, jacobian, jvp, vjp
from jitgrad.autodiff.overrides import gradient_override_map, register_gradient
from jitgrad.autodiff.tape import GradientTape, gradients
from jitgrad.autodiff.transforms import grad, stop_gradient, value_and_grad
from jitgrad.compiled import jit
from jitgrad.compiled.settings import debug_nans, get_num_threads, set_num_threads
from jitgrad.errors import BackendError, CheckpointError, TraceError
from jitgrad.libraries.sparse_derivatives import sparse_hessian, sparse_jacobian
from jitgrad.pytorch import from_torch
from jitgrad.saving import load, save
from jitgrad.trace.flat import ravel
from jitgrad.trace.variable import Variable
from jitgrad.training import History, fit

if _TYPE_CHECKING:
    from jitgrad import distributed
else:
    _absent = vars()["__getattr__"]  # from `porting_hints`

    def __getattr__(name: str) -> object:
        # Under a launcher it makes an exception end every rank, which independent tasks do not want.
        return _importlib.import_module("jitgrad.distributed") if name == "distributed" else _absent(name)


__all__ = [
    "BackendError",
    "CheckpointError",
    "GradientTape",
    "History",
    "TraceError",
    "Variable",
    "callback",
    "check_grads",
    "checkpoint",
    "cond",
    "custom_gradient",
    "debug_nans",
    "distributed",
    "fit",
    "from_torch",
    "get_num_threads",
    "grad",
    "gradient_override_map",
    "gradients",
    "hessian",
    "hvp",
    "jacobian",
    "jit",
    "jvp",
    "linalg",
    "load",
    "nn",
    "optim",
    "random",
    "ravel",
    "register_gradient",
    "save",
    "scan",
    "set_num_threads",
    "sparse_hessian",
    "sparse_jacobian",
    "stop_gradient",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]
