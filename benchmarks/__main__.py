"""Time one training step in jitgrad and in whichever peers are installed.

The exit status is 1 if the losses of a row disagree, or if anything but a peer fails to run.
"""

import argparse
import json
import sys
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path

from benchmarks import report
from benchmarks.frameworks import FRAMEWORKS
from benchmarks.measure import measure_all
from benchmarks.workloads import WORKLOADS


def positive_integer(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def layer_sizes(text: str) -> tuple[int, ...]:
    if "," not in text:
        raise argparse.ArgumentTypeError("give at least the input and output sizes, as in 300,13")
    return tuple(map(positive_integer, text.split(",")))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", metavar="workload", help=f"any of {', '.join(WORKLOADS)} (default: all)")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--only", nargs="+", choices=FRAMEWORKS, metavar="FRAMEWORK", help=f"any of {', '.join(FRAMEWORKS)}")
    add("--seconds", type=float, default=1.0, help="time on each workload, for each framework and round (default: 1)")
    add("--rounds", type=positive_integer, default=1, help="repeat, and take the median of medians (default: 1)")
    add("--json", type=Path, metavar="FILE", help="also write every round's times and losses here")
    add("--batch", type=positive_integer, help="replace the batch size")
    add("--sizes", type=layer_sizes, help="replace the layer sizes, inputs first, as in 300,77,13")
    add("--dtype", choices=["float32", "float64"], help="replace the dtype")
    arguments = parser.parse_args()
    for name in arguments.workloads:
        if name not in WORKLOADS:
            parser.error(f"no workload is called {name}; choose from {', '.join(WORKLOADS)}")
    for name in arguments.only or []:
        if arguments.device not in FRAMEWORKS[name].devices:
            parser.error(f"{name} does not run on {arguments.device}")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"there is no folder {arguments.json.parent}")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    device = arguments.device
    overrides = {key: value for key in ("batch", "sizes", "dtype") if (value := getattr(arguments, key))}
    workloads = {name: replace(WORKLOADS[name], **overrides) for name in arguments.workloads or WORKLOADS}
    names = [
        name
        for name, framework in FRAMEWORKS.items()
        if device in framework.devices and (name in arguments.only if arguments.only else find_spec(framework.package))
    ]

    results = measure_all(workloads, names, device, arguments.seconds, arguments.rounds)
    rows = {name: report.summarize(rounds) for name, rounds in results.items()}
    machine = report.machine(names, device)
    method = {"device": device, "rounds": arguments.rounds, "seconds": arguments.seconds} | overrides
    for heading, facts in [("\nMachine", machine), ("Median microseconds a step", method)]:
        print(f"{heading}: " + ", ".join(f"{key} {value}" for key, value in facts.items()))
    print("\n" + report.table(rows, names))
    if arguments.json:
        details = {name: {"workload": asdict(workloads[name]), **asdict(row)} for name, row in rows.items()}
        arguments.json.write_text(json.dumps({"machine": machine, "method": method, "rows": details}, indent=2) + "\n")
    return 0 if all(row.passed for row in rows.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
