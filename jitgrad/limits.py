"""What the machine allows this process, and what jitgrad allows a trace. See docs/limits.md."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from jitgrad.errors import error

MOST_OPERATIONS = 500_000  # in one trace, not counting those of its gradients
UNCHECKED_BYTES = 16 << 20  # a smaller need is not worth reading the system's files for
ROOT = Path("/")


def _control_groups(controller: str) -> Iterator[Path]:
    """The folder of the process's group and of each above it, in either version of Linux's cgroups."""
    with contextlib.suppress(OSError):
        for line in (ROOT / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                mount, group = ROOT / "sys/fs/cgroup" / (controllers and controller), Path(name.lstrip("/"))
                yield from (mount / each for each in (group, *group.parents))


def _figures(file: Path) -> dict[str, int]:
    return {name.rstrip(":"): int(value) for name, value, *_ in map(str.split, file.read_text().splitlines())}


def core_quota() -> float:
    """The cores' worth of time that the process's control groups allow."""
    cores = math.inf
    for group in _control_groups("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # "max" is no number, and no limit
                quota, period = map(int, " ".join((group / name).read_text() for name in files).split())
                cores = min(cores, quota / period if quota > 0 else math.inf)
    return cores


def free_memory() -> float:
    """The bytes that the process can still fill without being killed. Cached files count as free, and so does swap."""
    if setting := os.environ.get("JITGRAD_FREE_MEMORY"):
        with contextlib.suppress(ValueError):
            if float(setting) >= 0:
                return float(setting)
        raise ValueError(f"JITGRAD_FREE_MEMORY must be a number of bytes or inf, not {setting!r}")
    free, swap = math.inf, 0
    with contextlib.suppress(OSError, KeyError, ValueError):
        machine = _figures(ROOT / "proc/meminfo")
        free, swap = machine["MemAvailable"] << 10, machine["SwapFree"] << 10
    versions = ("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
    for group in _control_groups("memory"):
        for *files, prefix in versions:
            with contextlib.suppress(OSError, KeyError, ValueError):
                limit, used = (int((group / name).read_text()) for name in files)
                uses = _figures(group / "memory.stat")
                free = min(free, max(0, limit - used + uses[f"{prefix}inactive_file"] + uses[f"{prefix}active_file"]))
    return free + swap


def readable(nbytes: float) -> str:
    """A number of bytes, in the unit that suits it."""
    power = min(max(int(nbytes).bit_length() - 1, 0) // 10, 6)
    return f"{nbytes / 1024**power:,.1f} {' KMGTPE'[power]}iB" if power else f"{nbytes:.0f} bytes"


@contextlib.contextmanager
def allocating(what: str, nbytes: int, reused: int = 0, detail: Callable[[], str] = str) -> Iterator[None]:
    """Refuses a block that needs more than is free, apart from `reused` bytes that the process has filled already.

    Linux grants more memory than it has, and kills the process that goes on to fill it.
    """

    def refusal(reason: str) -> MemoryError:
        return error(MemoryError, f"{what} needs {readable(nbytes)} of memory, {reason}{detail()}")

    if nbytes - reused > UNCHECKED_BYTES and nbytes > (free := free_memory() + reused):
        raise refusal(f"and only {readable(free)} is free")
    try:
        yield
    except MemoryError as failure:
        raise refusal("which the system refused") from failure
