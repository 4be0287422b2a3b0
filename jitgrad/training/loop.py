"""The loop over epochs, with its checkpoints and its progress bar."""

import contextlib
import functools
import math
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from jitgrad import random, saving
from jitgrad.atomic import require_writable
from jitgrad.errors import CheckpointError, error
from jitgrad.inspection.units import printable
from jitgrad.optim.optimizer import Optimizer
from jitgrad.optim.ranges import require_count
from jitgrad.trace.variable import Variable
from jitgrad.training.examples import arrays_of, fingerprints
from jitgrad.training.history import VALIDATION, History
from jitgrad.training.model import confined, in_mode, require_model, variables_of
from jitgrad.training.passes import Pass, weighted
from jitgrad.training.process_group import SINGLE_PROCESS, ProcessGroup
from jitgrad.training.stopping import EarlyStopping


class Wrapped(Protocol):
    """An optimizer in a wrapper, such as `DataParallel`."""

    optimizer: Optimizer


def _shuffled(count: int, world: ProcessGroup) -> np.ndarray:
    """Rank 0's order. NumPy shuffles in linear time, where `random.permutation` sorts."""
    seed = world.run_on_root(lambda: random.integers(1 << 62, size=2), "is starting an epoch of fit")
    return np.random.default_rng(seed).permutation(count)


def _synchronize_model(world: ProcessGroup, variables: list[Variable]) -> None:
    """Buffers may follow each rank's own rows, but one model is validated and saved."""
    if any(x.trainable for x in world.broadcast_variables(variables)) and world.rank == 0:
        causes = "unlike processors, or code that changes them outside the optimizer"
        warnings.warn(f"the ranks' weights had drifted apart, and are now rank 0's: look for {causes}", stacklevel=4)


def _run(batches: Pass, order: np.ndarray | range, bar: Any) -> dict[str, float]:
    for loss in batches.steps(order):
        if bar is not None and bar.update():  # true when it has redrawn, a few times a second
            bar.set_postfix_str(f"loss={float(loss):.4g}", refresh=False)
    return batches.figures()


def _bar(shown: bool | None, title: str, steps: int) -> contextlib.AbstractContextManager[Any]:
    if shown is None:
        shown = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
    if not shown:
        return contextlib.nullcontext()
    from tqdm.auto import tqdm

    return tqdm(desc=title, total=steps, unit="step")


def _epoch(
    model: Any, training: Pass, order: np.ndarray | range, held_out: Pass | None, shown: bool | None, title: str
) -> dict[str, float]:
    """Trains on the rows in this order, validates, and returns the figures of both."""
    steps = math.ceil(len(order) / training.batch_size)
    if held_out:
        steps += math.ceil(held_out.count / held_out.batch_size)
    with _bar(shown, title, steps) as bar:
        with in_mode(model, training=True):
            figures = _run(training, order, bar)
        _synchronize_model(training.world, variables_of(model))
        if held_out:
            with in_mode(model, training=False):
                figures |= {VALIDATION + k: x for k, x in _run(held_out, range(held_out.count), bar).items()}
        if bar is not None:
            bar.set_postfix_str(", ".join(f"{printable(name)}={x:.4g}" for name, x in figures.items()), refresh=False)
    return figures


def _agree(world: ProcessGroup, examples: dict[str, tuple[Any, ...]], **settings: Any) -> None:
    """Raises unless all the ranks were given the same data and settings."""
    if world.size > 1:
        claims = [claim for name, arrays in examples.items() for claim in fingerprints(arrays, name)]
        world.agree(["is starting fit", *(f"has {name}={x}" for name, x in settings.items()), *claims])


def _has_checkpoint(path: Path) -> bool:
    """A path that cannot take one fails now, not after an epoch."""
    path.parent.mkdir(parents=True, exist_ok=True)
    require_writable(path)
    return path.exists()


def _resumed(path: Path, state: dict[str, Any], stopping: EarlyStopping, world: ProcessGroup) -> History:
    """Loads the checkpoint if there is one."""
    if not world.run_on_root(lambda: _has_checkpoint(path), "is looking for a checkpoint"):
        return History()
    saved = world.load(path)
    if not isinstance(saved, dict) or not {"history", "best"} <= saved.keys():
        raise error(CheckpointError, f"{path} was not written by fit, so it cannot be resumed: choose another path")
    saving.restore(state, saved, str(path))
    stopping.resume(saved["best"])
    return History(saved["history"])


