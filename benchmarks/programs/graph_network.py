"""A step of Adam on a graph convolutional network: 20,000 nodes, 220,000 entries in CSR, and widths of 128-64-16."""

from functools import partial

import numpy as np
from scipy import sparse

NODES, LINKS, WIDTHS, RATE = 20_000, 100_000, (128, 64, 16), 0.01
TOLERANCE = 1e-3


def inputs():
    random = np.random.default_rng(0)
    return [(random.standard_normal((NODES, WIDTHS[0]), np.float32), random.integers(0, WIDTHS[-1], NODES))] * 3


def adjacency():
    """Symmetric, with a loop at each node, and scaled by the roots of the degrees."""
    ends = np.random.default_rng(1).integers(0, NODES, (2, LINKS))
    links = sparse.coo_array((np.ones(LINKS), tuple(ends)), (NODES, NODES))
    matrix = links + links.T + sparse.eye_array(NODES)
    scale = sparse.diags_array(matrix.sum(1) ** -0.5)
    return sparse.csr_array(scale @ matrix @ scale, dtype=np.float32).sorted_indices()


def _weights():
    random = np.random.default_rng(2)
    matrices = [random.standard_normal(shape, np.float32) / shape[0] ** 0.5 for shape in (WIDTHS[:2], WIDTHS[1:])]
    return [*matrices, *(np.zeros(width, np.float32) for width in WIDTHS[1:])]


def _loss(functions, spread, weights, x, labels):
    first, second, first_bias, second_bias = weights
    hidden = functions.relu(spread(x @ first) + first_bias)
    return functions.cross_entropy(spread(hidden @ second) + second_bias, labels)


def jitgrad(spreader=lambda matrix: lambda x: matrix @ x):
    import jitgrad as jg
    from jitgrad import nn, optim

    weights, spread = list(map(jg.Variable, _weights())), spreader(adjacency())
    step = optim.Adam(weights, RATE).minimize(lambda *batch: _loss(nn, spread, weights, *batch))
    return lambda *batch: (step(*batch),)


def torch(compiled=False):
    import torch

    entries = adjacency()
    matrix = torch.sparse_csr_tensor(*map(torch.from_numpy, (entries.indptr, entries.indices, entries.data)))

    class Spread(torch.autograd.Function):
        """The matrix is symmetric, so its gradient can skip the transpose that PyTorch would make at each step."""

        forward = backward = staticmethod(lambda context, x: matrix @ x)

    weights = [torch.nn.Parameter(torch.from_numpy(x)) for x in _weights()]
    optimizer = torch.optim.Adam(weights, RATE, fused=True)
    forward = torch.compile(_loss) if compiled else _loss

    def step(*batch):
        optimizer.zero_grad()
        loss = forward(torch.nn.functional, Spread.apply, weights, *map(torch.from_numpy, batch))
        loss.backward()
        optimizer.step()
        return (loss.detach().numpy(),)

    return step


torch_compiled = partial(torch, compiled=True)
