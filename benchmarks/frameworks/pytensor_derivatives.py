"""PyTensor: one function in Numba mode, with static shapes and unchecked inputs."""

import pytensor
import pytensor.tensor as pt

from benchmarks.derivatives import Derivative
from benchmarks.objectives import Library


def build(workload: Derivative, device: str):
    pytensor.config.floatX = workload.dtype
    inputs = [pt.tensor(dtype=array.dtype, shape=array.shape) for array in workload.batches()[0]]
    value = workload.objective(Library(pt, pt.logsumexp), *inputs)
    gradients = pytensor.grad(value, inputs[: workload.parameter_count])
    return pytensor.function(inputs, [value, *gradients], mode="NUMBA", trust_input=True)
