"""The complex transforms of `scipy.fftpack`, and its cosine and sine transforms, whose inverses are not scaled."""

from functools import partial
from typing import Any

from scipy import fftpack

from jitgrad.libraries.fft.transforms import KINDS, Kind, one_length, transform
from jitgrad.libraries.fft.trigonometric import trigonometric
from jitgrad.libraries.forms import form_of


def _one(kind: Kind, x: Any, n: Any = None, axis: int = -1, overwrite_x: bool = False) -> Any:
    return transform(kind, x, one_length(n), axis, None)


def _two(kind: Kind, x: Any, shape: Any = None, axes: Any = (-2, -1), overwrite_x: bool = False) -> Any:
    return transform(kind, x, shape, axes, None)


def _any(kind: Kind, x: Any, shape: Any = None, axes: Any = None, overwrite_x: bool = False) -> Any:
    return transform(kind, x, shape, axes, None)


def _real(
    name: str, x: Any, type: int = 2, n: Any = None, axis: int = -1, norm: str | None = None, overwrite_x: bool = False
) -> Any:
    inverse = name[0] == "i"
    norm = {None: "forward", "backward": "forward", "forward": "backward"}.get(norm, norm) if inverse else norm
    return trigonometric(name[-3:], inverse, x, type, one_length(n), axis, norm, None)


for _name in ("fft", "ifft"):
    for _suffix, _form in {"": _one, "2": _two, "n": _any}.items():
        form_of(getattr(fftpack, _name + _suffix))(partial(_form, KINDS[_name]))
for _name in ("dct", "dst", "idct", "idst"):
    form_of(getattr(fftpack, _name))(partial(_real, _name))
