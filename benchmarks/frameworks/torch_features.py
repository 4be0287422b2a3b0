"""PyTorch, eager."""

from functools import partial

import numpy as np
import torch
from torch.nn import functional

from benchmarks.expressions import Feature
from benchmarks.frameworks.numpy_features import through_file


def place(array: np.ndarray, device: str):
    return torch.tensor(array)


def grad(function, argnums):
    """Of every argument. Plain autograd is quicker than `torch.func.grad`, but `vmap` cannot pass through it."""

    def gradients(*inputs):
        inputs = [x.detach().requires_grad_() for x in inputs]
        return torch.autograd.grad(function(*inputs), inputs)

    return gradients


def fit(x, y, batch: int):
    weight = torch.zeros(x.shape[1], 10, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1, fused=True)
    for inputs, labels in zip(x.split(batch), y.split(batch)):
        optimizer.zero_grad()
        functional.cross_entropy(inputs @ weight, labels).backward()
        optimizer.step()
    return weight.detach()


NAMES = {
    "xp": torch,
    "softmax": partial(torch.softmax, dim=-1),
    "add_at": lambda x, indices, values: x.index_add(0, indices, values),
    "sort": lambda x: x.sort().values,
    "einsum": torch.einsum,
    "convolve": lambda x, w: functional.conv1d(x[None], w.flip(0)[None, None])[0],
    "conv2d": lambda x, w, stride, padding, groups: functional.conv2d(x, w, None, stride, padding, groups=groups),
    "attention": lambda q, k, v, causal: functional.scaled_dot_product_attention(q, k, v, is_causal=causal),
    "grad": grad,
    "vmap": torch.vmap,
    "fit": fit,
    "stored": partial(through_file, lambda path, arrays: torch.save(arrays, path), torch.load),
}


def build(feature: Feature, device: str):
    names = NAMES | {"grad": torch.func.grad} if "vmap" in feature.expression else NAMES
    return feature.function(names, torch.Tensor.contiguous)
