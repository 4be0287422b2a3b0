"""LAPACK and BLAS, from a private copy of OpenBLAS.

The library comes in the `scipy-openblas32` wheel. Importing that package would publish its symbols to the whole
process, where they have the same names as SciPy's own, so the file is opened directly.
"""

import ctypes
import functools
import importlib.util
import os
from pathlib import Path

import numpy as np

from jitgrad.backends import preparing
from jitgrad.backends.cpu import pool
from jitgrad.errors import BackendError


@functools.cache
def _library() -> ctypes.CDLL:
    package = importlib.util.find_spec("scipy_openblas32")
    files = sorted(Path(package.origin).parent.glob("lib/libscipy_openblas*")) if package and package.origin else []
    if not files:
        raise BackendError("linear algebra on the CPU needs LAPACK: pip install scipy-openblas32")
    # OpenBLAS reads these as it loads. Left alone, its idle threads spin for 2**26 cycles on the cores that ours need.
    settings = {"OPENBLAS_NUM_THREADS": str(pool.shared.limit), "OPENBLAS_THREAD_TIMEOUT": "18"}
    with preparing:
        before = {name: os.environ[name] for name in settings if name in os.environ}
        os.environ.update(settings)
        try:
            return ctypes.CDLL(str(files[0]), ctypes.RTLD_LOCAL)
        finally:
            for name in settings.keys() - before.keys():
                del os.environ[name]
            os.environ.update(before)


def _address(name: str) -> int:
    return ctypes.cast(getattr(_library(), f"scipy_{name}"), ctypes.c_void_p).value or 0


def thread_setter() -> int:
    """The address of the function that sets how many threads later calls may use."""
    return _address("openblas_set_num_threads")


def address(name: str, dtype: np.dtype) -> int:
    """Of a function such as `potrf_` or `cblas_trsm`, in the given precision. Its integers have 32 bits."""
    prefix = "cblas_" if name.startswith("cblas_") else ""
    return _address(prefix + ("s" if dtype.itemsize == 4 else "d") + name.removeprefix(prefix))
