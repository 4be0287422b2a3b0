"""Importing this makes Numba's simulator several times faster, if it is on.

The simulator polls a block's threads in a tight loop, and so keeps the GIL from them.
"""

import os
import threading
import time


def _is_alive_once_at_rest(thread):
    while threading.Thread.is_alive(thread) and not thread.syncthreads_blocked:
        time.sleep(1e-3)
    return threading.Thread.is_alive(thread)


if os.environ.get("NUMBA_ENABLE_CUDASIM"):
    from numba.cuda.simulator.kernel import BlockThread

    BlockThread.is_alive = _is_alive_once_at_rest
