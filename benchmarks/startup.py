"""Time what comes before the steady steps: a new process, compiling with an empty cache, and a new batch size.

Each figure is the median over new processes, whose peak memory is given too.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from importlib import import_module
from importlib.util import find_spec
from time import perf_counter, time

from benchmarks.frameworks import FRAMEWORKS
from benchmarks.workloads import WORKLOADS

PACKAGES = ("jitgrad", "torch", "jax", "pytensor")
STEPS = 200  # before the memory is read


def first_steps(package: str, name: str, started: float) -> dict[str, float]:
    workload = WORKLOADS[name]
    module = import_module(FRAMEWORKS[package].module(workload.kind))
    place = getattr(module, "place", lambda array, device: array)
    batch = [place(array, "cpu") for array in workload.batches()[0]]
    building = perf_counter()
    step = module.build(workload, "cpu")
    float(step(*batch))
    figures = {"to the first step, s": time() - started, "of that, building, s": perf_counter() - building}
    for _ in range(STEPS):
        float(step(*batch))
    figures["peak, MiB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    if package in ("jitgrad", "jax"):  # PyTorch compiles nothing, and PyTensor's shapes are fixed
        changing = perf_counter()
        float(step(*(array[:-11] for array in batch)))
        figures["a new batch size, ms"] = 1e3 * (perf_counter() - changing)
    return figures


def in_new_process(package: str, name: str, cold: bool) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as empty:
        code = f"import json, benchmarks.startup as s; print(json.dumps(s.first_steps{package, name, time()}))"
        environment = os.environ | ({"JITGRAD_CACHE_DIR": empty} if cold else {})
        return json.loads(subprocess.check_output([sys.executable, "-c", code], env=environment))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.startup", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    cases = [(package, "mlp", False) for package in PACKAGES if find_spec(package)]
    for package, name, cold in [*cases, ("jitgrad", "mlp", True), ("jitgrad", "gpt", True)]:
        # An extra first process fills the caches.
        runs = [in_new_process(package, name, cold) for _ in range(rounds + (not cold))][-rounds:]
        figures = "; ".join(f"{key}: {statistics.median(run[key] for run in runs):.3g}" for key in runs[0])
        print(f"{package}, {name}, {'empty cache' if cold else 'warm'}: {figures}", flush=True)


if __name__ == "__main__":
    main()
