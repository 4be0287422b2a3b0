"""`jit`, which joins the stages: it traces a function, lowers the graph, and has a backend run the Program."""

from jitgrad.compiled.function import Compiled, jit

__all__ = ["Compiled", "jit"]
