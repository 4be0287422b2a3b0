"""The records of the primitives. Those whose rules trace code, as a loop's do, are in `autodiff`."""

from jitgrad.graph.primitives import arithmetic, leaves, markers, products, routines, stacks, updates, views  # noqa: F401
