"""Settings that also reach functions which are already compiled."""

import contextlib
import operator
from collections.abc import Iterator

from jitgrad.compiled.entries import entries
from jitgrad.errors import TraceError, error
from jitgrad.trace.scope import active


@contextlib.contextmanager
def debug_nans(enabled: bool = True) -> Iterator[None]:
    """A block in which a NaN or an infinity that reaches a result, a loss or a Variable raises FloatingPointError.

    The error names the op that first made it, the pass and the line, and no Variable has changed. It covers this
    thread's eager and compiled code, whenever that was compiled. Outside the block it costs nothing.
    """
    from jitgrad.inspection.nans import Watch

    if not isinstance(enabled, bool):
        raise error(TypeError, f"debug_nans takes True or False, not {type(enabled).__name__}")
    scope, watch = active.scope, Watch()
    taping = scope is not None and scope.eager and scope.trace.arrays is not None
    if scope and not taping and enabled != bool(active.nans):
        raise error(TraceError, "debug_nans cannot be switched inside a traced function: put it around the call")
    outer, active.nans = active.nans, watch if enabled else None
    try:
        with entries.suspended() if enabled else contextlib.nullcontext():
            yield
        if enabled and not outer and scope and taping:  # the tape's block ends after this one
            watch.check_tape(scope, [x.node for ref in scope.trace.arrays or () if (x := ref()) is not None])
    finally:
        active.nans = outer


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
        entries.invalidate()
