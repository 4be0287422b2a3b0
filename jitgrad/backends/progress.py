"""Shows on a terminal how far a long compile has come. Anywhere else it does nothing."""

import contextlib
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

Item = TypeVar("Item")

DELAY, INTERVAL = 1.0, 0.2  # seconds


class _Task:
    def __init__(self, name: str) -> None:
        self.name, self.ended = name, threading.Event()
        self.state = "tracing", 0, 0  # the stage, and how many of its parts are done

    def show(self, stream: Any) -> None:
        """On a thread of its own, as tracing, or one large kernel, may take seconds with nothing to count."""
        if self.ended.wait(DELAY):
            return
        from tqdm import tqdm

        with contextlib.suppress(OSError, ValueError), tqdm(file=stream, leave=False, bar_format="{desc}") as bar:
            bar.start_t -= DELAY
            while True:
                stage, bar.n, bar.total = self.state
                bar.bar_format = "{desc}: {n}/{total} |{bar}| {elapsed}" if bar.total else "{desc}: {elapsed}"
                bar.set_description_str(f"jitgrad: {stage} {self.name}")
                if self.ended.wait(INTERVAL):
                    return


class _Current(threading.local):
    task: _Task | None = None


_current = _Current()


def _is_terminal(stream: Any) -> bool:
    try:
        return stream.isatty()
    except (AttributeError, ValueError):  # there is none, or it is closed
        return False


@contextlib.contextmanager
def shown(name: str) -> Iterator[None]:
    """Shows the progress of the block once it has lasted a while, and erases it at the end."""
    if _current.task or not _is_terminal(sys.stderr):
        yield
        return
    task = _Task(name)
    thread = threading.Thread(target=task.show, args=(sys.stderr,), name="jitgrad progress", daemon=True)
    with contextlib.suppress(RuntimeError):  # no more threads may start
        thread.start()
    _current.task = task
    try:
        yield
    finally:
        _current.task = None
        task.ended.set()
        if thread.is_alive():
            thread.join()


def stage(name: str, done: int = 0, total: int = 0) -> None:
    """Names what this thread's compile is doing, with its number of parts if that is known."""
    if _current.task:
        _current.task.state = name, done, total


def compiling(items: Sequence[Item]) -> Iterator[Item]:
    """The items, counted as they are taken."""
    for done, item in enumerate(items):
        stage("compiling", done, len(items))
        yield item
