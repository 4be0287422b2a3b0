"""The CPU backend: fused kernels on explicit vectors, walked by a native runner.

An `executable` enters a `table` of rows, whose `kernels` take their code from `form`, `source` and `loader`, and their
shares of the work from `tasks`. The modules under `native/` need Numba, and are imported only when the cache misses.
"""

from jitgrad.backends.cpu.executable import Executable
from jitgrad.backends.cpu.tuning import TUNING
from jitgrad.backends.cpu.workspace import Workspace
from jitgrad.trace.inputs import clean_array as as_argument

__all__ = ["TUNING", "Executable", "Workspace", "as_argument"]
