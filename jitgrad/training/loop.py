"""The loop over epochs: validation, early stopping, checkpoints and the progress bar."""

import contextlib
import functools
import math
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import optree

from jitgrad import random, saving
from jitgrad.distributed import state as shared
from jitgrad.distributed import streams
from jitgrad.distributed.parallel import DataParallel, team_of
from jitgrad.distributed.team import Team
from jitgrad.errors import CheckpointError, error
from jitgrad.nn.module import Module
from jitgrad.optim.optimizer import Optimizer
from jitgrad.saving.atomic import require_writable
from jitgrad.trace.scope import current
from jitgrad.trace.variable import Variable
from jitgrad.training.examples import arrays_of, fingerprints
from jitgrad.training.history import VALIDATION, History
from jitgrad.training.passes import Pass, weighted


def _require_count(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise error(ValueError, f"{name} must be an integer, {least} or more, not {value!r}")


def _parts(model: Any) -> tuple[list[Module], list[Variable]]:
    """The nest's own Modules, and all of its Variables."""
    leaves = optree.tree_leaves(model)
    if not leaves or not all(isinstance(x, Module | Variable) for x in leaves):
        raise error(TypeError, f"the model must be a Module, or a nest of them and of Variables, not {model!r:.60}")
    return [x for x in leaves if isinstance(x, Module)], shared.variables_of(model)


def _confined(step: Callable[..., Any], variables: frozenset[Variable], *batch: Any) -> Any:
    """The step, unless it trains a Variable that neither a checkpoint nor the best weights would hold."""
    output = step(*batch)
    for variable in current().writes:
        if variable.trainable and variable not in variables:
            found = f"the step trains a Variable of shape {variable.shape} that is not in the model"
            raise error(ValueError, f"{found}, so it would not be saved: give all the parts as a list or a dict")
    return output


@contextlib.contextmanager
def _mode(roots: list[Module], training: bool) -> Iterator[None]:
    """A model that is training already keeps any part that the user has put in eval mode."""
    before = [(module, module.training) for root in roots for module in root.modules()]
    try:
        for root in roots:
            if not (training and root.training):
                root.train(training)
        yield
    finally:
        for module, mode in before:
            if module.training != mode:  # parents come first; a user's `train` may do more than set the flag
                module.train(mode)


def _shuffled(count: int, team: Team) -> np.ndarray:
    """Rank 0's order. NumPy shuffles in linear time, where `random.permutation` sorts."""
    seed = team.from_first(lambda: random.integers(1 << 62, size=2), "is starting an epoch of fit")
    return np.random.default_rng(seed).permutation(count)


def _make_alike(team: Team, variables: list[Variable]) -> None:
    """Buffers may follow each rank's own rows, but one model is validated and saved."""
    if any(x.trainable for x in shared.level(team, variables)) and team.rank == 0:
        causes = "unlike processors, or code that changes them outside the optimizer"
        warnings.warn(f"the ranks' weights had drifted apart, and are now rank 0's: look for {causes}", stacklevel=3)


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


def _track_best(best: dict[str, Any], history: History, model: Any, monitor: str, mode: str) -> int:
    """Keeps the model's values if the last epoch is its best. Returns the epochs since the best; NaN never is."""
    if monitor not in history:
        raise error(ValueError, f"monitor is {monitor!r}, but the figures are {', '.join(history)}")
    if best.get("goal") != (monitor, mode):
        best.update(goal=(monitor, mode), score=math.inf, epoch=history.epochs - 2, model=None)
    score = history[monitor][-1] * (1 if mode == "min" else -1)
    if score < best["score"]:
        best.update(score=score, epoch=history.epochs - 1, model=saving.snapshot(model))
    return history.epochs - 1 - best["epoch"]


def _has_checkpoint(path: Path) -> bool:
    """A path that cannot take one fails now, not after an epoch."""
    path.parent.mkdir(parents=True, exist_ok=True)
    require_writable(path)
    return path.exists()


def _resumed(path: Path, state: dict[str, Any], team: Team) -> tuple[History, dict[str, Any]]:
    """Loads the checkpoint if there is one."""
    if not team.from_first(lambda: _has_checkpoint(path), "is looking for a checkpoint"):
        return History(), {}
    saved = shared.read(team, path)
    if not isinstance(saved, dict) or not {"history", "best"} <= saved.keys():
        raise error(CheckpointError, f"{path} was not written by fit, so it cannot be resumed: choose another path")
    saving.restore(state, saved, str(path))
    return History(saved["history"]), saved["best"]


def fit(
    model: Any,
    loss: Callable[..., Any],
    optimizer: Optimizer | DataParallel,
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
    roots, variables = _parts(model)
    functions = callable(loss) and (callback is None or callable(callback))
    if not (functions and isinstance(optimizer, Optimizer | DataParallel)):
        raise error(TypeError, "fit takes (model, loss, optimizer, data), with functions for loss and any callback")
    _require_count("epochs", epochs, 0)
    _require_count("batch_size", batch_size, 1)
    if patience is not None:
        _require_count("patience", patience, 1)
    elif monitor or mode:
        raise error(ValueError, "monitor and mode are for early stopping: give patience too")
    monitor = monitor or ("loss" if validation is None else VALIDATION + "loss")
    mode = mode or ("min" if monitor.removeprefix(VALIDATION) == "loss" else "")
    if mode not in ("min", "max"):
        raise error(ValueError, f'mode must be "min" or "max", to say whether a low or a high {monitor} is better')

    team = team_of(optimizer)
    examples = {"data": data} | ({} if validation is None else {"validation": validation})
    examples = {name: arrays_of(x, name, backend) for name, x in examples.items()}
    if team.size > 1:
        settings: dict[str, Any] = {"batch_size": batch_size, "shuffle": shuffle, "drop_last": drop_last}
        settings |= {"epochs": epochs, "patience": patience, "monitor": monitor, "mode": mode}
        claims = [claim for name, arrays in examples.items() for claim in fingerprints(arrays, name)]
        team.agree(["is starting fit", *(f"has {name}={x}" for name, x in settings.items()), *claims])
        progress = progress if team.rank == 0 else False

    measured = functools.partial(weighted, loss)
    step: Callable[..., Any] = optimizer.minimize(measured, has_aux=True, backend=backend)
    if patience or checkpoint is not None:
        step = functools.partial(_confined, step, frozenset(variables))
    training = Pass(step, examples["data"], batch_size, backend, team)
    held_out = None if validation is None else Pass(measured, examples["validation"], batch_size, backend, team)
    used = training.count - training.count % batch_size * bool(drop_last)
    if not used:
        raise error(ValueError, f"drop_last leaves no batch of {batch_size} from {training.count} examples")
    steps = math.ceil(used / batch_size) + (math.ceil(held_out.count / batch_size) if held_out else 0)

    state = {"model": model, "optimizer": optimizer, "random": random}
    history, best = (History(), {}) if checkpoint is None else _resumed(Path(checkpoint), state, team)
    shared.level(team, variables)
    streams.split(team)
    best = best if patience and best.get("goal") == (monitor, mode) else {}
    waited = history.epochs - 1 - best["epoch"] if best else 0
    while history.epochs < epochs and not (patience and waited >= patience):
        order = _shuffled(training.count, team)[:used] if shuffle else range(used)
        with _bar(progress, f"epoch {history.epochs + 1}/{epochs}", steps) as bar:
            with _mode(roots, training=True):
                figures = _run(training, order, bar)
            _make_alike(team, variables)
            if held_out:
                with _mode(roots, training=False):
                    figures |= {VALIDATION + k: x for k, x in _run(held_out, range(held_out.count), bar).items()}
            if bar is not None:
                bar.set_postfix_str(", ".join(f"{name}={x:.4g}" for name, x in figures.items()), refresh=False)
        history.record(figures)
        if patience:
            waited = _track_best(best, history, model, monitor, mode)
        answer = callback and callback(history)
        stopped = any(team.gather(isinstance(answer, bool | np.bool_) and answer, "has ended an epoch of fit"))
        if checkpoint is not None:
            shared.write(team, checkpoint, {**state, "history": history, "best": best})
        if stopped:
            break
    if best.get("model") is not None:
        saving.restore(model, best["model"], "the best epoch")
        history.best_epoch = best["epoch"]
    return history
