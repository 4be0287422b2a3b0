import sys

import pytest

from jitgrad.backends import cache
from jitgrad.backends.cpu import loader


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JITGRAD_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("os.cpu_count", lambda: 2)


def test_a_second_process_caches_the_runner_and_is_not_started_again():
    assert loader._helper_process.__wrapped__().wait() == 0
    assert len(cache.entries()) == len(loader._RUNNER)
    assert loader._helper_process.__wrapped__() is None


@pytest.mark.parametrize("executable", ["/usr/bin/an-application", "/missing/python3", "", None])
def test_nothing_but_python_is_started(monkeypatch, executable):
    monkeypatch.setattr(sys, "executable", executable)
    assert loader._helper_process.__wrapped__() is None
