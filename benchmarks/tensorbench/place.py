"""The folders that peers work in: bare ones, and gpufs mounts."""

import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from tensorbench.options import Options

COMMAND_TIMEOUT = 60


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
    """A folder on a bare filesystem. Peers put their files in `folder`; `backing` is where the bytes end up."""

    def __init__(self, options: Options, root: Path) -> None:
        self.options = options
        self.folder = self.backing = root / "files"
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

    def drop_caches(self) -> None:
        self.close()
        os.sync()
        if self.options.drop_caches:
            Path("/proc/sys/vm/drop_caches").write_text("3")
        else:
            for file in files_in(self.backing):
                with file.open("rb") as opened:
                    os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        self.open()


class Mount(Place):
    """A gpufs mount with the default options."""

    def __init__(self, options: Options, root: Path) -> None:
        super().__init__(options, root)
        self.backing = root / "store"
        self.mounted = False

    def open(self) -> None:
        self._gpufs("mount", self.backing, self.folder)
        self.mounted = True

    def close(self) -> None:
        if self.mounted:
            self._gpufs("unmount", self.folder)
            self.mounted = False

    def ratio(self, path: Path) -> float:
        return float(json.loads(self._gpufs("du", "--json", path))[0]["ratio"])

    def daemon_pid(self) -> int:
        return int(json.loads(self._gpufs("stats", "--json", self.folder))["pid"])

    def _gpufs(self, *arguments: str | Path) -> str:
        command = [self.options.gpufs, *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=COMMAND_TIMEOUT, check=False)
        if result.returncode != 0:
            raise RuntimeError(f"gpufs {arguments[0]}: {result.stderr.strip()}")
        return result.stdout


@contextmanager
def temporary(options: Options, parent: Path, mount: bool) -> Iterator[Place]:
    """Yields a new, empty place under parent. Afterwards, unmounts it and removes it."""
    root = Path(tempfile.mkdtemp(prefix="tensorbench", dir=parent))
    place = Mount(options, root) if mount else Place(options, root)
    try:
        place.open()
        yield place
    finally:
        try:
            place.close()
        except (RuntimeError, subprocess.TimeoutExpired):
            # A peer that failed may have left a file open. A lazy unmount ends the daemon when this process exits.
            subprocess.run(["umount", "--lazy", place.folder], check=True)
        remove(root)
