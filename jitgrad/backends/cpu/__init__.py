"""The CPU backend: fused kernels on explicit vectors, walked by a native runner.

`executable`, `tasks`, `source` and `loader` run on every first call. The modules under `native/` need Numba, and are
imported only when the disk cache misses.
"""

from jitgrad.backends.cpu.executable import Executable
from jitgrad.backends.cpu.tuning import TUNING
from jitgrad.backends.cpu.workspace import Workspace
from jitgrad.trace.inputs import clean_array as as_argument

__all__ = ["TUNING", "Executable", "Workspace", "as_argument"]
