"""Winograd's minimal filtering along one axis, as three matrices.

F(m, r) gives m outputs of a filter of r taps from m + r - 1 products. One matrix takes a patch of the image to those
points, one takes the filter there, and the transpose of the third takes their products back to a tile of outputs. The
filter's gradient is the same with the roles changed: the patch and the tile's gradient go there, and the filter's
comes back.
"""

import math
from typing import NamedTuple

import numpy as np

# Where the polynomials are evaluated, besides infinity. The usual 0, 1, -1, 2, -2 have four times the error of the last
# row. These have few bits, so that only the filter's matrix is rounded.
_PLACES = {
    3: (1, -1),
    4: (0, 1, -1),
    5: (5 / 8, -5 / 8, 3 / 2, -3 / 2),
    6: (0, 5 / 8, -5 / 8, 3 / 2, -3 / 2),
}


def _toom_cook(outputs: int, taps: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    if taps == 1:
        return np.eye(outputs), np.ones((outputs, 1)), np.eye(outputs)
    if outputs == 1:
        return np.eye(taps), np.eye(taps), np.ones((taps, 1))
    places = np.array(_PLACES[outputs + taps - 1], float)
    others = [np.delete(places, i) for i in range(len(places))]
    patch = np.array([*(np.append(np.poly(x)[::-1], 0) for x in others), np.poly(places)[::-1]])
    scales = np.array([*(np.prod(place - x) for place, x in zip(places, others)), 1])
    weights, tile = (np.vstack([np.vander(places, n, increasing=True), np.eye(n)[-1]]) for n in (taps, outputs))
    return patch, weights / scales[:, None], tile


class Filtering(NamedTuple):
    """F(outputs, taps) with a stride."""

    outputs: int
    taps: int
    stride: int

    def _pieces(self) -> list[range]:
        """Taps that are a stride apart form a filter with no stride. A long one is cut, as many points lose digits."""
        pieces, most = [], max(_PLACES) + 1 - self.outputs
        for phase in (range(start, self.taps, self.stride) for start in range(self.stride)):
            count = math.ceil(len(phase) / most)
            pieces += [phase[len(phase) * i // count : len(phase) * (i + 1) // count] for i in range(count)]
        return pieces

    @property
    def points(self) -> int:
        return sum(self.outputs + len(piece) - 1 for piece in self._pieces())

    def matrix(self, role: str) -> np.ndarray:
        """For the `patch`, the `filter` or the `tile`, with a row for each point."""
        places, blocks = np.eye((self.outputs - 1) * self.stride + self.taps), []
        for piece in self._pieces():
            patch, weights, tile = _toom_cook(self.outputs, len(piece))
            patch = patch @ places[piece[0] :: self.stride][: len(patch)]
            blocks.append({"patch": patch, "filter": weights @ np.eye(self.taps)[piece], "tile": tile}[role])
        return np.vstack(blocks)
