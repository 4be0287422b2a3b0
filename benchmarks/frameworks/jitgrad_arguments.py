"""jitgrad: the gradient under `jit`."""

from functools import partial

import numpy as np

import jitgrad as jg
from benchmarks.arguments import Arguments


def build(workload: Arguments, backend: str):
    gradient = jg.jit(jg.grad(partial(workload.objective, np)), backend=backend)
    return (lambda x: gradient(x, None, scale=0.5)) if workload.options else gradient
