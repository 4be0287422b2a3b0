"""`np.fft`."""

from functools import partial
from typing import Any

import numpy as np

from jitgrad.libraries.fft.transforms import KINDS, Kind, one_length, shifted, transform
from jitgrad.trace.operand import implements


def _one(kind: Kind, a: Any, n: Any = None, axis: int = -1, norm: str | None = None) -> Any:
    return transform(kind, a, one_length(n), axis, norm)


def _two(kind: Kind, a: Any, s: Any = None, axes: Any = (-2, -1), norm: str | None = None) -> Any:
    return transform(kind, a, s, axes, norm)


def _any(kind: Kind, a: Any, s: Any = None, axes: Any = None, norm: str | None = None) -> Any:
    return transform(kind, a, s, axes, norm)


for _name, _kind in KINDS.items():
    for _suffix, _form in {"": _one}.items() if "h" in _name else {"": _one, "2": _two, "n": _any}.items():
        implements(getattr(np.fft, _name + _suffix))(partial(_form, _kind))
implements(np.fft.fftshift)(partial(shifted, 1))
implements(np.fft.ifftshift)(partial(shifted, -1))
