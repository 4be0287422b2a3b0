"""The calls that differ between Linux, macOS and Windows."""

import contextlib
import ctypes
import os
import shutil
import stat
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

Result = TypeVar("Result")

WINDOWS = sys.platform == "win32"

at_fork: Callable[..., None] = getattr(os, "register_at_fork", lambda **hooks: None)


def patiently(call: Callable[[], Result], seconds: float = 10.0) -> Result:
    """Windows replaces no file that a reader or a virus scanner has open, and opens none while it is being replaced."""
    end = time.monotonic() + seconds
    while WINDOWS and time.monotonic() < end:
        with contextlib.suppress(PermissionError):
            return call()
        time.sleep(0.002)
    return call()


if sys.platform == "win32":
    from ctypes import byref, c_size_t, c_uint32, c_void_p, c_wchar_p

    _kernel, _security = (ctypes.WinDLL(name, use_last_error=True) for name in ("kernel32", "advapi32"))
    _kernel.CreateFileW.restype = c_void_p
    _PROCESS, _PROCESS_TOKEN, _NO_HANDLE = c_void_p(-1), c_void_p(-4), c_void_p(-1).value
    _OWNER, _ACCESS_LIST, _TOKEN_USER = 1, 4, 1
    _GENERIC_WRITE, _OPEN_ALWAYS, _DELETE_ON_CLOSE, _SHARING_VIOLATION = 0x40000000, 4, 0x04000000, 32
    _CHANGES = 0x500D0046  # the rights to write, add or delete, and to change the owner or the access list
    _DENIALS = 1, 6, 10, 12  # among the types of an access list's entries
    # The system, administrators, and two names of the owner. Entries for app containers only narrow a user's rights.
    _TRUSTED, _CONTAINERS = {"S-1-5-18", "S-1-5-32-544", "S-1-3-0", "S-1-3-4"}, "S-1-15-"

    yield_core = _kernel.SwitchToThread
    error_numbered = ctypes.WinError

    def _require(succeeded: int) -> None:
        if not succeeded:
            raise ctypes.WinError(ctypes.get_last_error())

    def usable_cores() -> set[int]:
        """A mask covers only 64 cores, so one that leaves out none of those stands for the whole machine."""
        own, every = c_size_t(), c_size_t()
        _kernel.GetProcessAffinityMask(_PROCESS, byref(own), byref(every))
        return {i for i in range(os.cpu_count() or 1) if own.value in (0, every.value) or own.value >> i & 1}

    def dependencies(extension: str) -> list[ctypes.CDLL]:
        """A DLL offers only its own symbols. A wheel keeps what it links with in a folder beside its package."""
        package = Path(extension).parents[1]
        return [ctypes.CDLL(str(file)) for file in package.with_suffix(".libs").glob("*.dll")]

    def _filled(function: Callable[..., int], *arguments: object) -> ctypes.Array:
        """The buffer of a function that, when first asked, says how large a one it needs."""
        function(*arguments, None, 0, byref(size := c_uint32()))
        buffer = ctypes.create_string_buffer(size.value)
        _require(function(*arguments, buffer, size, byref(size)))
        return buffer

    def _account(address: int | None) -> str:
        _require(_security.ConvertSidToStringSidW(c_void_p(address), byref(text := c_wchar_p())))
        name = str(text.value)
        _kernel.LocalFree(text)
        return name

    def _user() -> str:
        record = _filled(_security.GetTokenInformation, _PROCESS_TOKEN, _TOKEN_USER)  # it points into itself
        return _account(c_void_p.from_buffer(record).value)

    def is_private(folder: Path) -> bool:
        return _keeps_others_out(_filled(_security.GetFileSecurityW, str(folder), _OWNER | _ACCESS_LIST))

    def _keeps_others_out(descriptor: object) -> bool:
        """By the owner and the access list, with the entries that only a folder's files inherit."""
        owner, entries, entry, flag = c_void_p(), c_void_p(), c_void_p(), c_uint32()
        _require(_security.GetSecurityDescriptorOwner(descriptor, byref(owner), byref(flag)))
        _require(_security.GetSecurityDescriptorDacl(descriptor, byref(flag), byref(entries), byref(flag)))
        if not (owner and entries):  # as on FAT, where anyone may write
            return False
        writers, number = {_account(owner.value)}, 0
        while _security.GetAce(entries, number, byref(entry)) and entry.value:
            header, rights = (c_uint32 * 2).from_address(entry.value)
            if header & 0xFF not in _DENIALS and rights & _CHANGES:
                writers.add(_account(entry.value + 8))
            number += 1
        return all(name.startswith(_CONTAINERS) for name in writers - _TRUSTED - {_user()})

    def _opened_alone(path: Path) -> c_void_p:
        """A file that nobody else can open, and that goes when its handle is closed or its process is killed."""
        arguments = str(path), _GENERIC_WRITE, 0, None, _OPEN_ALWAYS, _DELETE_ON_CLOSE, None
        while (handle := _kernel.CreateFileW(*arguments)) == _NO_HANDLE:
            _require(ctypes.get_last_error() == _SHARING_VIOLATION)
            time.sleep(0.002)
        return c_void_p(handle)

    @contextlib.contextmanager
    def locked_folder(parent: Path, prefix: str) -> Iterator[Path]:
        """It takes its parent's access list, since a file that is moved out keeps the one that it was made with."""
        folder = parent / f"{prefix}-{zlib.crc32(_user().encode()):08x}"
        with contextlib.ExitStack() as stack:
            stack.callback(_kernel.CloseHandle, patiently(lambda: _opened_alone(parent / f"{prefix}-lock")))
            patiently(lambda: folder.mkdir(exist_ok=True))
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            yield folder

    @contextlib.contextmanager
    def permissions_of(model: Path, path: Path) -> Iterator[None]:
        descriptor = None
        with contextlib.suppress(OSError):  # not every file system has access lists
            descriptor = _filled(_security.GetFileSecurityW, str(model), _ACCESS_LIST)
        yield
        if descriptor:
            _security.SetFileSecurityW(str(path), _ACCESS_LIST, descriptor)

    def sync(path: Path) -> None:
        """Windows syncs no folders. NTFS has a journal, so a rename is lost whole or not at all."""
        if path.is_file():
            with patiently(lambda: path.open("r+b")) as file:
                os.fsync(file.fileno())

