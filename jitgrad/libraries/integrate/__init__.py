"""`scipy.integrate`: initial value problems and quadrature."""

from scipy import integrate

from jitgrad.libraries.following import follow_names
from jitgrad.libraries.integrate import odes, quadrature, samples  # noqa: F401

follow_names(integrate, "cumulative_simpson romb")
