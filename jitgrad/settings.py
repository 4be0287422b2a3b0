"""Settings that also reach functions which are already compiled."""

import operator

from jitgrad.errors import error
from jitgrad.shortcuts import shortcuts


def get_num_threads() -> int:
    """The most threads that a call on the CPU backend uses."""
    from jitgrad.backends.cpu import pool

    return pool.shared.limit


def set_num_threads(count: int) -> None:
    """Sets the most threads that a call on the CPU backend uses, for the whole process. It may exceed the cores.

    The default is JITGRAD_NUM_THREADS, or else the cores that affinity and the container allow.
    """
    from jitgrad.backends.cpu import pool

    if isinstance(count, bool) or not hasattr(count, "__index__"):
        raise error(TypeError, f"the number of threads must be a whole number, not {count!r}")
    if not 1 <= count <= pool.MOST_THREADS:
        raise error(ValueError, f"the number of threads must be from 1 to {pool.MOST_THREADS}, not {count}")
    if count != pool.shared.limit:
        pool.shared.limit = operator.index(count)
        shortcuts.renew()
