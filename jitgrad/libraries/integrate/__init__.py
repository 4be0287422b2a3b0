"""`scipy.integrate`: initial value problems and quadrature."""

from jitgrad.libraries.integrate import odes, quadrature, samples  # noqa: F401
