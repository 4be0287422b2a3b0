"""Early stopping."""

import math
from typing import Any

from jitgrad import saving
from jitgrad.errors import error
from jitgrad.optim.ranges import require_count
from jitgrad.training.history import VALIDATION, History, latest


class EarlyStopping:
    """Keeps the model's values from its best epoch. With no `patience` it keeps nothing, and never stops."""

    def __init__(self, patience: int | None, monitor: str | None, mode: str | None, validated: bool) -> None:
        self.patience = None if patience is None else require_count("patience", patience)
        self.monitor = monitor or (VALIDATION + "loss" if validated else "loss")
        self.mode = mode or ("min" if self.monitor.removeprefix(VALIDATION) == "loss" else None)
        if self.mode not in ("min", "max"):
            question = f"whether a low or a high {self.monitor} is better"
            raise error(ValueError, f'mode must be "min" or "max", to say {question}')
        self.best: dict[str, Any] = {}  # as a checkpoint holds it

    def resume(self, best: dict[str, Any]) -> None:
        """Takes up a checkpoint's best epoch, if that was chosen by the same figure."""
        if self.patience and best.get("goal") == (self.monitor, self.mode):
            self.best = best

    def observe(self, history: History, model: Any) -> None:
        """Takes note of the last epoch. One whose figure is NaN is never the best."""
        if not self.patience:
            return
        epoch, score = history.epochs - 1, latest(history, self.monitor) * (1 if self.mode == "min" else -1)
        if not self.best:
            self.best = {"goal": (self.monitor, self.mode), "score": math.inf, "epoch": epoch - 1, "model": None}
        if score < self.best["score"]:
            self.best.update(score=score, epoch=epoch, model=saving.snapshot(model))

    def is_due(self, history: History) -> bool:
        """Whether `patience` epochs have passed since the best."""
        return bool(self.patience and self.best and history.epochs - 1 - self.best["epoch"] >= self.patience)

    def restore(self, history: History, model: Any) -> None:
        """Gives the model its best values, and the history the epoch of those."""
        if self.best.get("model") is not None:
            saving.restore(model, self.best["model"], "the best epoch")
            history.best_epoch = self.best["epoch"]
