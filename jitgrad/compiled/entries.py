"""The entries by which compiled functions go straight to their programs.

Such a call looks at no setting, so that settings cost it nothing. Changing one closes the entries instead.
"""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

from jitgrad.backends.interface import Entry, decline


class Entries:
    def __init__(self) -> None:
        self.version = object()  # of the settings. An executable that was planned under another is planned again
        self._suspensions: list[object] = []  # while there are any, every call goes through Python
        self._open: dict[int, weakref.ref[Any]] = {}

    def open(self, function: Any, entry: Entry, version: object) -> None:
        key, functions = id(function), self._open
        function._enter = entry
        if key not in functions:
            functions[key] = weakref.ref(function, lambda _: functions.pop(key, None))
        # This is tested last, as another thread may have changed a setting just now.
        if self._suspensions or version is not self.version:
            function._enter = decline

    def _close_all(self) -> None:
        for reference in self._open.copy().values():
            if (function := reference()) is not None:
                function._enter = decline

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        self._suspensions.append(None)
        try:
            self._close_all()
            yield
        finally:
            self._suspensions.pop()

    def invalidate(self) -> None:
        """Has every program planned again before its next call."""
        self.version = object()
        self._close_all()


entries = Entries()
