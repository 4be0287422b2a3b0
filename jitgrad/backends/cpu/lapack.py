"""OpenBLAS's number of threads, which kernels share with the user's own calls of SciPy.

The first kernel to start notes the number, each one lowers it to what its work repays, and the last to end restores it.
"""

import ctypes
import functools
import os

import numpy as np

from jitgrad.backends.cpu.blocks import LapackThreads
from jitgrad.graph.lapack import library

_state = np.zeros(len(LapackThreads), np.int64)


@functools.cache
def threads() -> int:
    """The address of the `LapackThreads`. It is zero if SciPy was built on another library, which then has its way."""
    linked = ctypes.CDLL(library().cython_lapack.__file__)
    for prefix in ("scipy_openblas", "openblas"):
        if hasattr(linked, f"{prefix}_set_num_threads"):
            for place, verb in ((LapackThreads.GET, "get"), (LapackThreads.SET, "set")):
                _state[place] = ctypes.cast(linked[f"{prefix}_{verb}_num_threads"], ctypes.c_void_p).value
            os.register_at_fork(after_in_child=_forget_callers)
            return _state.ctypes.data
    return 0


def _forget_callers() -> None:
    """The kernels that other threads were running never end in a forked child."""
    if _state[LapackThreads.CALLERS]:
        ctypes.CFUNCTYPE(None, ctypes.c_int)(int(_state[LapackThreads.SET]))(int(_state[LapackThreads.BEFORE]))
    _state[[LapackThreads.LOCK, LapackThreads.CALLERS]] = 0
