"""The graph: immutable nodes, and a record for each primitive that says all that the passes need to know of it."""

from jitgrad.graph import primitives  # noqa: F401
