"""What `fit` returns."""

from typing import Any

from jitgrad.errors import error

VALIDATION = "val_"


class History(dict[str, list[float]]):
    """Each figure's value for each epoch: "loss" and the metrics, and those of validation with "val_" in front.

    `best_epoch` is the index of the epoch whose weights early stopping kept, or None.
    """

    best_epoch: int | None = None

    @property
    def epochs(self) -> int:
        """How many epochs have run."""
        return len(self.get("loss", ()))

    def record(self, figures: dict[str, float]) -> None:
        """Adds an epoch. A figure that some epochs lack, as when a resumed run adds validation, is NaN for those."""
        done, nan = self.epochs, float("nan")
        for name in {**self, **figures}:
            self.setdefault(name, [nan] * done).append(figures.get(name, nan))

    def plot(self) -> Any:
        """Draws a panel for each figure, and returns the matplotlib Figure, to show or to `savefig`."""
        try:
            from matplotlib import pyplot, ticker
        except ImportError as failure:
            raise ImportError("plotting a history needs matplotlib: pip install matplotlib") from failure
        names = list(dict.fromkeys(name.removeprefix(VALIDATION) for name in self)) or ["loss"]
        columns = min(len(names), 3)
        rows = -(-len(names) // columns)
        figure = pyplot.figure(figsize=(4.2 * columns, 3.2 * rows), layout="constrained")
        for number, name in enumerate(names, 1):
            panel = figure.add_subplot(rows, columns, number)
            for key, label, colour in (name, "training", "C0"), (VALIDATION + name, "validation", "C1"):
                values = self.get(key, [])
                if values:
                    marker = "o" if len(values) <= 40 else ""
                    panel.plot(range(1, len(values) + 1), values, colour + marker + "-", ms=3, label=label)
            if self.best_epoch is not None:
                panel.axvline(self.best_epoch + 1, color="gray", linestyle=":", label="best epoch")
            panel.set_xlabel("epoch")
            panel.set_ylabel(name, parse_math=False)
            panel.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
            panel.grid(alpha=0.3)
            if self.epochs:
                panel.legend()
        return figure


def latest(history: History, monitor: str) -> float:
    """A figure's value in the last epoch."""
    if monitor not in history:
        raise error(ValueError, f"monitor is {monitor!r}, but the figures are {', '.join(history)}")
    return history[monitor][-1]
