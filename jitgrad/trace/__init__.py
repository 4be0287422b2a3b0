"""Tracing: arrays that record what NumPy code does to them, as graph nodes.

Read `scope`, `operand`, `array` and `variable` first. `functions` has NumPy's functions, and `formulas` the rewrites
that keep them stable. `guards` notes what a trace read from outside.
"""

from jitgrad.trace import functions  # noqa: F401
