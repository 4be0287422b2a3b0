"""What the backend asks of a device: kernel launches and library calls, with the order that they must keep."""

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
    """A kernel of ours, on a grid of one axis."""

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


class Stack(NamedTuple):
    """Whole matrices, end to end."""

    address: int
    stride: int  # in bytes
    length: int
    table: int  # of each one's address, for a batched call; or zero, for a call to each

    @property
    def addresses(self) -> range:
        return range(self.address, self.address + self.length * self.stride, self.stride)


class LibrarySolve(NamedTuple):
    """The `triangular_solve` of `graph.primitives.routines`, in place, by cuBLAS."""

    triangles: Stack
    sides: Stack
    rows: int  # of each right side
    columns: int
    dtype: np.dtype
    lower: bool
    transposed: bool
    unit: bool
    right: bool


class LibraryFactoring(NamedTuple):
    """`cholesky`, `lu`, `eigh` or `eigvalsh`, in place, of matrices that are ordered by columns."""

    name: str
    matrices: Stack
    side: int
    dtype: np.dtype
    status: int  # the address of an int32 for each matrix
    extra: int  # the address of the pivots, or of the eigenvalues


LibraryWork = LibraryProduct | LibrarySolve | LibraryFactoring
Work = Launch | LibraryWork


class Task(NamedTuple):
    """A node of a graph."""

    work: Work
    after: tuple[int, ...]  # earlier tasks
