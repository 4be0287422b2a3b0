import os
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from systems import link, posix_only, set_access_list, windows_only

import jitgrad as jg
from jitgrad import system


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
    assert seen == [(False, "earlier"), *[(True, "later")] * (not system.WINDOWS)]


@posix_only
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


@windows_only
def test_an_old_file_keeps_its_access_list(path):
    for entries, is_private in ("(A;;FA;;;WD)", False), (f"(A;;FA;;;{system._user()})", True):
        set_access_list(path, entries)
        jg.save(path, "later")
        assert system.is_private(path) == is_private


def test_a_file_that_a_reader_has_open_is_replaced_and_the_reader_sees_it_whole(path):
    earlier, reader, seen = path.read_bytes(), path.open("rb"), []
    finish = threading.Timer(0.2, lambda: (seen.append(reader.read()), reader.close()))
    finish.start()
    jg.save(path, "later")
    finish.join()
    assert (jg.load(path), seen) == ("later", [earlier])


@windows_only
def test_a_file_that_stays_open_is_left_alone_and_named(path, monkeypatch):
    monkeypatch.setattr(system.patiently, "__defaults__", (0.1,))
    with path.open("rb"), pytest.raises(PermissionError, match=path.name):
        jg.save(path, "later")
    assert (jg.load(path), os.listdir(path.parent)) == ("earlier", [path.name])


def test_a_link_is_followed(path):
    link(alias := path.with_name("link"), path.name)
    jg.save(str(alias), "later")
    assert (alias.is_symlink(), jg.load(path)) == (True, "later")


def test_only_a_regular_file_in_a_folder_is_replaced(tmp_path):
    for name, message in (".", "not a regular file"), ("absent/x", "no such folder"):
        with pytest.raises(OSError, match=message):
            jg.save(tmp_path / name, 1)
    assert not os.listdir(tmp_path)


@posix_only
def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="not a regular file"):
        jg.save(tmp_path / "pipe", 1)
    assert os.listdir(tmp_path) == ["pipe"]


def test_savers_of_one_file_take_turns(path):
    def save_and_load(number):
        jg.save(path, np.full(1000, number))
        return len(set(jg.load(path)))

    with ThreadPoolExecutor(6) as threads:
        assert set(threads.map(save_and_load, range(60))) == {1}
    assert os.listdir(path.parent) == [path.name]
