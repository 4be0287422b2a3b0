"""The command line that chooses the rows and the frameworks of a table."""

import argparse
from importlib.util import find_spec

from benchmarks import avx2, report
from benchmarks.frameworks import FRAMEWORKS
from benchmarks.measure import measure_all


class Selection:
    """`others` names the rows that the command measures by itself."""

    def __init__(self, command: str, description: str, workloads: dict, seconds: float, others: tuple = ()) -> None:
        self._workloads, self._every = workloads, [*workloads, *others]
        self._names = [name for name in FRAMEWORKS if any(name in x.frameworks for x in workloads.values())]
        self.parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{command}", description=description)
        add = self.parser.add_argument
        add("starts", nargs="*", metavar="row", help=f"a name or its start (default: all): {', '.join(self._every)}")
        add("--only", nargs="+", choices=self._names, metavar="FRAMEWORK", help=f"any of {', '.join(self._names)}")
        add("--seconds", type=float, default=seconds, help=f"for each row, framework and round (default: {seconds})")
        add("--rounds", type=int, default=1, help="repeat, and take the median of medians (default: 1)")
        avx2.add_option(self.parser)

    def parse(self) -> "Selection":
        self.arguments = self.parser.parse_args()
        for start in self.arguments.starts:
            if not any(name.startswith(start) for name in self._every):
                self.parser.error(f"no row's name starts with {start}")
        self.rows = [name for name in self._every if name.startswith(tuple(self.arguments.starts) or "")]
        self.frameworks = self.arguments.only or [name for name in self._names if find_spec(FRAMEWORKS[name].package)]
        return self

    def measure(self) -> dict[str, report.Row]:
        """Prints what the machine is, and times the chosen workloads."""
        chosen = {name: x for name, x in self._workloads.items() if name in self.rows}
        chosen = {name: x for name, x in chosen.items() if set(self.frameworks) & set(x.frameworks)}
        names = [name for name in self.frameworks if any(name in x.frameworks for x in chosen.values())]
        results = measure_all(chosen, names, "cpu", self.arguments.seconds, self.arguments.rounds)
        print(report.facts("\nMachine", report.machine(names, "cpu")))
        return {name: report.summarize(chosen[name], rounds) for name, rounds in results.items()}
