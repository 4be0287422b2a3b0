"""PyTorch in three forms: eager, the whole step compiled, and the eager step captured as one CUDA graph."""

from functools import partial
from itertools import chain

import numpy as np
import torch

from benchmarks.frameworks.torch_networks import loss_function, start_layers
from benchmarks.workloads import ADAM_EPSILON, BETA1, BETA2, Workload

# Adam's moments decay into subnormals, which some CPUs handle slowly. JAX flushes them by default.
torch.set_flush_denormal(True)
torch.set_float32_matmul_precision("highest")
torch.backends.cudnn.allow_tf32 = False
torch.backends.cudnn.benchmark = True


def place(array: np.ndarray, device: str):
    return array if device == "cpu" else torch.tensor(array, device=device)


def on_batches(step, device: str):
    """On the CPU a batch arrives as NumPy arrays, as it does for every framework."""
    return (lambda x, y: step(torch.from_numpy(x), torch.from_numpy(y))) if device == "cpu" else step


def eager_step(workload: Workload, device: str, capturable: bool = False):
    layers, loss = start_layers(workload, device), loss_function(workload)
    parameters = [parameter.requires_grad_() for parameter in chain(*layers)]
    optimizers = {"sgd": torch.optim.SGD, "adam": partial(torch.optim.Adam, capturable=capturable)}
    optimizer = optimizers[workload.optimizer](parameters, lr=workload.lr, fused=True)

    def step(x, y):
        optimizer.zero_grad()
        value = loss(layers, x, y)
        value.backward()
        optimizer.step()
        return value.detach()

    return step, optimizer


def build(workload: Workload, device: str):
    step, _ = eager_step(workload, device)
    return on_batches(step, device)


def compiled(function, device: str):
    # Workloads share the code of `function`, and a call would otherwise try the guards of the earlier ones.
    torch.compiler.reset()
    settings = {"mode": "reduce-overhead"} if device == "cuda" else {"options": {"cpp_wrapper": True}}
    return torch.compile(function, fullgraph=True, dynamic=False, **settings)


def build_compiled(workload: Workload, device: str):
    """One graph holds forward, backward and update, which is faster than a compiled loss and a fused optimizer."""
    layers, loss = start_layers(workload, device), loss_function(workload)
    parameters = list(chain(*layers))
    moments = [(torch.zeros_like(parameter), torch.zeros_like(parameter)) for parameter in parameters]
    # With a count of no dimensions, the compiled float64 step gives NaN on the CPU.
    count = parameters[0].new_zeros(1)
    # Inductor skips CUDA graphs for a function that writes to tensors whose addresses may change.
    for tensor in chain(parameters, *moments, [count]):
        torch._dynamo.mark_static_address(tensor)

    def sgd(gradients):
        for parameter, gradient in zip(parameters, gradients):
            parameter.sub_(workload.lr * gradient)

    def adam(gradients):
        count.add_(1)
        correction = torch.sqrt(1 - BETA2**count)
        rate = workload.lr * correction / (1 - BETA1**count)
        for parameter, gradient, (mean, square) in zip(parameters, gradients, moments):
            mean.copy_(BETA1 * mean + (1 - BETA1) * gradient)
            square.copy_(BETA2 * square + (1 - BETA2) * gradient * gradient)
            parameter.sub_(rate * mean / (torch.sqrt(square) + ADAM_EPSILON * correction))

    update = {"sgd": sgd, "adam": adam}[workload.optimizer]

    def step(x, y):
        gradients, value = torch.func.grad_and_value(loss)(layers, x, y)
        update([gradient for layer in gradients for gradient in layer])
        return value

    return on_batches(compiled(step, device), device)


def build_captured(workload: Workload, device: str):
    step, optimizer = eager_step(workload, device, capturable=True)
    static_x, static_y = (place(array, device) for array in workload.batches()[0])

    # Capture needs earlier steps on a side stream, which create the optimizer's state and cuBLAS's workspace.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step(static_x, static_y)
    torch.cuda.current_stream().wait_stream(stream)
    optimizer.zero_grad()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        value = step(static_x, static_y)

    # Those steps are undone in place, because the graph holds addresses.
    for parameter, start in zip(optimizer.param_groups[0]["params"], chain(*start_layers(workload, device))):
        parameter.detach().copy_(start)
        for slot in optimizer.state[parameter].values():
            slot.zero_()

    def replay(x, y):
        static_x.copy_(x)
        static_y.copy_(y)
        graph.replay()
        return value

    # The graph does not own the parameters and the optimizer's state that it writes to.
    replay.optimizer = optimizer
    return replay
