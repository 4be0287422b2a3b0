"""Times single kernels on a GPU beside PyTorch: `python -m benchmarks.gpu_kernels`.

Memory-bound kernels are also given as a share of the measured copy bandwidth, counting each array once.
"""

import statistics
import time
from collections.abc import Callable

import numpy as np
import torch

import jitgrad as jg
from jitgrad import nn

ELEMENTS = 1 << 27


def seconds(function: Callable[..., object], *args: torch.Tensor) -> float:
    times = []
    for _ in range(6):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(10):
            function(*args)
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / 10)
    return statistics.median(times[1:])


def torch_cross_entropy(x: torch.Tensor, labels: torch.Tensor) -> object:
    x = x.detach().requires_grad_()
    return torch.autograd.grad(torch.nn.functional.cross_entropy(x, labels), x)


def softmax_gradient(y, dy):
    return y * (dy - np.sum(dy * y, -1, keepdims=True))


def main() -> None:
    data, other = torch.randn(2, ELEMENTS, device="cuda")
    bandwidth = 2 * data.nbytes / seconds(torch.empty_like(data).copy_, data)
    print(f"{torch.cuda.get_device_name()}: copies at {bandwidth / 1e9:,.0f} GB/s")
    print(f"{'kernel':<38}{'jitgrad us':>11}{'torch us':>10}{'of copy':>9}")

    def row(name: str, ours: Callable[..., object], theirs: Callable[..., object], arrays: int, *args: torch.Tensor):
        mine, peer = seconds(jg.jit(ours, "cuda"), *args), seconds(theirs, *args)
        share = f"{arrays * args[0].nbytes / mine / bandwidth:.0%}" if arrays else "-"
        print(f"{name:<38}{mine * 1e6:>11,.0f}{peer * 1e6:>10,.0f}{share:>9}", flush=True)

    def shaped(flat: torch.Tensor, *shape: int) -> torch.Tensor:
        shape = shape if len(shape) > 1 else (ELEMENTS // shape[0], *shape)
        return flat[: np.prod(shape)].view(shape)

    for length in (10, 100, 1000, 4096, 10_000, 30_000, 50_257, 100_000):
        x, dy = shaped(data, length), shaped(other, length)
        row(f"softmax, rows of {length:,}", nn.softmax, lambda x: x.softmax(-1), 2, x)
        row(
            "  its gradient", softmax_gradient, lambda y, dy: torch._softmax_backward_data(dy, y, -1, y.dtype), 3, x, dy
        )
        labels = torch.randint(length, x.shape[:1], device="cuda")
        row("  cross-entropy and gradient", jg.value_and_grad(nn.cross_entropy), torch_cross_entropy, 2, x, labels)
    x = shaped(data, 8192)
    row("tanh(x) * x + 1", lambda x: np.tanh(x) * x + 1, lambda x: x.tanh() * x + 1, 2, x)
    row("transpose", lambda x: x.T, lambda x: x.T.contiguous(), 2, x)
    for axis in (0, 1, None):
        row(f"sum, axis {axis}", lambda x, axis=axis: x.sum(axis), lambda x, axis=axis: x.sum(axis), 1, x)
    for *batch, rows, depth, columns in [(4096, 4096, 4096), (65_536, 64, 64), (64, 65_536, 64), (512, 128, 32, 128)]:
        a, b = shaped(data, *batch, rows, depth), shaped(other, *batch, depth, columns)
        row(f"matmul {' x '.join(map(str, (*batch, rows, depth, columns)))}", lambda a, b: a @ b, torch.matmul, 0, a, b)


if __name__ == "__main__":
    main()
