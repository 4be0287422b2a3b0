"""`jit`, which joins the stages: it traces a function, lowers the graph, and has a backend run the Program.

`signatures` takes a call apart, `recording` traces it, `effects` looks at what else it did, and `function` keeps the
traces and runs them. `settings` reach functions that are already compiled, by closing their `entries`.
"""

from jitgrad.compiled import eager  # noqa: F401
from jitgrad.compiled.function import Compiled, jit

__all__ = ["Compiled", "jit"]
