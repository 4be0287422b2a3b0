"""Time a fine-tuning step of a pretrained GPT-2, and read its peak memory, in jitgrad and in PyTorch.

Both run the model of `transformers`, which jitgrad imports as examples/gpt2.py does. Each has its own process,
and takes AdamW steps in float32 on the same tokens. The exit status is 1 if the losses disagree.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from time import perf_counter

import numpy as np

from benchmarks import report
from benchmarks.__main__ import positive_integer
from benchmarks.workloads import Workload

LR = 1e-4
# The first step compiles, or makes the optimizer's state, and the second may still touch memory for the first time.
WARM_UP_STEPS = 2


def jitgrad_step(name: str, device: str, dropout: bool):
    from examples.gpt2 import load_model, loss
    from jitgrad import optim

    model, config = load_model(name)
    return optim.AdamW(model.train(dropout), lr=LR).minimize(partial(loss, model), backend=device), config.vocab_size


def torch_step(name: str, device: str, dropout: bool):
    import torch
    from transformers import GPT2LMHeadModel

    from benchmarks.frameworks import torch_networks, torch_steps

    model = GPT2LMHeadModel.from_pretrained(name, attn_implementation="sdpa", dtype=torch.float32)
    model.to(device).train(dropout)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR, fused=True)

    def step(x, y):
        optimizer.zero_grad()
        value = torch_networks.cross_entropy(model(x.to(device), use_cache=False).logits, y.to(device))
        value.backward()
        optimizer.step()
        return value.detach()

    return torch_steps.on_batches(step, "cpu"), model.config.vocab_size


BUILDERS = {"jitgrad": jitgrad_step, "torch": torch_step}


def measure(framework: str, arguments: argparse.Namespace) -> tuple[list[float], list[float], float]:
    """Each step's loss and seconds, and the most MiB that the process held."""
    step, vocabulary = BUILDERS[framework](arguments.model, arguments.device, arguments.dropout)
    shape = (WARM_UP_STEPS + arguments.steps, arguments.batch, arguments.tokens + 1)
    losses, times = [], []
    for batch in np.random.default_rng(0).integers(vocabulary, size=shape):
        x, y = batch[:, :-1].copy(), batch[:, 1:].copy()
        start = perf_counter()
        losses.append(float(step(x, y)))
        times.append(perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return losses, times, peak / (2**20 if sys.platform == "darwin" else 2**10)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpt2", description=__doc__)
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder (default: %(default)s)")
    for name, default in {"batch": 4, "tokens": 128, "steps": 5}.items():
        add(f"--{name}", type=positive_integer, default=default, help=f"(default: {default})")
    add("--dropout", action="store_true", help="apply the model's dropout; the losses are then not compared")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--only", nargs="+", choices=BUILDERS, default=list(BUILDERS))
    arguments = parser.parse_args()

    lines, runs = [["", "milliseconds a step", "first step", "peak MiB on the host", "last loss"]], []
    for framework in arguments.only:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            losses, times, peak = process.submit(measure, framework, arguments).result()
        figures = 1e3 * statistics.median(times[WARM_UP_STEPS:]), 1e3 * times[0], peak
        lines.append([framework, *(f"{figure:,.0f}" for figure in figures), f"{losses[-1]:.4f}"])
        runs.append(losses)

    print(report.facts("Machine", report.machine(arguments.only, arguments.device)))
    print(report.facts("Method", {key: value for key, value in vars(arguments).items() if key != "only"}))
    print("\n" + report.aligned(lines))
    difference = np.ptp(runs, axis=0).max()
    if arguments.dropout or difference <= Workload.tolerance:
        return 0
    print(f"These do not count: the losses differ by {difference:.2g}, more than {Workload.tolerance}")
    return 1


if __name__ == "__main__":
    sys.exit(main())
