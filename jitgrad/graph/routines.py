"""Routines: primitives that work on whole arrays, and so never fuse. This is what each means, in NumPy."""

from collections.abc import Callable, Sequence

import numpy as np

ROUTINES: dict[str, Callable[..., Sequence[np.ndarray]]] = {}
