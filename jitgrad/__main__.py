"""The `jitgrad` command."""

import argparse
import signal
import sys
from collections.abc import Sequence

from jitgrad import BackendError
from jitgrad.mnist import idx, training
from jitgrad.saving import expanded


def _info(options: argparse.Namespace) -> None:
    try:
        from jitgrad.inspection import machine  # it loads the backends, which read their settings

        machine.report(options.clear_cache)
    except (OSError, ValueError) as failure:
        raise BackendError(failure) from None


def make_parser() -> argparse.ArgumentParser:
    """Each subcommand sets `run`, the function that takes its parsed options."""
    parser = argparse.ArgumentParser(
        prog="jitgrad", description="Automatic differentiation for NumPy code, compiled by Numba."
    )
    commands = parser.add_subparsers(title="commands", dest="command", required=True)

    summary = "train a classifier of handwritten digits, and report its accuracy and speed"
    mnist = commands.add_parser("mnist", help=summary, description=summary)
    mnist.add_argument(
        "--model",
        choices=training.MODELS,
        default="softmax",
        help="softmax regression (the default), a 784-256-128-10 ReLU network, or a convolutional network",
    )
    mnist.add_argument(
        "--backend", choices=["cpu", "cuda", "numpy"], default="cpu", help="what runs the model (default: cpu)"
    )
    mnist.add_argument(
        "--data",
        type=expanded,
        metavar="DIR",
        help="folder with MNIST's four IDX files, gzipped or not (default: a packaged subset)",
    )
    mnist.set_defaults(run=lambda options: training.run(options.model, options.backend, options.data))

    summary = "show the versions, CPU target, threads, GPU and kernel cache"
    info = commands.add_parser("info", help=summary, description=summary)
    info.add_argument("--clear-cache", action="store_true", help="remove the compiled kernels, and no other files")
    info.set_defaults(run=_info)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    options = make_parser().parse_args(argv)
    try:
        options.run(options)
    except (BackendError, idx.DataError) as error:
        print("jitgrad: error:", *str(error).splitlines(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("jitgrad: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    return 0


if __name__ == "__main__":
    sys.exit(main())
