"""The same as `graph_network`, with each product spelled as a gather along the edges and `np.add.at`."""

from functools import partial

import numpy as np

from benchmarks.programs import graph_network
from benchmarks.programs.graph_network import TOLERANCE, inputs, torch, torch_compiled

__all__ = ["TOLERANCE", "inputs", "jitgrad", "torch", "torch_compiled"]


def _spreader(matrix):
    entries = matrix.tocoo()
    targets, sources, weights = entries.row, entries.col, entries.data

    def spread(x):
        total = np.zeros_like(x)
        np.add.at(total, targets, weights[:, None] * x[sources])
        return total

    return spread


jitgrad = partial(graph_network.jitgrad, _spreader)
