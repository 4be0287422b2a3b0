import os
import stat

import pytest
from systems import HOME, let_everyone_write, posix_only

from jitgrad.backends import cache


def test_code_is_built_once_for_each_key(empty_cache):
    assert cache.cached("a", lambda: b"first") == b"first"
    assert cache.cached("a", lambda: b"second") == b"first"
    assert cache.cached("b", lambda: b"second") == b"second"


@posix_only
def test_the_folder_is_private(empty_cache):
    cache.cached("a", lambda: b"code")
    assert [stat.S_IMODE(x.stat().st_mode) for x in (empty_cache, *empty_cache.iterdir())] == [0o700, 0o600]


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:10], lambda x: x[:-1], lambda x: x[:-1] + b"?"])
def test_a_damaged_entry_is_built_again_and_mended(empty_cache, damage):
    cache.cached("a", lambda: b"first")
    (entry,) = empty_cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.cached("a", lambda: b"second") == b"second"
    assert cache.cached("a", lambda: b"third") == b"second"


def test_a_folder_that_others_can_write_to_is_not_used(empty_cache):
    cache.cached("a", lambda: b"first")
    let_everyone_write(empty_cache)
    assert cache.cached("a", lambda: b"second") == b"second"
    cache.cached("b", lambda: b"second")
    assert len(list(empty_cache.iterdir())) == 1


def test_a_folder_that_cannot_be_made_is_done_without(empty_cache):
    empty_cache.touch()
    assert cache.cached("a", lambda: b"code") == b"code"


def test_a_failed_write_leaves_nothing_behind(empty_cache, monkeypatch):
    def refuse(*paths):
        raise OSError("no space left")

    monkeypatch.setattr(os, "replace", refuse)
    assert cache.cached("a", lambda: b"code") == b"code"
    assert not list(empty_cache.iterdir())


def test_the_oldest_entries_go_when_the_cache_is_full(empty_cache, monkeypatch):
    monkeypatch.setattr(cache, "LIMIT_BYTES", 10_000)
    monkeypatch.setattr(cache, "_WRITES_BETWEEN_TRIMS", 2)
    for number in range(30):
        cache.cached(str(number), lambda: bytes(1000))
        for entry in empty_cache.iterdir():
            os.utime(entry, (0, entry.stat().st_mtime - 1))
    assert sum(entry.stat().st_size for entry in empty_cache.iterdir()) < 12_000
    assert cache.cached("29", bytes) == bytes(1000)
    assert cache.cached("0", bytes) == b""


def test_a_tilde_in_the_setting_is_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.setenv(HOME, str(tmp_path))
    monkeypatch.setenv("JITGRAD_CACHE_DIR", "~/kept")
    assert cache.folder() == tmp_path / "kept" / "kernels"
