import numpy as np
from isolation import outcome, python
from systems import let_everyone_write, link

import jitgrad as jg
from jitgrad.__main__ import main
from jitgrad.backends import cache


def test_info_reports_the_machine_and_the_cache(empty_cache, capsys):
    cache.cached("a", lambda: bytes(2048 - 32))
    assert main(["info"]) == 0
    facts = {line[:14].strip(): line[14:] for line in capsys.readouterr().out.splitlines()}
    assert (facts["numpy"], facts["cache folder"]) == (np.__version__, str(empty_cache))
    assert facts["threads"].startswith(str(jg.get_num_threads()))
    assert facts["cache size"].startswith("2.0 KiB in 1 kernel,")
    assert "vector registers" in facts["CPU target"]
    assert facts["GPU"]


def test_info_says_why_a_shared_cache_is_not_used(empty_cache, capsys):
    empty_cache.mkdir()
    let_everyone_write(empty_cache)
    assert main(["info"]) == 0 and "others can write" in capsys.readouterr().out


def test_clearing_the_cache_removes_only_its_own_entries(empty_cache, capsys):
    assert main(["info", "--clear-cache"]) == 0  # there is no folder yet
    for key in "ab":
        cache.cached(key, lambda: b"code")
    others = [empty_cache / "notes.txt", empty_cache / "tmpdata", empty_cache.parent / ("a" * 64)]
    for path in others:
        path.write_text("kept")
    (empty_cache / ("b" * 64)).mkdir()
    link(empty_cache / ("c" * 64), others[0])
    assert main(["info", "--clear-cache"]) == 0
    assert "in 2 kernels" in capsys.readouterr().out
    assert sorted(path.name for path in empty_cache.iterdir()) == ["b" * 64, "c" * 64, "notes.txt", "tmpdata"]
    assert all(path.read_text() == "kept" for path in others)


def test_info_names_a_bad_setting_without_a_traceback():
    status, _, errors = outcome(python("-m", "jitgrad", "info", JITGRAD_NUM_THREADS="many"))
    assert status == 1
    assert errors.startswith("jitgrad: error: JITGRAD_NUM_THREADS")
