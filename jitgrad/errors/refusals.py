"""Refusals that the traced code has caught, and that are raised when it ends.

With NumPy's arrays the refused code would have run, so a handler that catches the refusal gives a wrong result.
Who caught an exception shows in its traceback, which ends at that frame.
"""

import dis
import sys
import threading
from types import FrameType

_OPERATORS = {dis.opmap["BINARY_OP"], dis.opmap["COMPARE_OP"]}
_CONVERSIONS = frozenset({"__array__", "__index__", "__float__", "__int__", "__bool__"})
_NOTE = "This error was caught, but with NumPy's arrays there would have been none, so the result would be wrong."


class _Noted(threading.local):
    refusals: list[tuple[BaseException, bool, bool]] | None = None  # each, with the arguments of `_matters`


_noted = _Noted()


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] == "jitgrad"


def refused(failure: BaseException) -> None:
    """Notes an exception that only tracing has caused."""
    if _noted.refusals is not None:
        frame, in_conversion = sys._getframe(1), False
        while _is_ours(frame) and frame.f_back and frame.f_code.co_name != "operate":  # the hook of an operator
            frame, in_conversion = frame.f_back, in_conversion or frame.f_code.co_name in _CONVERSIONS
        by_operator = _is_ours(frame) or frame.f_code.co_code[frame.f_lasti] in _OPERATORS
        _noted.refusals.append((failure, by_operator, in_conversion))


def _matters(failure: BaseException, by_operator: bool, in_conversion: bool) -> bool:
    """jitgrad's own retries are harmless, as is `hasattr`, and an operator that tries a conversion and then defers."""
    if failure.__traceback__ is None:  # Python 3.11 gives none to an exception that C code drops
        return in_conversion and not by_operator
    catcher = failure.__traceback__.tb_frame
    return not _is_ours(catcher) or (catcher.f_code.co_name in _CONVERSIONS and not by_operator)


class Refusals:
    """A block that raises, as it ends, the first refusal that was caught in it."""

    __slots__ = ("_outer",)

    def __enter__(self) -> None:
        self._outer, _noted.refusals = _noted.refusals, []

    def __exit__(self, kind: type[BaseException] | None = None, *rest: object) -> None:
        noted, _noted.refusals = _noted.refusals, self._outer
        if noted and kind is None:
            for failure, *circumstances in noted:
                if _matters(failure, *circumstances):
                    failure.add_note(_NOTE)
                    raise failure
