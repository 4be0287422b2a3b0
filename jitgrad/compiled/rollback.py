"""Calls of programs that keep an undo log, which leave all state as it was if they fail."""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from jitgrad.backends.interface import Executable
from jitgrad.backends.interrupts import interrupt_deferred


class Rollback:
    """For the traces of one function. Their calls take turns, so that none starts on what another has yet to undo."""

    def __init__(self) -> None:
        self._locks: dict[int, Any] = defaultdict(threading.RLock)  # by process, as a fork may copy one that is held
        self._caller: object = None  # the lock of the call in progress

    def around(self, run: Callable[..., Any], executables: Sequence[Executable]) -> Callable[..., Any]:
        """`run` calls one of the executables. If that writes to arguments, `run` takes the program's own."""
        logs = [log for x in executables if x.program.undo for log in x.program.undo.logs]
        waiting = [x for x in executables if x.program.undo and x.IS_ASYNCHRONOUS][:1]

        def call(*arguments: Any) -> Any:
            with (lock := self._locks[os.getpid()]):
                if self._caller is lock:  # from a signal handler or a callback, and the log is the outer call's
                    return run(*arguments)
                try:
                    self._caller = lock
                    results = run(*arguments)
                    for executable in waiting:
                        executable.finish()
                    return results
                except BaseException:
                    with interrupt_deferred():
                        for log in logs:
                            log.roll_back(arguments)
                    raise
                finally:
                    self._caller = None

        return call if logs else run
