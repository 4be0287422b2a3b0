import subprocess
import sys

import numpy as np
import pytest

import jitgrad as jg
from jitgrad.__main__ import main
from jitgrad.backends import cache


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JITGRAD_CACHE_DIR", str(tmp_path))
    return cache.folder()


def test_info_reports_the_machine_and_the_cache(folder, capsys):
    cache.cached("a", lambda: bytes(2048 - 32))
    assert main(["info"]) == 0
    facts = {line[:14].strip(): line[14:] for line in capsys.readouterr().out.splitlines()}
    assert (facts["numpy"], facts["cache folder"]) == (np.__version__, str(folder))
    assert facts["threads"].startswith(str(jg.get_num_threads()))
    assert facts["cache size"].startswith("2.0 KiB in 1 kernel,")
    assert "vector registers" in facts["CPU target"]
    assert facts["GPU"]


def test_clearing_the_cache_removes_only_its_own_entries(folder, capsys):
    assert main(["info", "--clear-cache"]) == 0  # there is no folder yet
    for key in "ab":
        cache.cached(key, lambda: b"code")
    others = [folder / "notes.txt", folder / "tmpdata", folder.parent / ("a" * 64)]
    for path in others:
        path.write_text("kept")
    (folder / ("b" * 64)).mkdir()
    (folder / ("c" * 64)).symlink_to(others[0])
    assert main(["info", "--clear-cache"]) == 0
    assert "in 2 kernels" in capsys.readouterr().out
    assert sorted(path.name for path in folder.iterdir()) == ["b" * 64, "c" * 64, "notes.txt", "tmpdata"]
    assert all(path.read_text() == "kept" for path in others)


def test_info_names_a_bad_setting_without_a_traceback(monkeypatch):
    monkeypatch.setenv("JITGRAD_NUM_THREADS", "many")
    done = subprocess.run([sys.executable, "-m", "jitgrad", "info"], capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.startswith("jitgrad: error: JITGRAD_NUM_THREADS")
