"""What the backend asks of a device: kernel launches and cuBLAS products, with the order that they must keep."""

from typing import NamedTuple

import numpy as np

STREAM = 1  # the legacy default stream, as DLPack and the CUDA array interface number it
SYMBOL = "jitgrad_kernel"


class Kernel(NamedTuple):
    """All that decides a kernel's machine code."""

    source: str  # defines `kernel`
    dtypes: tuple[str, ...]  # of its parameters
    most_threads: int
    cluster: int = 1  # blocks that run together and read each other's shared memory


class Launch(NamedTuple):
    kernel: Kernel
    blocks: int
    threads: int
    arguments: tuple[np.generic, ...]


class Matrix(NamedTuple):
    """Strides count elements."""

    address: int
    batch_stride: int
    pitch: int  # between rows, or between columns if transposed
    transposed: bool


class LibraryProduct(NamedTuple):
    """`c = a @ b`, by cuBLAS."""

    a: Matrix
    b: Matrix
    c: Matrix
    batch: int
    rows: int
    columns: int
    depth: int
    dtype: np.dtype


class Task(NamedTuple):
    work: Launch | LibraryProduct
    after: tuple[int, ...]  # earlier tasks
