"""Between tensors and arrays. Floats of 16 bits become float32."""

from typing import Any

import numpy as np
import torch


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    return np.dtype(str(_widened(dtype)).removeprefix("torch."))


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """It may share the tensor's memory."""
    return tensor.detach().to(_widened(tensor.dtype)).numpy(force=True)


def blank(shape: Any, dtype: np.dtype) -> torch.Tensor:
    """Zeros, which take no memory until they are touched. An export reads only shapes and dtypes."""
    return torch.from_numpy(np.zeros(shape, dtype))
