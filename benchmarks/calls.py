"""Time what a call costs besides its arithmetic: eager gradients, ways to pass arguments, and tracing with lowering.

The exit status is 1 if the results of a row disagree, or if anything but a peer fails to run.
"""

import multiprocessing
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from time import perf_counter

from benchmarks import objectives, report
from benchmarks.arguments import ARGUMENTS
from benchmarks.derivatives import BESIDE_COMPILED, BESIDE_PYTORCH, Derivative
from benchmarks.frameworks import FRAMEWORKS
from benchmarks.selection import Selection
from benchmarks.workloads import WORKLOADS

_network = partial(Derivative, frameworks=BESIDE_PYTORCH, dtype="float32")
_ode = partial(Derivative, objectives.ode, objectives.ode_inputs, (1000,), BESIDE_COMPILED)

CALLS = {
    "eager_classifier": _network(objectives.classifier, objectives.classifier_inputs, (16, 64, 64, 10), batch=32),
    "eager_attention": _network(objectives.attention_block, objectives.attention_inputs, (4, 16, 32)),
    "eager_scalars": Derivative(objectives.mixed_scalars, objectives.mixed_scalars_inputs, (12,), BESIDE_PYTORCH),
    **ARGUMENTS,
    "eager_scan": _ode("value"),
    "eager_scan_gradient": _ode("value_and_grad"),
    "eager_hessian": _ode("hessian"),
}
TRACING = "tracing_gpt"


def tracing_seconds(repeats: int = 7) -> float:
    """The median time to trace a new step of `gpt` and to lower it. No kernel is compiled or loaded."""
    workload, times = WORKLOADS["gpt"], []
    module, batch = import_module(FRAMEWORKS["jitgrad"].module(workload.kind)), workload.batches()[0]
    for _ in range(repeats):
        step = module.build(workload, "cpu")
        start = perf_counter()
        step.program(*batch)
        times.append(perf_counter() - start)
    return statistics.median(times)


def main() -> int:
    selection = Selection("calls", __doc__, CALLS, seconds=0.5, others=(TRACING,)).parse()
    rows = selection.measure()
    if rows:
        print("Median microseconds a call\n\n" + report.tables(rows))
    if TRACING in selection.rows:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            print(f"\n{TRACING}: {1e3 * process.submit(tracing_seconds).result():.1f} ms to trace and lower one step")
    return 0 if all(row.passed for row in rows.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
