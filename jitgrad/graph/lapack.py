"""LAPACK and BLAS, from SciPy, which is imported on first use.

Its functions take every argument by address, and their integers have 32 bits.
"""

import ctypes
import functools
import os
import threading
from types import ModuleType

import numpy as np

_PREFIXES = {"float32": "s", "float64": "d", "complex64": "c", "complex128": "z"}
_SPIN = "OPENBLAS_THREAD_TIMEOUT"

_importing = threading.RLock()  # a fork waits for it, or the child would inherit Python's own lock on the import
os.register_at_fork(before=_importing.acquire, after_in_parent=_importing.release, after_in_child=_importing.release)

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@functools.cache
def library() -> ModuleType:
    """`scipy.linalg`."""
    with _importing:
        # OpenBLAS reads this as it loads. Left alone, its idle threads spin for 2**26 cycles on cores that ours need.
        was_set = _SPIN in os.environ
        os.environ.setdefault(_SPIN, "18")
        try:
            import scipy.linalg.cython_blas
            import scipy.linalg.cython_lapack
        finally:
            if not was_set:
                del os.environ[_SPIN]
    return scipy.linalg


@functools.cache
def address(name: str, dtype: np.dtype) -> int:
    """Of a function such as `potrf` or `trsm`, in the given precision."""
    capsules = library().cython_lapack.__pyx_capi__ | library().cython_blas.__pyx_capi__
    capsule = capsules[_PREFIXES[dtype.name] + name]
    return _capsule_pointer(capsule, _capsule_name(capsule))
