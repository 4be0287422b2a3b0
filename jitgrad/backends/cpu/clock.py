"""The native runner's record of where a call's time goes, which it keeps only while one is profiled."""

import contextlib
from collections.abc import Iterator

import numpy as np

from jitgrad.backends.cpu import blocks
from jitgrad.lower.program import Jump, Program


class Clock:
    """The switch that turns the record on, and the record."""

    def __init__(self, program: Program, kept: blocks.Words) -> None:
        self._program, self._switch = program, np.zeros(1, np.int64)
        self._record = np.zeros((len(program.instructions), blocks.CLOCK_WORDS), np.int64)
        self._record_address = kept.data(self._record)
        self.address = kept.data(self._switch)  # of a word that is zero, or else the address of the record

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._record[...], self._switch[0] = 0, self._record_address
        try:
            yield
        finally:
            self._switch[0] = 0

    def charge(self, row: int, nanoseconds: int) -> None:
        """Adds time that a row spent outside the runner."""
        if self._switch[0]:
            self._record[row, blocks.SPENT] += nanoseconds

    def timings(self) -> np.ndarray:
        """A loop in bands is one row to the runner. Its time is shared among the body as the first band's was."""
        record = self._record.astype(np.float64)
        for end, jump in enumerate(self._program.instructions):
            if isinstance(jump, Jump) and jump.closes_counted:
                start = end + jump.distance
                body, shares = record[start:end], record[start:end, blocks.IN_BAND].copy()
                if shares.any():
                    body[:, blocks.SPENT] = body[-1, blocks.SPENT] * shares / shares.sum()
                    body[:, blocks.IN_BAND] = 0  # an enclosing loop is not in bands
                    record[start : end + 1, blocks.RUNS] = record[start - 1, blocks.RUNS] * jump.trips
        return record[:, [blocks.SPENT, blocks.RUNS]] * [1e-9, 1]
