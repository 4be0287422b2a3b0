"""The compiled functions that have a way straight into native code.

Such a call looks at no setting, so that settings cost it nothing. Changing one closes those ways instead.
"""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

from jitgrad.backends.interface import decline


class Shortcuts:
    def __init__(self) -> None:
        self.era = object()  # an executable from another era was planned under other settings
        self._holds: list[object] = []  # while there are any, every call takes the long way
        self._open: dict[int, weakref.ref[Any]] = {}

    def open(self, function: Any, era: object, direct: Any, recent: Any) -> None:
        key, entries = id(function), self._open
        function._direct, function._recent = direct, recent
        if key not in entries:
            entries[key] = weakref.ref(function, lambda _: entries.pop(key, None))
        if self._holds or era is not self.era:  # tested last, as another thread may have changed a setting just now
            self._close(function)

    @staticmethod
    def _close(function: Any) -> None:
        function._direct, function._recent = decline, (None, decline)

    def _close_all(self) -> None:
        for reference in self._open.copy().values():
            if (function := reference()) is not None:
                self._close(function)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        self._holds.append(None)
        try:
            self._close_all()
            yield
        finally:
            self._holds.pop()

    def renew(self) -> None:
        """Has every program planned again before its next call."""
        self.era = object()
        self._close_all()


shortcuts = Shortcuts()
