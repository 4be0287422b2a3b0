"""The records of the primitives. Those whose rules trace code, as a loop's do, are in `autodiff`."""

from jitgrad.graph.primitives import (  # noqa: F401
    arithmetic,
    complex,
    leaves,
    markers,
    products,
    routines,
    signals,
    stacks,
    updates,
    views,
)
