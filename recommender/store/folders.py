"""Every change to a store's files: whole, durable, and readable by the group that owns the store.

A file is written beside its place and renamed into it, so readers need no lock. Writers that read a
file, change it and write it back hold the lock of its folder, which the kernel frees if they die.
"""

import contextlib
import errno
import fcntl
import os
import re
import stat
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from collectors.text_files import DamagedFile
from models.errors import RightsizerError

LOCK_WAIT_SECONDS = 300
DAMAGED_FOLDER = "damaged"
TEMPORARY_NAME = re.compile(r"\.writing-[0-9a-f]{16}")


class ReadOnlyStore(RightsizerError):
    """This user, or this mount, may not write to the store."""


def read_file(path: Path, limit_mib: int) -> bytes | None:
    """Returns the file's bytes, or None if there is no such file."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # reading a named pipe would hang the run
            raise DamagedFile("it is not a plain file")
        if status.st_size > limit_mib << 20:
            raise DamagedFile(f"it is over the limit of {limit_mib} MiB")
        return path.read_bytes()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise _unreadable(path, error) from error


def write_atomically(path: Path, data: bytes, set_permissions: Callable[[Path], None]) -> None:
    """Writes a new file beside the path and renames it, so that an interruption leaves the old file whole.

    `set_permissions` is given the new file while it is still empty. Raises OSError.
    """
    temporary = path.with_name(f".writing-{os.urandom(8).hex()}")
    try:
        with temporary.open("xb") as file:
            set_permissions(temporary)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise
    _sync(path.parent)


def names_in(folder: Path) -> list[str]:
    """Returns the folder's entries in order, or none if there is no such folder."""
    try:
        return sorted(path.name for path in folder.iterdir())
    except FileNotFoundError:
        return []
    except OSError as error:
        raise _unreadable(folder, error) from error


def _unreadable(path: Path, error: OSError) -> RightsizerError:
    fix = "Check --store: it must be a folder that this user, or a group of this user, can read."
    return RightsizerError(f"Cannot read {path}: {error.strerror}.", fix)


class Folder:
    """The root of a store. Paths given to its methods lie inside it."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def write(self, path: Path, data: bytes) -> None:
        with self._explaining_errors(path):
            self.make(path.parent)
            write_atomically(path, data, self._share_with_group)

    @contextlib.contextmanager
    def locked(self, folder: Path) -> Iterator[None]:
        path = folder / ".lock"
        with self._explaining_errors(folder):
            self.make(folder)
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            with self._explaining_errors(folder):
                self._share_with_group(path)
                _acquire(descriptor, folder)
            yield
        finally:
            os.close(descriptor)

    def quarantine(self, path: Path) -> Path:
        """Moves a damaged file to where nothing reads or removes it, and returns that place."""
        name = "-".join(path.relative_to(self.root).parts)
        target = self.root / DAMAGED_FOLDER / f"{name}.{os.urandom(4).hex()}"
        with self._explaining_errors(target):
            self.make(target.parent)
            path.rename(target)
        return target

    def make(self, folder: Path) -> None:
        with self._explaining_errors(folder):
            if folder.is_dir():
                return
            if folder != self.root:
                self.make(folder.parent)
            folder.mkdir(parents=True, exist_ok=True)
            self._share_with_group(folder)
            _sync(folder.parent)

    def _share_with_group(self, path: Path) -> None:
        """Lets the store's group read it whatever the umask, and write it if it may write the store."""
        root, own = self.root.stat(), path.stat()
        search = stat.S_IXGRP if stat.S_ISDIR(own.st_mode) else 0
        mode = own.st_mode | stat.S_IRGRP | search | (root.st_mode & stat.S_IWGRP)
        if own.st_gid != root.st_gid:
            with contextlib.suppress(OSError):  # only a member of that group may
                os.chown(path, -1, root.st_gid)
        if mode != own.st_mode:
            with contextlib.suppress(OSError):  # some volumes fix modes when they are mounted
                path.chmod(stat.S_IMODE(mode))

    @contextlib.contextmanager
    def _explaining_errors(self, path: Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = f"Cannot write {path}: {error.strerror}. What was stored before is intact."
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                fix = "Free some space, or shorten --retention (and --window, if it is longer), and rerun."
                raise RightsizerError(cause, fix) from error
            if error.errno in (errno.EROFS, errno.EACCES, errno.EPERM):
                fix = f"Let this user write to {self.root}; in a pod, set fsGroup and drop readOnly."
                raise ReadOnlyStore(cause, fix) from error
            raise RightsizerError(cause, "Check --store: it must be a folder that supports locks.") from error


def _acquire(descriptor: int, folder: Path) -> None:
    deadline = time.monotonic() + LOCK_WAIT_SECONDS
    while True:
        with contextlib.suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if time.monotonic() > deadline:
            cause = f"Another run has been writing to {folder} for {LOCK_WAIT_SECONDS} seconds."
            raise RightsizerError(cause, "Wait for it or stop it, and rerun.")
        time.sleep(0.02)


def _sync(folder: Path) -> None:
    """Makes a new name in the folder survive a power cut, where the file system can."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EACCES):
            raise
