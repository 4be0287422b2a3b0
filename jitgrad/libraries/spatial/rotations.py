"""`Rotation`. From version 1.17 on, SciPy has its methods in array code as well as in Cython, which is followed."""

from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation, _rotation

from jitgrad.follow.calls import holds_traced
from jitgrad.libraries.following import (
    OWN_HOOKS,
    array,
    as_written,
    attribute,
    callee,
    follow,
    follow_methods,
    replaces,
    with_hooks,
)
from jitgrad.libraries.forms import Original, expect
from jitgrad.libraries.linalg.singular import polar_factor

_ARRAY_CODE: Any = getattr(_rotation, "xp_backend", None)
_METHODS = (
    *(f"{way}_{form}" for way in ("from", "as") for form in ("quat", "matrix", "rotvec", "euler", "mrp")),
    *("apply", "inv", "magnitude", "mean", "concatenate", "__mul__", "__pow__", "__getitem__"),
)


def _from_matrix(original: Original, matrix: Any, assume_valid: bool = False) -> Any:
    """SciPy leaves out the projection if a matrix is orthogonal already, which would change the gradient."""
    if not assume_valid and holds_traced(matrix := array(matrix)):
        expect(~(np.linalg.det(matrix) <= 0), "a rotation matrix must have a positive determinant")
        matrix, assume_valid = polar_factor(matrix), True
    return as_written(original)(matrix, assume_valid)


def _power(original: Original, quat: Any, n: Any) -> Any:
    """SciPy has shortcuts for the exponents 0, 1 and -1, whose results would not depend on the exponent."""
    if not holds_traced(n):
        return as_written(original)(quat, n)
    expect((n := array(n)).size == 1, "the exponent of a rotation must be a scalar")
    power = callee(_ARRAY_CODE.from_rotvec)(n.reshape(()) * callee(_ARRAY_CODE.as_rotvec)(quat))
    return np.where((abs(n) == 1) & (quat[..., 3:] < 0), -power, power)  # they keep the quaternion's sign


def _attribute(owner: Any, name: str) -> Any:
    """A rotation that was made from plain values has chosen Cython."""
    if isinstance(owner, Rotation) and name in ("_backend", "_xp"):
        return np if name == "_xp" else _ARRAY_CODE
    return attribute(owner, name)


if _ARRAY_CODE:
    OWN_HOOKS[(f"{_rotation.__name__}.",)] = with_hooks(attribute=_attribute)
    replaces(_ARRAY_CODE.pow)(_power)
    replaces(_rotation.select_backend)(lambda original, *args, **kwargs: _ARRAY_CODE)
    replaces(_ARRAY_CODE.from_matrix)(_from_matrix)
    follow([Rotation])
    follow_methods(Rotation, _METHODS)
