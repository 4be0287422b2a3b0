"""The CUDA backend: each instruction is a kernel compiled by Numba, and a call is one launch of their graph.

Only `driver` talks to the GPU. With NUMBA_ENABLE_CUDASIM=1, `simulator` takes its place, and all else runs as it is.
The modules under `native/` need Numba, and are imported only when the disk cache misses.
"""

from jitgrad.backends.cuda.arguments import as_argument
from jitgrad.backends.cuda.executable import Executable
from jitgrad.backends.cuda.graph import Workspace
from jitgrad.backends.cuda.tuning import TUNING

__all__ = ["TUNING", "Executable", "Workspace", "as_argument"]
