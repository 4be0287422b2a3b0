"""Cosine and sine transforms.

Each is `2 * sum(x[j] * cos(pi * (j + a) * (k + b) / m))`, or the same with a sine, for some offsets and a period of
`2 * m`. So it is one part of a padded Fourier transform, between two twists.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from jitgrad.errors import error
from jitgrad.libraries.fft.transforms import column, extents, scale, unscaled
from jitgrad.trace.functions.complex import by_parts
from jitgrad.trace.functions.indexing import along
from jitgrad.trace.functions.reductions import floating


class _Type(NamedTuple):
    a: float
    b: float
    excess: int  # of `m` over the length
    halved: list[int]  # the inputs that lie on a mirror, and so count once
    mirrored: list[int]  # such outputs


_TYPES = {
    "dct": [
        _Type(0, 0, -1, [0, -1], [0, -1]),
        _Type(0.5, 0, 0, [], [0]),
        _Type(0, 0.5, 0, [0], []),
        _Type(0.5, 0.5, 0, [], []),
    ],
    "dst": [_Type(1, 1, 1, [], []), _Type(0.5, 1, 0, [], [-1]), _Type(1, 0.5, 0, [-1], []), _Type(0.5, 0.5, 0, [], [])],
}


def _along(name: str, form: _Type, axis: int, n: int, factor: float, orthogonalize: bool, x: Any) -> Any:
    x, places, m = x[along(axis, slice(n))], np.arange(n), n + form.excess
    before = np.exp(-1j * np.pi * places * form.b / m)
    after = np.exp(-1j * np.pi * form.a * (places + form.b) / m) * 2 * factor * (1j if name == "dst" else 1)
    before[form.halved] /= math.sqrt(2) if orthogonalize else 2
    after[form.mirrored] /= math.sqrt(2) if orthogonalize else 1
    parts = [x * column(part[: x.shape[axis]], x, axis) for part in (before.real, before.imag)[: 1 + bool(form.b)]]
    real, imag = unscaled(parts, axis, 2 * m, False, n)
    return real * column(after.real, x, axis) - imag * column(after.imag, x, axis)


def trigonometric(
    name: str, inverse: bool, x: Any, number: int, sizes: Any, axes: Any, norm: str | None, orthogonalize: bool | None
) -> Any:
    if number not in (1, 2, 3, 4):
        raise error(ValueError, f"there is no {name} of type {number!r}")
    x, form = floating(x), _TYPES[name][(5 - number if inverse and number in (2, 3) else number) - 1]
    orthogonalize = norm == "ortho" if orthogonalize is None else orthogonalize
    for axis, n in extents(x.shape, sizes, axes):
        if n + form.excess < 1:
            raise error(ValueError, "a dct of type 1 needs at least two points")
        factor = scale(2 * (n + form.excess), norm, inverse)
        x = by_parts(functools.partial(_along, name, form, axis, n, factor, orthogonalize), x)
    return x
