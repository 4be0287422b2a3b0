"""Replaces a file in one step, and only once its successor is on the disk.

The new file is written in a hidden folder beside the old, since safetensors makes temporary files of its own. The
folder's name follows from the file's, so what a killed process leaves is removed by the next save, and its lock makes
two savers of one file take turns.
"""

import contextlib
import errno
import os
import zlib
from collections.abc import Callable
from pathlib import Path

from jitgrad import system


def expanded(path: str | os.PathLike[str]) -> Path:
    """A user's path, with the home folder for `~`. Unlike `Path.expanduser`, this lets a file be named `~draft`."""
    return Path(os.path.expanduser(path))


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
    name = os.fsencode(os.path.normcase(target.name))
    try:
        with system.locked_folder(target.parent, f".saving-{zlib.crc32(name):08x}") as folder:
            for stale in folder.iterdir():
                stale.unlink()
            draft = folder / "draft"
            draft.touch()  # shows what a new file is allowed
            with system.permissions_of(target if target.exists() else draft, draft):
                write(draft)
            system.sync(draft)
            system.patiently(lambda: os.replace(draft, target))
    except OSError as failure:
        raise OSError(failure.errno, failure.strerror, str(path)) from None
    with contextlib.suppress(OSError):  # not every file system syncs folders
        system.sync(target.parent)
