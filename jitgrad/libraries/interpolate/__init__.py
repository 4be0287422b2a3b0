"""`scipy.interpolate`.

An interpolant of traced data is an object of a class here. One that SciPy has made is copied into such an object
whenever it meets a traced value.
"""

from scipy import interpolate

from jitgrad.libraries.following import follow_methods, follow_names
from jitgrad.libraries.interpolate import cubic, grids, lines, piecewise, splines, surfaces  # noqa: F401

follow_names(interpolate, "Rbf")
follow_methods(interpolate.Rbf, ["__call__"])
