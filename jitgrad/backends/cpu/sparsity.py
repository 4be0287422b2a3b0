"""Runs the searches behind a sparse Jacobian, while it is traced."""

import ctypes
from typing import Any

import numpy as np

from jitgrad.backends.cpu import loader

_ROOM_A_VERTEX = 16  # for shorter edges. Pages that are not used are never touched


def _words(*values: Any) -> np.ndarray:
    return np.array([x.ctypes.data if isinstance(x, np.ndarray) else x for x in values], np.int64)


def _call(name: str, *args: Any) -> None:
    ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * len(args))(loader.load("sparsity", name))(*_words(*args))


def reached(graph: Any, sources: int, roots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which of the vertices from 1 to `sources` each root reaches, as the `indices` and `indptr` of a CSR matrix.

    The graph is a square CSR matrix too.
    """
    vertices, used, roots = graph.shape[0], len(graph.indices), np.array(roots, np.int64)
    edges = np.empty(used + _ROOM_A_VERTEX * vertices, np.int64)
    edges[:used] = graph.indices
    arrays = [graph.indptr[:-1].astype(np.int64), graph.indptr[1:].astype(np.int64), edges]
    arrays += [np.zeros(length, np.int64) for length in (vertices, vertices, sources)]
    block, starts = _words(sources, vertices, *arrays), np.zeros(len(roots) + 1, np.int64)
    _call("shorten", block, used, len(edges))
    _call("reach", block, roots, len(roots), starts, 0, 1)
    columns = np.empty(starts[-1], np.int64)
    _call("reach", block, roots, len(roots), starts, columns, len(roots) + 1)
    return columns, starts


def coloured(pattern: Any, is_symmetric: bool) -> np.ndarray:
    """A colour for each column of a sparse matrix, so that the sums of the columns of each colour give every entry."""
    lists = [y.astype(np.int64) for x in (pattern.tocsc(), pattern.tocsr()) for y in (x.indptr, x.indices)]
    colours, work = (np.full(pattern.shape[1], -1, np.int64) for _ in range(2))
    _call("colour", _words(*lists), len(colours), is_symmetric, colours, work)
    return colours
