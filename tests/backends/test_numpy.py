import signal

import numpy as np
import pytest

import jitgrad as jg


def test_an_interrupt_between_two_writes_waits_for_the_end_of_the_step(monkeypatch):
    a, b = jg.Variable(np.zeros(2)), jg.Variable(np.zeros(3))
    step = jg.jit(lambda: (a.assign(a + 1), b.assign(b + 1)), backend="numpy")
    copy, handler = np.copyto, signal.signal(signal.SIGINT, signal.default_int_handler)
    monkeypatch.setattr(np, "copyto", lambda *args: (copy(*args), signal.raise_signal(signal.SIGINT)))
    try:
        with pytest.raises(KeyboardInterrupt):
            step()
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, handler)
    assert a.numpy()[0] == b.numpy()[0] == 1
