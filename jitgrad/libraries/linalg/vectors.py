"""What eigenvectors and singular vectors share: they are not unique."""

from typing import Any

import numpy as np

from jitgrad.libraries.linalg.matrices import epsilon
from jitgrad.trace.functions.complex import by_parts
from jitgrad.trace.functions.linalg import undefined_at_ties
from jitgrad.trace.stable import constant, surrogate


def untied(columns: Any, values: Any) -> Any:
    """The same vectors, with no finite derivative at a tie."""
    return by_parts(lambda rows: undefined_at_ties(rows, constant(values)), columns.mT).mT


def phase_keeping_real(entries: Any) -> Any:
    """A factor of one for each vector, which turns it so that its given entry stays real, as LAPACK keeps it.

    The rules leave the phase alone. Where the entry is zero, LAPACK's phase jumps, and theirs is as good as any.
    """
    slope = entries.imag / np.where(abs(entries.real) > epsilon(entries) ** 0.5, entries.real, np.inf)
    return (1 - 1j * slope) / np.sqrt(1 + slope * slope)


def turned(vectors: Any, phase: Any) -> Any:
    return surrogate(vectors, vectors * phase)
