"""`fit`: `loop` runs the epochs, `passes` runs one over the `examples`, and `history` keeps the results."""

from jitgrad.training.history import History
from jitgrad.training.loop import fit

__all__ = ["History", "fit"]
