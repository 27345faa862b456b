"""Replaces a file in one step, so that a kill, a power cut or a full disk leaves the old file as it was."""

import concurrent.futures
import contextlib
import errno
import os
import secrets
import stat
import weakref
from collections.abc import Iterator

from gpufs._report import Transfer

_ACL = "system.posix_acl_access"
_CURES = {
    errno.ENOSPC: "; free some space and save again",
    errno.EDQUOT: "; free some space or have the quota raised, and save again (an old file counts until it is replaced)",
}

# The latest background save of each real path that is still running. Calls on one path take effect in their order.
unfinished: dict[str, concurrent.futures.Future[Transfer]] = {}
_new_files = weakref.WeakSet["NewFile"]()


def _forget_the_parents_saves() -> None:
    # A worker of a data loader would otherwise keep the file's space in use, and the mount busy.
    unfinished.clear()
    for file in list(_new_files):
        file._is_named = False
        file._discard()


os.register_at_fork(after_in_child=_forget_the_parents_saves)


def wait_for_saves(path: str) -> None:
    if unfinished and (earlier := unfinished.get(os.path.realpath(path))):
        concurrent.futures.wait([earlier])


def is_replaceable(path: str | os.PathLike[str]) -> bool:
    """Returns false for a path such as /dev/null or a named pipe, which must be written in place."""
    return os.path.isfile(path) or os.path.isdir(path) or not os.path.exists(path)


def sync_directory(path: str | os.PathLike[str]) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _temporary_beside(path: str) -> str:
    return os.path.join(os.path.dirname(path), f".gpufs-{secrets.token_hex(8)}.tmp")


class NewFile:
    """A file that takes the place of `path` at `publish`. Until then it has no name, if the filesystem allows that.

    A symbolic link is followed. The new file gets the old one's permissions and attributes, and its owner and group
    where that is allowed.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.name = os.fsdecode(path)
        self.path = os.path.realpath(self.name)
        self._temporary = _temporary_beside(self.path)
        self._is_named = False
        self.descriptor = self.holder = -1
        _new_files.add(self)
        with self.discarded_on_error():
            self._create()

    def _create(self) -> None:
        if os.path.isdir(self.path) or self.name.endswith("/"):
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        if not is_replaceable(self.path):
            raise OSError(errno.ESPIPE, "only a regular file can be saved")
        old = os.stat(self.path) if os.path.exists(self.path) else None
        if old is not None:
            # A rename would also replace a file that its owner has protected from writing.
            os.close(os.open(self.path, os.O_WRONLY))
        mode = 0o666 if old is None else 0o600
        try:
            self.descriptor = os.open(os.path.dirname(self.path), os.O_WRONLY | os.O_TMPFILE, mode)
        except OSError as error:
            if error.errno != errno.EOPNOTSUPP:
                raise
            self.descriptor = os.open(self._temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
            self._is_named = True
        if old is not None:
            self._inherit(old)

    def make_holder(self) -> None:
        """Opens `holder`, an unnamed file that keeps the bases of this file's deltas until it is published or discarded."""
        try:
            self.holder = os.open(os.path.dirname(self.path), os.O_RDWR | os.O_TMPFILE, 0o600)
        except OSError as error:
            if error.errno != errno.EOPNOTSUPP:
                raise
            name = _temporary_beside(self.path)
            self.holder = os.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
            os.unlink(name)

    def _close_holder(self) -> None:
        holder, self.holder = self.holder, -1
        with contextlib.suppress(OSError):
            os.close(holder)

    def _inherit(self, old: os.stat_result) -> None:
        for user, group in ((-1, old.st_gid), (old.st_uid, -1)):
            try:
                os.fchown(self.descriptor, user, group)
            except OSError as error:
                # The caller may give the file away, so it must not silently change hands for lack of room.
                if error.errno in _CURES:
                    raise
        # Some filesystems have no permissions of their own, and most files have no ACL or other attribute.
        with contextlib.suppress(OSError):
            os.removexattr(self.descriptor, _ACL)
        with contextlib.suppress(OSError):
            for name in os.listxattr(self.path):
                if name == _ACL or name.startswith("user."):
                    os.setxattr(self.descriptor, name, os.getxattr(self.path, name))
        mode = stat.S_IMODE(old.st_mode) & 0o777
        if os.fstat(self.descriptor).st_gid != old.st_gid:
            # The new group gets no more than everybody had.
            mode &= 0o707 | (mode & 0o007) << 3
        with contextlib.suppress(OSError):
            os.fchmod(self.descriptor, mode)

    @contextlib.contextmanager
    def discarded_on_error(self) -> Iterator[None]:
        """Removes the new file if the block raises, and puts the path into an OSError that has none of the caller's."""
        try:
            yield
        except BaseException as error:
            self._discard()
            if not isinstance(error, OSError) or error.errno is None:
                raise
            raise OSError(error.errno, f"{error.strerror}{_CURES.get(error.errno, '')}", self.name) from error

    def publish(self) -> None:
        """Makes the file durable, and then gives it its name, durably too."""
        with self.discarded_on_error():
            os.fsync(self.descriptor)
            if not self._is_named:
                # Naming a directory descriptor makes Python call linkat, which follows the link in /proc.
                os.link(
                    f"/proc/self/fd/{self.descriptor}", self._temporary, src_dir_fd=self.descriptor, follow_symlinks=True
                )
                self._is_named = True
            os.replace(self._temporary, self.path)
            self._is_named = False
            try:
                sync_directory(os.path.dirname(self.path))
            except PermissionError:
                # The caller may write to the directory, but not read it.
                os.fsync(self.descriptor)
            descriptor, self.descriptor = self.descriptor, -1
            os.close(descriptor)
            self._close_holder()

    def _discard(self) -> None:
        self._close_holder()
        descriptor, self.descriptor = self.descriptor, -1
        with contextlib.suppress(OSError):
            os.close(descriptor)
        if self._is_named:
            with contextlib.suppress(OSError):
                os.unlink(self._temporary)
