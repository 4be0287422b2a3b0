"""What tests need from the operating system, on each one."""

import _thread
import contextlib
import ctypes
import signal
import sys
import threading

import pytest

from jitgrad.system import WINDOWS

posix_only = pytest.mark.skipif(WINDOWS, reason="it needs forks, signals or file modes")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's /proc, clocks or limits")
windows_only = pytest.mark.skipif(not WINDOWS, reason="it needs Windows' access lists or its locks on open files")

HOME = "USERPROFILE" if WINDOWS else "HOME"  # the setting that `~` stands for


@contextlib.contextmanager
def interrupted_after(seconds):
    """Ctrl-C comes so long after the block starts, and must end it."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
    started = threading.Event()  # on a busy machine, the time can pass while the thread starts
    timer = threading.Timer(seconds, lambda: started.wait() and _thread.interrupt_main())
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            started.set()
            yield
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, previous)


def link(path, target):
    with contextlib.suppress(OSError):
        path.symlink_to(target)
    if not path.is_symlink():
        pytest.skip("this user may not make symbolic links")


def security_descriptor(text):
    """From Windows' own notation, SDDL."""
    convert = ctypes.windll.advapi32.ConvertStringSecurityDescriptorToSecurityDescriptorW
    descriptor = ctypes.c_void_p()
    assert convert(text, 1, ctypes.byref(descriptor), None)
    return descriptor


def set_access_list(path, entries):
    assert ctypes.windll.advapi32.SetFileSecurityW(str(path), 4, security_descriptor(f"D:P{entries}"))


def let_everyone_write(path):
    set_access_list(path, "(A;OICI;FA;;;WD)") if WINDOWS else path.chmod(0o777)


def forbid(address, size):
    """Any access to these pages will fault."""
    pages = ctypes.c_void_p(address), ctypes.c_size_t(size)
    if WINDOWS:
        assert ctypes.windll.kernel32.VirtualProtect(*pages, 1, ctypes.byref(ctypes.c_uint32()))
    else:
        assert ctypes.CDLL(None).mprotect(*pages, 0) == 0
