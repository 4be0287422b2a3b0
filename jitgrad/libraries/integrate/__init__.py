"""`scipy.integrate`: initial value problems and quadrature."""

from jitgrad.libraries.integrate import odes, quadrature  # noqa: F401
