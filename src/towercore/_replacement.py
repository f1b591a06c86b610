"""Replaces a file atomically: even after a power cut, it is the whole old or the whole new one."""

import contextlib
import errno
import fcntl
import functools
import os
import re
import stat
import warnings
from collections.abc import Callable
from typing import BinaryIO, TypeVar

from towercore.errors import InvalidArgumentError

_T = TypeVar("_T")

# The folder may not be read, or is on a network file system that cannot sync one.
_CANNOT_SYNC = (errno.EACCES, errno.EPERM, errno.EINVAL, errno.ENOTSUP)


def replace(path: str, fill: Callable[[BinaryIO], None]) -> None:
    """Put the file that `fill` writes at `path`. If the system refuses, the old one stays."""
    path = os.path.realpath(path)
    folder, name = os.path.split(path)
    old = _status(path)
    # Until it has the old file's owner and mode, nobody else may read the new one.
    opener = functools.partial(os.open, mode=0o666 if old is None else 0o600)
    temporary = os.path.join(folder, f".{name[:50]}.towercore-{os.urandom(6).hex()}.tmp")
    _remove_leftovers(folder, name[:50])
    try:
        while True:
            with open(temporary, "xb", opener=opener) as file:
                if not _claim(file.fileno()):
                    continue
                fill(file)
                file.flush()
                if old is not None:
                    _copy_access(old, file.fileno())
                os.fsync(file.fileno())
                os.replace(temporary, path)  # while it is still locked
                break
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        if isinstance(error, OSError) and error.errno:
            raise OSError(error.errno, error.strerror, path) from None
        raise
    try:
        _sync_folder(folder)
    except OSError as error:
        if isinstance(error, TimeoutError) and not error.errno:  # from the handler of an alarm
            raise
        if error.errno not in _CANNOT_SYNC:
            message = f"{path} was saved, but a power cut may undo that: its folder gave {error!r}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)


def _claim(descriptor: int) -> bool:
    """Lock a new temporary file. False if another save removed it just before that."""
    # Where there are no locks, no other save can take it for a leftover either.
    _unless_refused(fcntl.flock, descriptor, fcntl.LOCK_EX)
    return os.fstat(descriptor).st_nlink > 0


def _remove_leftovers(folder: str, name: str) -> None:
    """Remove the files of saves that were killed. The system has released their locks."""
    # Earlier releases wrote the second form. Another program could have made such a name, so it is
    # removed only if it matches this file's.
    pattern = re.compile(rf"\.(.*\.towercore-|{re.escape(name)}\.)[0-9a-f]{{12}}\.tmp", re.DOTALL)
    for leftover in filter(pattern.fullmatch, _unless_refused(os.listdir, folder) or ()):
        _unless_refused(_remove_unlocked, os.path.join(folder, leftover))


def _remove_unlocked(path: str) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.unlink(path)
    finally:
        os.close(descriptor)


def _unless_refused(function: Callable[..., _T], *args: object) -> _T | None:
    """The function's result, or None if the system refuses.

    An OSError with no number is an alarm handler's `TimeoutError`, and is passed on.
    """
    try:
        return function(*args)
    except OSError as error:
        if not error.errno:
            raise
        return None


def _status(path: str) -> os.stat_result | None:
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
        raise InvalidArgumentError(f"{path}: expected a regular file, got a device, pipe or socket")
    return status


def _copy_access(old: os.stat_result, descriptor: int) -> None:
    """Copy the group, the owner and the mode, each as far as this user and file system may."""
    for owner, group in (-1, old.st_gid), (old.st_uid, -1):
        with contextlib.suppress(OSError):
            os.fchown(descriptor, owner, group)
    with contextlib.suppress(OSError):  # This is last, since a new owner clears the set-id bits.
        os.fchmod(descriptor, stat.S_IMODE(old.st_mode))


def _sync_folder(folder: str) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
