"""Replaces a file in one step, and only once its successor is on the disk.

The new file is written in a hidden folder beside the old, since safetensors makes temporary files of its own. The
folder's name follows from the file's, so what a killed process leaves is removed by the next save, and its lock makes
two savers of one file take turns.
"""

import contextlib
import errno
import fcntl
import os
import shutil
import stat
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _workspace(target: Path) -> Iterator[Path]:
    folder = target.with_name(f".saving-{os.getuid()}-{zlib.crc32(os.fsencode(target.name)):08x}")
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
            except FileNotFoundError:  # the saver ahead of us has removed it
                continue
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            for stale in folder.iterdir():
                stale.unlink()
            yield folder
            return


def require_writable(path: Path) -> None:
    """Raises unless a file can be written at `path`. A rename would also replace a device or a read-only file."""
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "no such folder", str(target.parent))
    if os.path.lexists(target) and not target.is_file():
        raise OSError(errno.EISDIR if target.is_dir() else errno.EINVAL, "not a regular file", str(path))
    if not os.access(target.parent, os.W_OK) or (target.exists() and not os.access(target, os.W_OK)):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))


def replace(path: Path, write: Callable[[Path], None]) -> None:
    """Has `write` fill a draft, which then takes the place and the permissions of the file that `path` leads to."""
    require_writable(path)
    target = Path(os.path.realpath(path))
    try:
        with _workspace(target) as folder:
            draft = folder / "draft"
            draft.touch()  # shows what the umask allows
            mode = stat.S_IMODE((target if target.exists() else draft).stat().st_mode)
            write(draft)
            with _opened(draft) as descriptor:
                with contextlib.suppress(PermissionError):  # FAT has no modes
                    os.fchmod(descriptor, mode)
                os.fsync(descriptor)
            os.replace(draft, target)
    except OSError as failure:
        raise OSError(failure.errno, failure.strerror, str(path)) from None
    with contextlib.suppress(OSError), _opened(target.parent) as descriptor:  # not every system syncs folders
        os.fsync(descriptor)
