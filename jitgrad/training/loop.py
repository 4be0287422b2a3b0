"""The loop over epochs, with its checkpoints and its progress bar."""

import contextlib
import functools
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from jitgrad import random, saving
from jitgrad.atomic import require_writable
from jitgrad.errors import CheckpointError, error
from jitgrad.inspection.units import printable
from jitgrad.optim.optimizer import Optimizer
from jitgrad.optim.ranges import require_count
from jitgrad.optim.schedulers import Scheduler
from jitgrad.trace.variable import Variable
from jitgrad.training.examples import Batches, Examples, data_of
from jitgrad.training.history import VALIDATION, History
from jitgrad.training.model import confined, in_mode, require_model, variables_of
from jitgrad.training.passes import Batching, Pass, pass_over, weighted
from jitgrad.training.process_group import SINGLE_PROCESS, ProcessGroup
from jitgrad.training.scheduling import require_goal, schedulers_of, step_schedulers
from jitgrad.training.stopping import EarlyStopping


class Wrapped(Protocol):
    """An optimizer in a wrapper, such as `DataParallel`."""

    optimizer: Optimizer


def _synchronize_model(world: ProcessGroup, variables: list[Variable]) -> None:
    """Buffers may follow each rank's own rows, but one model is validated and saved."""
    if any(x.trainable for x in world.broadcast_variables(variables)) and world.rank == 0:
        causes = "unlike processors, or code that changes them outside the optimizer"
        warnings.warn(f"the ranks' weights had drifted apart, and are now rank 0's: look for {causes}", stacklevel=4)


def _run(batches: Pass, steps: Iterator[Any], bar: Any) -> dict[str, float]:
    for loss in steps:
        if bar is not None and bar.update():  # true when it has redrawn, a few times a second
            bar.set_postfix_str(f"loss={float(loss):.4g}", refresh=False)
    return batches.figures()


def _bar(shown: bool | None, title: str, steps: int | None) -> contextlib.AbstractContextManager[Any]:
    if shown is None:
        shown = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
    if not shown:
        return contextlib.nullcontext()
    from tqdm.auto import tqdm

    return tqdm(desc=title, total=steps, unit="step")


def _epoch(
    model: Any, training: Pass, held_out: Pass | None, epoch: int, shown: bool | None, title: str
) -> dict[str, float]:
    """Trains, validates, and returns the figures of both."""
    steps, count = training.steps(epoch)
    with _bar(shown, title, count) as bar:
        with in_mode(model, training=True):
            figures = _run(training, steps, bar)
        _synchronize_model(training.world, variables_of(model))
        if held_out:
            steps, count = held_out.steps(epoch)
            if bar is not None:
                bar.total = count and bar.n + count
            with in_mode(model, training=False):
                figures |= {VALIDATION + k: x for k, x in _run(held_out, steps, bar).items()}
        if bar is not None:
            bar.set_postfix_str(", ".join(f"{printable(name)}={x:.4g}" for name, x in figures.items()), refresh=False)
    return figures


def _agree(world: ProcessGroup, sets: list[Examples | Batches], **settings: Any) -> None:
    """Raises unless all the ranks were given the same data and settings."""
    if world.size > 1:
        claims = [claim for data in sets for claim in data.fingerprints()]
        world.agree(["is starting fit", *(f"has {name}={x}" for name, x in settings.items()), *claims])


def _batching(sets: list[Examples | Batches], size: int | None, shuffle: bool | None, drop_last: bool) -> Batching:
    """The settings with their defaults. None may be given that would have no effect."""
    is_size_unused = size is not None and all(isinstance(x, Batches) for x in sets)
    if is_size_unused or (isinstance(sets[0], Batches) and (shuffle or drop_last)):
        raise error(ValueError, "the data comes in batches: give batch_size, shuffle and drop_last to what makes them")
    size = 32 if size is None else require_count("batch_size", size)
    return Batching(size, shuffle is None or bool(shuffle), bool(drop_last))


