"""`Rotation`. From version 1.17 on, SciPy has its methods in array code as well as in Cython, which is followed."""

from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation, _rotation

from jitgrad.follow.calls import holds_traced
from jitgrad.libraries.following import array, as_written, follow, follow_methods, replaces
from jitgrad.libraries.forms import expect
from jitgrad.libraries.linalg.singular import polar_factor

_METHODS = (
    *(f"{way}_{form}" for way in ("from", "as") for form in ("quat", "matrix", "rotvec", "euler", "mrp")),
    *("apply", "inv", "magnitude", "mean", "concatenate", "__mul__", "__getitem__"),
)


def _from_matrix(original: Any, matrix: Any, assume_valid: bool = False) -> Any:
    """SciPy leaves out the projection if a matrix is orthogonal already, which would change the gradient."""
    if not assume_valid and holds_traced(matrix := array(matrix)):
        expect(~(np.linalg.det(matrix) <= 0), "a rotation matrix must have a positive determinant")
        matrix, assume_valid = polar_factor(matrix), True
    return as_written(original)(matrix, assume_valid)


if _ARRAY_CODE := getattr(_rotation, "xp_backend", None):
    replaces(_rotation.select_backend)(lambda original, *args, **kwargs: _ARRAY_CODE)
    replaces(_ARRAY_CODE.from_matrix)(_from_matrix)
    follow([Rotation])
    follow_methods(Rotation, _METHODS)
