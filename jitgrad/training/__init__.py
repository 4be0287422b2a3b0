"""`fit`: `loop` runs the epochs, `passes` runs one over the `examples`, and `history` keeps the results.

`model` and `stopping` look after the weights, and `scheduling` after the rates. `process_group` stands for the
processes that share the work.
"""

from jitgrad.training.history import History
from jitgrad.training.loop import fit

__all__ = ["History", "fit"]
