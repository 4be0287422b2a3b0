"""The columns of the table, and a module for each library.

A module has `place(array, device)`, which puts a batch where its steps expect it before the clock starts, and
builders `(workload, device) -> step`. `step(x, y)` trains on one batch and returns the loss before the update, as
anything that `float` accepts. Only the process that times a framework imports its module.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Framework:
    package: str
    builder: str = "build"
    devices: tuple[str, ...] = ("cpu", "cuda")

    @property
    def module(self) -> str:
        return f"{__name__}.{self.package}_steps"

    @property
    def is_peer(self) -> bool:
        return self.package not in ("jitgrad", "numpy")


FRAMEWORKS = {
    "jitgrad": Framework("jitgrad"),
    "jitgrad-numpy": Framework("jitgrad", "build_reference", ("cpu",)),
    "numpy": Framework("numpy", devices=("cpu",)),
    "torch": Framework("torch"),
    "torch-compile": Framework("torch", "build_compiled"),
    "torch-graph": Framework("torch", "build_captured", ("cuda",)),
    "jax": Framework("jax"),
    "pytensor": Framework("pytensor", devices=("cpu",)),
}
