"""PyTorch: eager, and with the value and the gradient compiled as one graph."""

from functools import partial

import torch
from torch.nn import functional

from benchmarks.derivatives import Derivative
from benchmarks.frameworks.torch_steps import compiled
from benchmarks.objectives import Library

LIBRARY = Library(
    torch,
    torch.logsumexp,
    affine=torch.addmm,
    squared_error=functional.mse_loss,
    relu=torch.relu,
    softmax=lambda x: torch.softmax(x, -1),
    cross_entropy=functional.cross_entropy,
)


def on_arrays(function, device: str):
    if device == "cpu":
        return lambda *inputs: [result.numpy() for result in function(*map(torch.from_numpy, inputs))]
    on_device = partial(torch.as_tensor, device=device)
    return lambda *inputs: [result.cpu().numpy() for result in function(*map(on_device, inputs))]


def build(workload: Derivative, device: str):
    count = workload.parameter_count

    def call(*inputs):
        parameters = [tensor.requires_grad_() for tensor in inputs[:count]]
        value = workload.objective(LIBRARY, *inputs)
        return value.detach(), *torch.autograd.grad(value, parameters)

    return on_arrays(call, device)


def build_compiled(workload: Derivative, device: str):
    objective, argnums = workload.objective, tuple(range(workload.parameter_count))

    def call(*inputs):
        gradients, value = torch.func.grad_and_value(lambda *inputs: objective(LIBRARY, *inputs), argnums)(*inputs)
        return value, *gradients

    return on_arrays(compiled(call, device), device)
