"""The fast loaders of safetensors files, and the settings that each is tried with. They run in worker processes.

A session keeps whatever the loader lets a program keep between loads, such as its threads and pinned buffers. Every loader
returns tensors that stay valid after the session.
"""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import torch

from tensorbench.data import Weights, check_equal, make_weights
from tensorbench.timing import open_device, release_memory, timed

MIB = 1 << 20

Load = Callable[[Path], Weights]
Setting = Callable[[torch.device], AbstractContextManager[Load]]


@contextmanager
def _instanttensor(device: torch.device, backend: str | None = None, **options: int) -> Iterator[Load]:
    os.environ["INSTANTTENSOR_CACHE_BUFFER"] = "1"
    import instanttensor

    def load(path: Path) -> Weights:
        chosen = instanttensor.Backend[backend] if backend else None
        with instanttensor.safe_open(str(path), "pt", device, copy=True, backend=chosen, **options) as file:
            return dict(file.tensors())

    yield load


@contextmanager
def _fastsafetensors(device: torch.device, buffer: int = 16 * MIB) -> Iterator[Load]:
    """Its 16 threads have two slots each in the buffer. It chooses O_DIRECT on a disk by itself."""
    import fastsafetensors

    loader = fastsafetensors.SafeTensorsFileLoader(None, str(device), bbuf_size_kb=buffer >> 10, max_threads=16, nogds=True)

    def load(path: Path) -> Weights:
        loader.reset()
        loader.add_filenames({0: [str(path)]})
        files = loader.copy_files_to_device()
        try:
            return {name: files.get_tensor(name) for name in loader.get_keys()}
        finally:
            files.close()

    try:
        yield load
    finally:
        loader.close()


@contextmanager
def _runai(device: torch.device, **variables: str) -> Iterator[Load]:
    import runai_model_streamer

    environment = {f"RUNAI_STREAMER_{name}": value for name, value in variables.items()}
    with mock.patch.dict(os.environ, environment), runai_model_streamer.SafetensorsStreamer() as streamer:

        def load(path: Path) -> Weights:
            streamer.stream_file(str(path), device=str(device), owned=True)
            return dict(streamer.get_tensors())

        yield load


SETTINGS: dict[tuple[str, str], dict[str, Setting]] = {
    ("instanttensor", "load-tmpfs"): {
        "default": _instanttensor,
        "16 threads": partial(_instanttensor, concurrency=16),
        "16 threads, 8 MiB": partial(_instanttensor, concurrency=16, chunk_size=8 * MIB),
    },
    ("instanttensor", "load-disk"): {
        "default": _instanttensor,
        "aio, 64 of 4 MiB": partial(_instanttensor, backend="AIO", io_depth=64, chunk_size=4 * MIB),
    },
    ("fastsafetensors", "load-tmpfs"): {
        "default": _fastsafetensors,
        "64 MiB": partial(_fastsafetensors, buffer=64 * MIB),
        "256 MiB": partial(_fastsafetensors, buffer=256 * MIB),
    },
    ("fastsafetensors", "load-disk"): {
        "default": _fastsafetensors,
        "256 MiB": partial(_fastsafetensors, buffer=256 * MIB),
    },
    ("runai", "load-tmpfs"): {
        "default": _runai,
        "2 GiB ring": partial(_runai, DEVICE_RING_MIN_TOTAL_GIB="2"),
        "2 GiB ring, 32 threads": partial(_runai, DEVICE_RING_MIN_TOTAL_GIB="2", CONCURRENCY="32"),
    },
    ("runai", "load-disk"): {
        "default": _runai,
        "aio, 2 GiB ring": partial(_runai, FS_STRATEGY="libaio_direct", DEVICE_RING_MIN_TOTAL_GIB="2"),
    },
}

# In a worker, the session that `start_session` opened for `finish_session`.
_session = ExitStack()
_loads: list[Load] = []


def start_session(setting: Setting, device: str, small_file: Path) -> None:
    """Opens a session, and warms it with a small file."""
    _session.close()
    _loads.append(_session.enter_context(setting(open_device(device))))
    _session.callback(_loads.clear)
    _loads[0](small_file)
    release_memory()


def finish_session(device: str, path: Path, size: int) -> float:
    """Returns the seconds that the session took to load path, which must hold the weights of that size."""
    opened = open_device(device)
    with _session:
        seconds, loaded = timed(opened, lambda: _loads[0](path))
    check_equal(loaded, make_weights(size, opened))
    del loaded
    release_memory()
    return seconds


@contextmanager
def unversioned_cuda_runtime() -> Iterator[None]:
    """Lets workers find torch's CUDA runtime as libcudart.so: fastsafetensors opens that name, which wheels do not have."""
    loaded = [line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "/libcudart" in line]
    with tempfile.TemporaryDirectory(prefix="tensorbench") as folder:
        if loaded:
            Path(folder, "libcudart.so").symlink_to(loaded[0])
        path = os.pathsep.join(filter(None, [folder, os.environ.get("LD_LIBRARY_PATH")]))
        with mock.patch.dict(os.environ, LD_LIBRARY_PATH=path):
            yield
