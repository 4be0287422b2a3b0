"""The same as `decoding`, with a cache of 1,024."""

from functools import partial

from benchmarks.programs import decoding
from benchmarks.programs.decoding import TOLERANCE, inputs

__all__ = ["TOLERANCE", "inputs", "jitgrad", "torch", "torch_compiled"]

jitgrad, torch = partial(decoding.jitgrad, 1024), partial(decoding.torch, 1024)
torch_compiled = partial(torch, compiled=True)
