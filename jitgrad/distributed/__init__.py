"""Data-parallel training over MPI. The same script runs under `mpiexec -n N`, or alone.

From the top down: `parallel` wraps the optimizer, and `averaging` averages the gradients in its step. `collectives` has
the functions that users call. `startup` finds the ranks, and `mpi` is all that knows mpi4py. `state` broadcasts and
saves values, `streams` deals out random numbers, `buckets` puts an all-reduce in a graph, and `launcher` reads what
mpiexec has set. MPI starts on first use. Under a launcher, this import makes an uncaught exception end the whole job.
"""

from jitgrad.distributed.collectives import broadcast, gather, load, rank, save, share, size
from jitgrad.distributed.parallel import DataParallel

__all__ = ["DataParallel", "broadcast", "gather", "load", "rank", "save", "share", "size"]
