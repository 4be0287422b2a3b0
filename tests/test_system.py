import contextlib
import ctypes
import os
import sys
import time
import types
from pathlib import Path

import pytest
from isolation import isolated, start
from systems import let_everyone_write, security_descriptor, windows_only

from jitgrad import system


def count_one_core():
    core = max(system.usable_cores())
    if system.WINDOWS:
        assert ctypes.windll.kernel32.SetProcessAffinityMask(ctypes.c_void_p(-1), ctypes.c_size_t(1 << core))
    else:
        os.sched_setaffinity(0, {core})
    assert system.usable_cores() == {core}


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS has no affinity")
def test_the_usable_cores_follow_the_affinity():
    isolated(count_one_core)


@pytest.mark.skipif(system.WINDOWS, reason="it stands in for macOS")
@pytest.mark.parametrize(("answers", "expected"), [({b"hw.perflevel0.logicalcpu": 6}, 6), ({}, 10)])
def test_a_mac_uses_its_performance_cores_or_else_all(monkeypatch, answers, expected):
    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_int))
    def sysctlbyname(name, value):
        if name not in answers:
            return -1
        value[0] = answers[name]
        return 0

    monkeypatch.setattr(system, "_library", types.SimpleNamespace(sysctlbyname=sysctlbyname))
    monkeypatch.setattr(system, "sys", types.SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(system, "os", types.SimpleNamespace(cpu_count=lambda: 10))
    assert system.usable_cores() == set(range(expected))


def test_a_folder_is_private_until_everyone_may_write_to_it(tmp_path):
    assert system.is_private(tmp_path)
    let_everyone_write(tmp_path)
    assert not system.is_private(tmp_path)
    with pytest.raises(FileNotFoundError):
        system.is_private(tmp_path / "absent")


@windows_only
@pytest.mark.parametrize(
    ("others", "is_private"),
    [
        ("(A;OICI;FA;;;SY)(A;OICI;FA;;;BA)(A;OICIIO;GA;;;CO)", True),
        ("(A;OICI;FA;;;S-1-15-3-1)(D;;FA;;;BG)", True),  # an app container, and a denial
        ("(A;OICI;0x1200a9;;;BU)", True),  # users may read
        ("(A;OICI;0x1301bf;;;AU)", False),  # anyone who is logged on may modify, as at the top of a drive
        ("(A;CI;0x2;;;BU)", False),  # users may add files
        ("(A;OIIO;GW;;;BU)", False),  # and write to those that are made later
        ("(A;;WD;;;BU)", False),  # or change the list itself
    ],
)
def test_an_access_list_is_private_if_others_can_only_read(others, is_private):
    descriptor = security_descriptor(f"O:{system._user()}D:(A;OICI;FA;;;{system._user()}){others}")
    assert system._keeps_others_out(descriptor) == is_private


@windows_only
@pytest.mark.parametrize("text", ["O:S-1-5-21-1-2-3-1234D:(A;;FA;;;SY)", "O:BA"])
def test_another_owner_or_a_missing_access_list_is_not_private(text):
    assert not system._keeps_others_out(security_descriptor(text))


def hold_a_folder(parent):
    with system.locked_folder(Path(parent), "work") as folder:
        (folder / "left").touch()
        print("held", flush=True)
        time.sleep(1000)


def test_a_folder_is_free_again_once_its_holder_is_killed(tmp_path):
    with start(hold_a_folder, str(tmp_path)) as holder, contextlib.ExitStack() as stack:
        stack.callback(holder.kill)
        assert holder.stdout.readline() == "held\n"
    with system.locked_folder(tmp_path, "work") as folder:
        assert os.listdir(folder) == ["left"]
    assert not os.listdir(tmp_path)


def test_the_systems_number_for_a_missing_file_gives_pythons_error():
    assert isinstance(system.error_numbered(2), FileNotFoundError)
