"""Whole programs, each written once for each framework in the way that comes naturally there.

A module here has `inputs()`, a list of the arguments of its calls, and a `TOLERANCE`. For each framework it has a
function of that name, which returns `call(*arguments)`. A call takes NumPy arrays, and returns a tuple of them.
"""

import pkgutil
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import ClassVar

import numpy as np

from benchmarks.derivatives import leaves, spread
from benchmarks.frameworks import FRAMEWORKS


@dataclass(frozen=True)
class Program:
    name: str

    title: ClassVar = "program"
    read: ClassVar = staticmethod(lambda result: result)
    fewest_timed_calls: ClassVar = 5
    settling_seconds: ClassVar = 0.0

    @property
    def module(self) -> ModuleType:
        return import_module(f"{__name__}.{self.name}")

    @property
    def frameworks(self) -> list[str]:
        return [name for name, x in FRAMEWORKS.items() if callable(vars(self.module).get(x.function))]

    @property
    def tolerance(self) -> float:
        return self.module.TOLERANCE

    @property
    def checked_calls(self) -> int:
        return len(self.batches())

    def batches(self) -> list[tuple]:
        return self.module.inputs()

    def results(self, outputs: list) -> list[np.ndarray]:
        return leaves(outputs)

    def difference(self, runs: list[list[np.ndarray]]) -> float:
        return spread(runs)


PROGRAMS = {x.name: Program(x.name) for x in pkgutil.iter_modules(__path__) if not x.name.startswith("_")}
