"""`scipy.interpolate`.

An interpolant of traced data is an object of a class here. One that SciPy has made is copied into such an object
whenever it meets a traced value.
"""

from jitgrad.libraries.interpolate import cubic, grids, lines, piecewise, splines  # noqa: F401
