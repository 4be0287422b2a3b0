"""From the file that `python -m benchmarks --json` wrote: the table and the chart of docs/performance.md."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.report import PEAK
from benchmarks.sweep import RATIO, USUAL
from benchmarks.workloads import WORKLOADS

COLUMNS = {"jitgrad": "jitgrad", "torch": "PyTorch", "torch-compile": "compiled", "jax": "JAX", "pytensor": "PyTensor"}


def table(rows: dict[str, dict], peak: float) -> str:
    lines = [["Workload", *COLUMNS.values(), "Fastest peer / jitgrad", "`numpy` backend / jitgrad", "Of peak"]]
    lines.append(["---", *["--:"] * (len(lines[0]) - 1)])
    for name, row in rows.items():
        times, ratios = row["microseconds"], row["ratios"]
        cells = [f"{times[x]:,.{times[x] < 100:d}f}" if x in times else "-" for x in COLUMNS]
        cells += [f"**{ratios[RATIO]:.2f}x**", f"{ratios['jitgrad-numpy / jitgrad']:.1f}x"]
        share = f"{WORKLOADS[name].flops / times['jitgrad'] / 1e3 / peak:.0%}" if name in WORKLOADS else "-"
        lines.append([name, *cells, share])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def draw(rows: dict[str, dict], path: Path) -> None:
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "jitgrad"}
    figure, axes = plt.subplots(figsize=(7, 3.6), layout="constrained")
    labels = [f"{name}  {row['ratios'][RATIO]:.2f}x" for name, row in rows.items()]
    axes.barh(labels, [row["ratios"][RATIO] for row in rows.values()], color="#8fb8de")
    axes.axvline(1, color="grey", linewidth=0.8, linestyle=":", label="the fastest peer", zorder=0)
    axes.set_xlabel("The fastest of PyTorch, JAX and PyTensor, over jitgrad")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="center right", frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    results = json.loads(arguments.results.read_text())
    rows = {name: results["rows"][name] for name in USUAL if name in results["rows"]}
    print(table(rows, results["machine"][PEAK]))
    draw(rows, arguments.picture)


if __name__ == "__main__":
    main()
