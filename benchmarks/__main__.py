"""Time training steps and derivatives in jitgrad and in whichever peers are installed.

The exit status is 1 if the results of a row disagree, or if anything but a peer fails to run.
`python -m benchmarks.features` measures single features, `python -m benchmarks.calls` the cost of a call,
`python -m benchmarks.checkpoint` what `checkpoint` costs and saves, and
`python -m benchmarks.gpt2` the fine-tuning of a pretrained model.
"""

import argparse
import json
import sys
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

from benchmarks import avx2, report
from benchmarks.derivatives import DERIVATIVES
from benchmarks.frameworks import FRAMEWORKS
from benchmarks.measure import AnyWorkload, measure_all
from benchmarks.workloads import WORKLOADS

EVERY_WORKLOAD = WORKLOADS | DERIVATIVES
SIZES_HELP = """replace the sizes: a dense network's layers, inputs first, as in 300,77,13; points,dimensions,parts
for mixture; or the one number of variables, steps or points for the other derivatives"""
NAMED_SIZES = {
    name: [key for key, value in asdict(WORKLOADS[name]).items() if isinstance(value, int | tuple) and key != "batch"]
    for name in ("cnn", "gpt", "lstm")
}
SET_HELP = "replace sizes by name, as in width=96 channels=8,24: " + "; ".join(
    f"{name} has {', '.join(keys)}" for name, keys in NAMED_SIZES.items()
)


def positive_integer(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def sizes(text: str) -> tuple[int, ...]:
    return tuple(map(positive_integer, text.split(",")))


def named_size(text: str) -> tuple[str, int | tuple[int, ...]]:
    name, _, value = text.partition("=")
    if not any(name in keys for keys in NAMED_SIZES.values()):
        raise argparse.ArgumentTypeError(f"no size is called {name}")
    return name, sizes(value) if name == "channels" else positive_integer(value)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    default = "all that the other options suit; on cuda, the training steps"
    add("workloads", nargs="*", metavar="workload", help=f"any of {', '.join(EVERY_WORKLOAD)} (default: {default})")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--only", nargs="+", choices=FRAMEWORKS, metavar="FRAMEWORK", help=f"any of {', '.join(FRAMEWORKS)}")
    add("--seconds", type=float, default=1.0, help="time on each workload, for each framework and round (default: 1)")
    add("--rounds", type=positive_integer, default=1, help="repeat, and take the median of medians (default: 1)")
    add("--json", type=Path, metavar="FILE", help="also write every round's times and results (norms, for arrays) here")
    add("--batch", type=positive_integer, help="replace a network's batch size")
    add("--sizes", type=sizes, help=SIZES_HELP)
    add("--set", type=named_size, nargs="+", default=[], metavar="NAME=SIZE", help=SET_HELP)
    avx2.add_option(parser)
    add("--dtype", choices=["float32", "float64"], help="replace the dtype")
    return parser


def check(arguments: argparse.Namespace) -> None:
    for name in arguments.workloads:
        if name not in EVERY_WORKLOAD:
            raise ValueError(f"no workload is called {name}; choose from {', '.join(EVERY_WORKLOAD)}")
    for name in arguments.only or []:
        if arguments.device not in FRAMEWORKS[name].devices:
            raise ValueError(f"{name} does not run on {arguments.device}")
    if arguments.json and not arguments.json.parent.is_dir():
        raise ValueError(f"there is no folder {arguments.json.parent}")


def choose_workloads(arguments: argparse.Namespace, changes: dict, frameworks: set[str]) -> dict[str, AnyWorkload]:
    """A workload that the options do not suit is an error if it was named, and is left out otherwise."""
    workloads = {}
    for name in arguments.workloads or (WORKLOADS if arguments.device == "cuda" else EVERY_WORKLOAD):
        workload = EVERY_WORKLOAD[name]
        try:
            if frameworks.isdisjoint(workload.frameworks):
                raise ValueError(f"runs only in {', '.join(workload.frameworks)}")
            workloads[name] = workload.changed(**changes)
        except ValueError as error:
            if arguments.workloads:
                raise ValueError(f"{name} {error}") from None
    if not workloads:
        raise ValueError("no workload suits these options")
    return workloads


def main() -> int:
    parser = make_parser()
    arguments = parser.parse_args()
    device = arguments.device
    changes = {key: value for key in ("batch", "sizes", "dtype") if (value := getattr(arguments, key))}
    changes |= dict(arguments.set)
    available = [
        name
        for name, framework in FRAMEWORKS.items()
        if device in framework.devices and (name in arguments.only if arguments.only else find_spec(framework.package))
    ]
    try:
        check(arguments)
        workloads = choose_workloads(arguments, changes, set(available))
    except ValueError as error:
        parser.error(str(error))
    names = [name for name in available if any(name in workload.frameworks for workload in workloads.values())]

    results = measure_all(workloads, names, device, arguments.seconds, arguments.rounds)
    rows = {name: report.summarize(workloads[name], rounds) for name, rounds in results.items()}
    machine = report.machine(names, device)
    method = {"device": device, "rounds": arguments.rounds, "seconds": arguments.seconds, "avx2": arguments.avx2}
    method |= changes
    print(report.facts("\nMachine", machine))
    print(report.facts("Median microseconds a call", method))
    print("\n" + report.tables(rows))
    for note in report.above_peak(rows, machine[report.PEAK]) if device == "cpu" else ():
        print(note)
    if arguments.json:
        details = {"machine": machine, "method": method, "rows": {name: asdict(row) for name, row in rows.items()}}
        arguments.json.write_text(json.dumps(details, indent=2, default=report.serialized) + "\n")
    return 0 if all(row.passed for row in rows.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
