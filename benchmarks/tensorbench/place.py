"""The folders that peers work in: bare ones, and gpufs mounts."""

import json
import os
import secrets
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from tensorbench.options import CommonOptions

COMMAND_TIMEOUT = 60

P = TypeVar("P", bound="Place")


def files_in(path: Path) -> list[Path]:
    return [file for file in path.rglob("*") if file.is_file()] if path.is_dir() else [path]


def fsync(path: Path) -> None:
    """Makes a file durable, or all the files in a folder."""
    for file in files_in(path):
        with file.open("rb") as opened:
            os.fsync(opened)


def remove(path: Path) -> None:
    """Removes a file or a folder, if it exists. Threads help because tmpfs takes a second to free 8 GiB."""
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda file: file.unlink(missing_ok=True), files_in(path)))
    if path.is_dir():
        shutil.rmtree(path)


class Place:
    """A new folder on a bare filesystem. Peers put their files in `folder`; `backing` is where the bytes end up."""

    def __init__(self, options: CommonOptions, parent: Path) -> None:
        self.options = options
        self.root = Path(tempfile.mkdtemp(prefix="gpufs-bench", dir=parent))
        self.folder = self.backing = self.root / "files"
        self.folder.mkdir()

    def open(self) -> None:
        pass

    def close(self) -> None:
        pass

    def clear(self) -> None:
        """Removes all files, and leaves no work behind that could disturb the next save."""
        self.close()
        remove(self.backing)
        self.folder.mkdir(exist_ok=True)
        os.sync()
        self.open()

    def drop_caches(self, everything: bool) -> None:
        """Drops all of the kernel's caches, or only those of this place's files."""
        self.close()
        os.sync()
        if everything:
            Path("/proc/sys/vm/drop_caches").write_text("3")
        else:
            for file in files_in(self.backing):
                with file.open("rb") as opened:
                    os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        self.open()


class Mount(Place):
    """A gpufs mount. It has the default options, except for encryption and the engine, which may change between mounts."""

    def __init__(self, options: CommonOptions, parent: Path, engine: str = "auto") -> None:
        super().__init__(options, parent)
        self.backing = self.root / "store"
        self.engine = engine
        self.mounted = False
        self.key_file = self.root / "key"
        if options.encrypt:
            self.key_file.touch(0o600)
            self.key_file.write_text(secrets.token_hex())

    def open(self) -> None:
        encryption = f",encrypt,key_file={self.key_file}" if self.options.encrypt else ""
        self.gpufs("mount", self.backing, self.folder, "-o", f"engine={self.engine}{encryption}")
        self.mounted = True

    def close(self) -> None:
        if self.mounted:
            self.gpufs("unmount", self.folder)
            self.mounted = False

    def ratio(self, path: Path) -> float:
        return float(json.loads(self.gpufs("du", "--json", path))[0]["ratio"])

    def daemon_pid(self) -> int:
        return int(json.loads(self.gpufs("stats", "--json", self.folder))["pid"])

    def gpufs(self, *arguments: str | Path) -> str:
        """Runs a gpufs command, and returns its output."""
        command = [self.options.gpufs, *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=COMMAND_TIMEOUT, check=False)
        if result.returncode != 0:
            raise RuntimeError(f"gpufs {arguments[0]}: {result.stderr.strip()}")
        return result.stdout


def new_place(options: CommonOptions, parent: Path, mount: bool) -> Place:
    return Mount(options, parent) if mount else Place(options, parent)


@contextmanager
def temporary(place: P) -> Iterator[P]:
    """Opens a new place, and yields it. Afterwards, unmounts it and removes it."""
    try:
        place.open()
        yield place
    finally:
        try:
            place.close()
        except (RuntimeError, subprocess.TimeoutExpired):
            # A peer that failed may have left a file open. A lazy unmount ends the daemon when this process exits.
            subprocess.run(["umount", "--lazy", place.folder], check=True)
        remove(place.root)
