"""One-thread ranks against one: `mpiexec -n 2 python -m benchmarks.distributed [workload ...]`.

The forms take turns, so all meet the same noise. While rank 0 runs alone, the others sleep.
"""

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Callable

import jitgrad as jg
from benchmarks.frameworks.jitgrad_steps import LOSSES, NETWORKS, OPTIMIZERS
from benchmarks.workloads import WORKLOADS, Workload
from jitgrad import distributed

TURN_SECONDS = 0.15


def stepper(workload: Workload, wrap: Callable) -> Callable[[int], float]:
    layers, batches = [[jg.Variable(array) for array in layer] for layer in workload.layers()], workload.batches()
    network, optimizer = NETWORKS[type(workload)], wrap(OPTIMIZERS[workload.optimizer](layers, lr=workload.lr))
    step = optimizer.minimize(lambda x, y: LOSSES[workload.loss](network(workload, layers, x), y))
    return lambda i: float(step(*batches[(i + distributed.rank()) % len(batches)]))


def durations(step: Callable[[int], float], count: int) -> list[float]:
    times = []
    for i in range(count):
        start = time.perf_counter()
        step(i)
        times.append(time.perf_counter() - start)
    return times


def forms_of(workload: Workload) -> dict[str, tuple[Callable[[int], float], int, bool]]:
    """Each form's step, the rows that a step trains on in all, and whether only rank 0 runs it."""
    ranks, plain = distributed.size(), stepper(workload, lambda optimizer: optimizer)
    shard = workload.changed(batch=workload.batch // ranks)
    overlapping = stepper(workload, lambda optimizer: distributed.DataParallel(optimizer, overlap=True))
    return {
        "one rank": (plain, workload.batch, True),
        "ranks that send nothing": (plain, ranks * workload.batch, False),
        "a batch each": (stepper(workload, distributed.DataParallel), ranks * workload.batch, False),
        "a batch each, overlap=True": (overlapping, ranks * workload.batch, False),
        "one batch shared": (stepper(shard, distributed.DataParallel), ranks * shard.batch, False),
    }


def measure(name: str, turns: int) -> None:
    forms, times = forms_of(WORKLOADS[name]), defaultdict(list)
    once = max(min(durations(step, 4)) for step, _, _ in forms.values())
    count = max(distributed.gather(max(4, int(TURN_SECONDS / once))))
    for _ in range(turns):
        for form, (step, _, alone) in forms.items():
            own = durations(step, count)[1:] if distributed.rank() == 0 or not alone else [0.0]
            times[form].append(max(distributed.gather(statistics.mean(own))))
    if distributed.rank() == 0:
        seconds = {form: statistics.median(each) for form, each in times.items()}
        rates = {form: rows / seconds[form] for form, (_, rows, _) in forms.items()}
        print(f"{name}, {distributed.size()} ranks")
        for form in forms:
            print(f"  {form:28}{seconds[form] * 1e6:9,.0f} us a step {rates[form] / rates['one rank']:6.2f}x the rows")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["cnn"], metavar="|".join(WORKLOADS))
    parser.add_argument("--turns", type=int, default=7)
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - WORKLOADS.keys():
        parser.error(f"there is no workload {min(unknown)!r}")
    distributed.size()
    jg.set_num_threads(1)
    for name in arguments.workloads:
        measure(name, arguments.turns)


if __name__ == "__main__":
    main()
