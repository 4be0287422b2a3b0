"""jitgrad on plain NumPy code: compiled, eager through `value_and_grad`, and eager on a tape."""

from functools import partial

import numpy as np

import jitgrad as jg
from benchmarks.derivatives import Derivative
from benchmarks.objectives import Library
from jitgrad import nn
from jitgrad.linalg import solve_triangular

LIBRARY = Library(
    np,
    nn.logsumexp,
    jg.scan,
    np.linalg.cholesky,
    partial(solve_triangular, lower=True),
    relu=nn.relu,
    softmax=nn.softmax,
    cross_entropy=nn.cross_entropy,
)


def on_host(results):
    return [on_host(result) for result in results] if isinstance(results, tuple | list) else np.asarray(results)


def build(workload: Derivative, backend: str):
    compiled = jg.jit(workload.transformed(LIBRARY, jg), backend=backend)
    return (lambda *inputs: on_host(compiled(*inputs))) if backend == "cuda" else compiled


def build_reference(workload: Derivative, device: str):
    return build(workload, "numpy")


def build_eager(workload: Derivative, device: str):
    return workload.transformed(LIBRARY, jg)


def build_taped(workload: Derivative, device: str):
    count = workload.parameter_count

    def call(*inputs):
        with jg.GradientTape() as tape:
            parameters = [tape.watch(array) for array in inputs[:count]]
            value = workload.objective(LIBRARY, *parameters, *inputs[count:])
        return [np.asarray(result) for result in (value, *tape.gradient(value, parameters))]

    return call