def _require_repeatable(sets: list[Examples | Batches], epochs: int) -> None:
    for data in sets:
        if epochs > 1 and isinstance(data, Batches) and data.is_used_up:
            advice = "pass a list, or a function that takes the epoch's number and returns its batches"
            raise error(ValueError, f"{data.name} is an iterator, which one epoch uses up: {advice}")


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
    batch_size: int | None = None,
    shuffle: bool | None = None,
    drop_last: bool = False,
    validation: Any = None,
    patience: int | None = None,
    monitor: str | None = None,
    mode: str | None = None,
    scheduler: Scheduler | Sequence[Scheduler] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    callback: Callable[[History], Any] | None = None,
    progress: bool | None = None,
    backend: str = "cpu",
) -> History:
    """Trains `model`, a Module or a nest of Modules and Variables, on batches of `data`, and returns the History.

    `data` and `validation` are tuples or dicts of arrays with one example a row. By default their batches have 32 rows,
    in an order that follows `jg.random.seed`. Or they are iterables of batches, such as a DataLoader, or functions that
    return one for the epoch's number. `loss` takes a batch, with each part of a tuple as an argument, and returns its
    mean loss, or that and a dict of metrics.

    With `patience`, training stops after that many epochs with no better `monitor` ("val_loss", or with no validation
    "loss"), and the model gets back its best weights. For a metric, `mode` says which is better: "min" or "max".
    A `scheduler`, or each of a list, is stepped after each epoch. `ReduceLROnPlateau` is given the `monitor`.

    A `checkpoint` file is written after each epoch, and if it exists the run goes on from it, up to `epochs` in all.
    `callback(history)` runs after each epoch, and stops training by returning True. `progress` shows or hides the
    bar, which by default appears on a terminal or in a notebook.

    With a `DataParallel` optimizer under `mpiexec`, every rank passes all the data, and takes its share of each batch.
    Ready-made batches are each rank's own. Rank 0 shows the bar and writes the checkpoint. All run the callback, and
    get the same History and the same model.
    """
    require_model(model)
    inner = optimizer if isinstance(optimizer, Optimizer) else getattr(optimizer, "optimizer", None)
    if not (callable(loss) and isinstance(inner, Optimizer) and (callback is None or callable(callback))):
        raise error(TypeError, "fit takes (model, loss, optimizer, data), with functions for loss and any callback")
    epochs = require_count("epochs", epochs, 0)
    schedulers = schedulers_of(scheduler, inner)
    stopping = EarlyStopping(patience, monitor, mode, validated=validation is not None)
    require_goal(schedulers, stopping, is_given=bool(monitor or mode))
    sets = [data_of(data, "data", loss, backend)]
    if validation is not None:
        sets.append(data_of(validation, "validation", loss, backend))
    _require_repeatable(sets, epochs)
    batching = _batching(sets, batch_size, shuffle, drop_last)
    world: ProcessGroup = getattr(inner.reduce_gradients, "world", SINGLE_PROCESS)
    goal = {"patience": patience, "monitor": stopping.monitor, "mode": stopping.mode}
    _agree(world, sets, **batching._asdict(), epochs=epochs, **goal)

    measured = functools.partial(weighted, loss)
    step: Callable[..., Any] = inner.minimize(measured, has_aux=True, backend=backend)
    if patience or checkpoint is not None:
        step = functools.partial(confined, step, frozenset(variables_of(model)))
    training, held_out = pass_over(sets[0], step, backend, world, batching), None
    if validation is not None:
        held_out = pass_over(sets[1], measured, backend, world, Batching(batching.batch_size))

    state = {"model": model, "optimizer": optimizer, "random": random}
    if schedulers:
        state["schedulers"] = schedulers
    history = History() if checkpoint is None else _resumed(saving.expanded(checkpoint), state, stopping, world)
    world.broadcast_variables(variables_of(model))
    world.split_streams()
    shown, stopped = progress if world.rank == 0 else False, False
    while history.epochs < epochs and not (stopped or stopping.is_due(history)):
        title = f"epoch {history.epochs + 1}/{epochs}"
        history.record(_epoch(model, training, held_out, history.epochs, shown, title))
        stopping.observe(history, model)
        step_schedulers(schedulers, history, stopping.monitor)
        answer = callback and callback(history)
        stopped = any(world.gather(isinstance(answer, bool | np.bool_) and answer, "has ended an epoch of fit"))
        if checkpoint is not None:
            world.save(checkpoint, {**state, "history": history, "best": stopping.best})
    stopping.restore(history, model)
    return history
