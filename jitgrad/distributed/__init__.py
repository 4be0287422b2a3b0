"""Data-parallel training over MPI. The same script runs under `mpiexec -n N`, or alone.

`team` finds the ranks, `launcher` tells whether there are any, and `mpi` is all that knows mpi4py. `averaging` and
`buckets` put the all-reduce in a step, `parallel` wraps the optimizer, `state` makes values alike and saves them,
and `streams` deals out random numbers. MPI starts on first use. Under a launcher, this import makes an uncaught
exception end the whole job.
"""

from jitgrad.distributed.parallel import DataParallel
from jitgrad.distributed.state import broadcast, load, save
from jitgrad.distributed.team import gather, rank, share, size

__all__ = ["DataParallel", "broadcast", "gather", "load", "rank", "save", "share", "size"]