else:
    import fcntl

    _library = ctypes.CDLL(None)
    yield_core = _library.sched_yield

    def error_numbered(number: int) -> OSError:
        """The exception for the system's own number of an error, as libraries in other languages report it."""
        return OSError(number, os.strerror(number))

    def usable_cores() -> set[int]:
        """The cores that this process may run on. Apple's efficiency cores would hold each instruction up."""
        if hasattr(os, "sched_getaffinity"):
            return os.sched_getaffinity(0)
        count = ctypes.c_int(os.cpu_count() or 1)
        if sys.platform == "darwin":  # a Mac with one kind of core may leave the count as it is
            size, name = ctypes.c_size_t(ctypes.sizeof(count)), b"hw.perflevel0.logicalcpu"
            _library.sysctlbyname(name, ctypes.byref(count), ctypes.byref(size), None, ctypes.c_size_t(0))
        return set(range(count.value))

    def dependencies(extension: str) -> list[ctypes.CDLL]:
        """Where to look for the symbols of the libraries that an extension module of a subpackage links with."""
        return [ctypes.CDLL(extension)]

    def is_private(folder: Path) -> bool:
        """Whether nobody but the user and the machine's administrators can put files in a folder."""
        status = folder.stat()
        return status.st_uid == os.getuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)

    @contextlib.contextmanager
    def _opened(path: Path) -> Iterator[int]:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    @contextlib.contextmanager
    def locked_folder(parent: Path, prefix: str) -> Iterator[Path]:
        """A folder for one block at a time, which goes afterwards. It may hold what a killed process has left."""
        folder = parent / f"{prefix}-{os.getuid()}"
        while True:
            with contextlib.ExitStack() as stack:
                with contextlib.suppress(FileExistsError):
                    folder.mkdir(0o700)
                try:
                    descriptor = stack.enter_context(_opened(folder))
                    with contextlib.suppress(OSError):  # some network file systems have no locks
                        fcntl.flock(descriptor, fcntl.LOCK_EX)
                        stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # closing is not enough after a fork
                    if not os.path.samestat(os.fstat(descriptor), folder.stat()):
                        continue
                except FileNotFoundError:  # the block ahead of us has removed it
                    continue
                stack.callback(shutil.rmtree, folder, ignore_errors=True)
                yield folder
                return

    @contextlib.contextmanager
    def permissions_of(model: Path, path: Path) -> Iterator[None]:
        """After the block, `path` gets the permissions that `model` had before it."""
        mode = stat.S_IMODE(model.stat().st_mode)
        yield
        with contextlib.suppress(PermissionError), _opened(path) as descriptor:  # FAT has no modes
            os.fchmod(descriptor, mode)

    def sync(path: Path) -> None:
        """Returns once a file, or the names in a folder, are on the disk."""
        with _opened(path) as descriptor:
            os.fsync(descriptor)
            if sys.platform == "darwin":  # where that reaches only the drive's cache
                with contextlib.suppress(OSError):
                    fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
