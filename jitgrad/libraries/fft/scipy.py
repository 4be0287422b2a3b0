"""`scipy.fft`. The options `overwrite_x` and `workers` only give leave, so they change nothing."""

from functools import partial
from typing import Any

from scipy import fft

from jitgrad.libraries.fft.transforms import KINDS, Kind, one_length, shifted, transform
from jitgrad.libraries.fft.trigonometric import trigonometric
from jitgrad.libraries.forms import form_of


def _one(
    kind: Kind,
    x: Any,
    n: Any = None,
    axis: int = -1,
    norm: str | None = None,
    overwrite_x: bool = False,
    workers: Any = None,
) -> Any:
    return transform(kind, x, one_length(n), axis, norm)


def _two(
    kind: Kind,
    x: Any,
    s: Any = None,
    axes: Any = (-2, -1),
    norm: str | None = None,
    overwrite_x: bool = False,
    workers: Any = None,
) -> Any:
    return transform(kind, x, s, axes, norm)


def _any(
    kind: Kind,
    x: Any,
    s: Any = None,
    axes: Any = None,
    norm: str | None = None,
    overwrite_x: bool = False,
    workers: Any = None,
) -> Any:
    return transform(kind, x, s, axes, norm)


def _one_real(
    name: str,
    inverse: bool,
    x: Any,
    type: int = 2,
    n: Any = None,
    axis: int = -1,
    norm: str | None = None,
    overwrite_x: bool = False,
    workers: Any = None,
    orthogonalize: bool | None = None,
) -> Any:
    return trigonometric(name, inverse, x, type, one_length(n), axis, norm, orthogonalize)


def _any_real(
    name: str,
    inverse: bool,
    x: Any,
    type: int = 2,
    s: Any = None,
    axes: Any = None,
    norm: str | None = None,
    overwrite_x: bool = False,
    workers: Any = None,
    orthogonalize: bool | None = None,
) -> Any:
    return trigonometric(name, inverse, x, type, s, axes, norm, orthogonalize)


for _name, _kind in KINDS.items():
    for _suffix, _form in {"": _one, "2": _two, "n": _any}.items():
        form_of(getattr(fft, _name + _suffix))(partial(_form, _kind))
for _name in ("dct", "dst", "idct", "idst"):
    form_of(getattr(fft, _name))(partial(_one_real, _name[-3:], _name[0] == "i"))
    form_of(getattr(fft, _name + "n"))(partial(_any_real, _name[-3:], _name[0] == "i"))
form_of(fft.fftshift)(partial(shifted, 1))
form_of(fft.ifftshift)(partial(shifted, -1))
form_of(fft.fftfreq)(lambda n, d: fft.fftfreq(int(n)) / d)
form_of(fft.rfftfreq)(lambda n, d: fft.rfftfreq(int(n)) / d)