def fit(
    model: Any,
    loss: Callable[..., Any],
    optimizer: Optimizer | Wrapped,
    data: Any,
    *,
    epochs: int = 1,
    batch_size: int = 32,
    shuffle: bool = True,
    drop_last: bool = False,
    validation: Any = None,
    patience: int | None = None,
    monitor: str | None = None,
    mode: str | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    callback: Callable[[History], Any] | None = None,
    progress: bool | None = None,
    backend: str = "cpu",
) -> History:
    """Trains `model`, a Module or a nest of Modules and Variables, on batches of `data`, and returns the History.

    `data` and `validation` are tuples of arrays with one example a row. `loss` takes a batch of each array, and returns
    its mean loss, or that and a dict of metrics. The order of the examples follows `jg.random.seed`.

    With `patience`, training stops after that many epochs with no better `monitor` ("val_loss", or with no validation
    "loss"), and the model gets back its best weights. For a metric, `mode` says which is better: "min" or "max".

    A `checkpoint` file is written after each epoch, and if it exists the run goes on from it, up to `epochs` in all.
    `callback(history)` runs after each epoch, and stops training by returning True. `progress` shows or hides the
    bar, which by default appears on a terminal or in a notebook.

    With a `DataParallel` optimizer under `mpiexec`, every rank passes all the data, and takes its share of each batch.
    Rank 0 shows the bar and writes the checkpoint. All run the callback, and get the same History and the same model.
    """
    require_model(model)
    inner = optimizer if isinstance(optimizer, Optimizer) else getattr(optimizer, "optimizer", None)
    if not (callable(loss) and isinstance(inner, Optimizer) and (callback is None or callable(callback))):
        raise error(TypeError, "fit takes (model, loss, optimizer, data), with functions for loss and any callback")
    epochs, batch_size = require_count("epochs", epochs, 0), require_count("batch_size", batch_size)
    stopping = EarlyStopping(patience, monitor, mode, validated=validation is not None)
    examples = {"data": arrays_of(data, "data", backend)}
    if validation is not None:
        examples["validation"] = arrays_of(validation, "validation", backend)
    world: ProcessGroup = getattr(inner.reduce_gradients, "world", SINGLE_PROCESS)
    batching = {"batch_size": batch_size, "shuffle": shuffle, "drop_last": drop_last}
    _agree(world, examples, **batching, epochs=epochs, patience=patience, monitor=stopping.monitor, mode=stopping.mode)

    measured = functools.partial(weighted, loss)
    step: Callable[..., Any] = inner.minimize(measured, has_aux=True, backend=backend)
    if patience or checkpoint is not None:
        step = functools.partial(confined, step, frozenset(variables_of(model)))
    training = Pass(step, examples["data"], batch_size, backend, world)
    held_out = None if validation is None else Pass(measured, examples["validation"], batch_size, backend, world)
    used = training.count // batch_size * batch_size if drop_last else training.count
    if not used:
        raise error(ValueError, f"drop_last leaves no batch of {batch_size} from {training.count} examples")

    state = {"model": model, "optimizer": optimizer, "random": random}
    history = History() if checkpoint is None else _resumed(saving.expanded(checkpoint), state, stopping, world)
    world.broadcast_variables(variables_of(model))
    world.split_streams()
    shown, stopped = progress if world.rank == 0 else False, False
    while history.epochs < epochs and not (stopped or stopping.is_due(history)):
        order = _shuffled(training.count, world)[:used] if shuffle else range(used)
        history.record(_epoch(model, training, order, held_out, shown, f"epoch {history.epochs + 1}/{epochs}"))
        stopping.observe(history, model)
        answer = callback and callback(history)
        stopped = any(world.gather(isinstance(answer, bool | np.bool_) and answer, "has ended an epoch of fit"))
        if checkpoint is not None:
            world.save(checkpoint, {**state, "history": history, "best": stopping.best})
    stopping.restore(history, model)
    return history
