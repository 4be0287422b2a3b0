import io
import sys
import threading

import numpy as np
import pytest
from isolation import TIMEOUT

import jitgrad as jg
from jitgrad.backends import progress


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.changed = threading.Condition()

    def isatty(self):
        return True

    def write(self, text):
        with self.changed:
            self.changed.notify_all()
            return super().write(text)

    def await_text(self, text):
        with self.changed:
            assert self.changed.wait_for(lambda: text in self.getvalue(), TIMEOUT)


def test_a_long_compile_shows_its_stages_and_then_erases_them(monkeypatch):
    from jitgrad.backends.cpu import loader

    terminal, load = Terminal(), loader.load
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(progress, "DELAY", 0)
    monkeypatch.setattr(progress, "INTERVAL", 0.001)
    monkeypatch.setattr(loader, "load", lambda *x: terminal.await_text("jitgrad: compiling slow: 0/1") or load(*x))

    def slow(x):
        sys.stderr.await_text("jitgrad: tracing slow")
        return -x

    assert jg.jit(slow)(1.0) == -1
    assert "\n" not in terminal.getvalue()
    assert not terminal.getvalue().rstrip("\r").split("\r")[-1].strip()


@pytest.mark.parametrize(("stream", "delay"), [(io.StringIO, 0), (Terminal, 600)])
def test_nothing_is_shown_when_redirected_or_quick(monkeypatch, stream, delay):
    monkeypatch.setattr(sys, "stderr", stream())
    monkeypatch.setattr(progress, "DELAY", delay)
    jg.jit(np.negative, "numpy")(1.0)
    with pytest.raises(ValueError, match="shape"):
        jg.jit(np.add, "numpy")(np.ones(2), np.ones(3))
    assert not sys.stderr.getvalue()
    assert "jitgrad progress" not in [x.name for x in threading.enumerate()]


def test_an_escape_character_in_a_name_stays_text(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setattr(progress, "DELAY", 0)

    def slow(x):
        sys.stderr.await_text("jitgrad: tracing")
        return -x

    slow.__name__ = "a\x1b[2Jb"
    jg.jit(slow, "numpy")(1.0)
    assert r"tracing a\x1b[2Jb" in terminal.getvalue()
