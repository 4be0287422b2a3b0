"""Between tensors and arrays. Floats of 16 bits become float32."""

import math
from typing import Any

import numpy as np
import torch

from jitgrad.trace import stable
from jitgrad.trace.array import Array, lift

HALVES = torch.float16, torch.bfloat16


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALVES else dtype


def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    return np.dtype(str(_widened(dtype)).removeprefix("torch."))


def rounded(x: Any, half: torch.dtype) -> Any:
    """The nearest floats of 16 bits, as float32. The gradient passes unchanged."""
    x, limits = Array(lift(x, np.dtype(np.float32))), torch.finfo(half)
    last_bit = np.frexp(np.maximum(abs(x), limits.tiny))[1] + (math.frexp(limits.eps)[1] - 2)
    y = np.ldexp(np.rint(np.ldexp(x, -last_bit)), last_bit)
    return stable.surrogate(np.where(abs(y) > limits.max, y * np.inf, y), x)


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """It may share the tensor's memory."""
    return tensor.detach().to(_widened(tensor.dtype)).numpy(force=True)


def blank(shape: Any, dtype: np.dtype) -> torch.Tensor:
    """Zeros, which take no memory until they are touched. An export reads only shapes and dtypes."""
    return torch.from_numpy(np.zeros(shape, dtype))
