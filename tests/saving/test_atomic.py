import os
import stat
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jitgrad as jg


@pytest.fixture
def path(tmp_path):
    jg.save(tmp_path / "state", "earlier")
    return tmp_path / "state"


def test_an_interrupt_leaves_the_earlier_file_alone(path, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        jg.save(path, "later")
    assert (jg.load(path), os.listdir(path.parent)) == ("earlier", [path.name])


def test_the_file_is_synced_before_it_takes_the_name_and_the_folder_after(path, monkeypatch):
    seen = []
    monkeypatch.setattr(os, "fsync", lambda x: seen.append((stat.S_ISDIR(os.fstat(x).st_mode), jg.load(path))))
    jg.save(path, "later")
    assert seen == [(False, "earlier"), (True, "later")]


def test_a_new_file_follows_the_umask_and_an_old_one_keeps_its_mode(tmp_path):
    path, before = tmp_path / ("n" * 255), os.umask(0o027)
    try:
        jg.save(path, 1)
        assert stat.S_IMODE(path.stat().st_mode) == 0o640
        path.chmod(0o604)
        jg.save(path, 2)
        assert stat.S_IMODE(path.stat().st_mode) == 0o604
    finally:
        os.umask(before)


def test_a_link_is_followed(path):
    link = path.with_name("link")
    link.symlink_to(path.name)
    jg.save(str(link), "later")
    assert (link.is_symlink(), jg.load(path)) == (True, "later")


def test_only_a_regular_file_in_a_folder_is_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, message in ("pipe", "not a regular file"), (".", "not a regular file"), ("absent/x", "no such folder"):
        with pytest.raises(OSError, match=message):
            jg.save(tmp_path / name, 1)
    assert os.listdir(tmp_path) == ["pipe"]


def test_savers_of_one_file_take_turns(path):
    def save_and_load(number):
        jg.save(path, np.full(1000, number))
        return len(set(jg.load(path)))

    with ThreadPoolExecutor(6) as threads:
        assert set(threads.map(save_and_load, range(60))) == {1}
    assert os.listdir(path.parent) == [path.name]
