"""ATen's ops as array code."""

from jitgrad.pytorch.operators import elementwise, indexing, layers, reductions, shapes  # noqa: F401
from jitgrad.pytorch.operators.shapes import RESHAPING, RETURNING_SELF
from jitgrad.pytorch.operators.table import TABLE

__all__ = ["RESHAPING", "RETURNING_SELF", "TABLE"]
