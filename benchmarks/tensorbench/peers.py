"""The peers that save and load in the benchmark's own process: the stock calls, and their counterparts in gpufs.

Optional packages are imported on first use, so that a missing one fails only its own rows.
"""

import json
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Generic, Protocol, TypeVar

import torch

from tensorbench.data import Checkpoint, Weights, blank, bytes_of
from tensorbench.report import GPUFS

T = TypeVar("T")

DCP_THREADS = 8


class Peer(Generic[T]):
    """One way to save data of type T and to load it back. Only `save` and `load` are timed."""

    name: str
    suffix = ""
    settings: Sequence[str] = ("",)  # the ways to load; the best one counts

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def prepare(self, data: T) -> T:
        """Returns the data in the form that the next saves take and that loads return."""
        return data

    def save(self, data: T, path: Path) -> None:
        raise NotImplementedError

    def write_input(self, data: T, path: Path) -> None:
        """Writes what `save` would, by the quickest means, when only the load is measured."""
        self.save(data, path)

    def before_load(self, data: T) -> None:
        """Makes the tensors that a reader which loads in place needs."""

    def load(self, path: Path, setting: str) -> object:
        raise NotImplementedError

    def detour(self) -> str:
        """Returns why the latest call did not take the way that is to be measured, or "" if it did."""
        return ""


class Transfer(Protocol):
    @property
    def direct(self) -> bool: ...
    @property
    def reason(self) -> str: ...
    @property
    def stored_bytes(self) -> int: ...


def detour_of(transfer: Transfer | None, device: torch.device) -> str:
    if device.type != "cuda" or (transfer and transfer.direct):
        return ""
    return f"not direct: {transfer.reason if transfer else 'no transfer was recorded'}"


class GpufsPeer(Peer[T]):
    name = GPUFS

    def detour(self) -> str:
        import gpufs

        return detour_of(gpufs.last_transfer(), self.device)


class Safetensors(Peer[Weights]):
    name = "safetensors"
    suffix = ".safetensors"
    settings = ("mmap", "pread")

    def save(self, data: Weights, path: Path) -> None:
        from safetensors.torch import save_file

        save_file(data, path)

    def write_input(self, data: Weights, path: Path) -> None:
        entries, offsets, end = {}, {}, 0
        for name, tensor in sorted(data.items()):
            offsets[name], end = end, end + tensor.nbytes
            entries[name] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": [offsets[name], end]}
        header = json.dumps(entries).encode()
        header += b" " * (-len(header) % 8)
        with path.open("wb", buffering=0) as file, ThreadPoolExecutor(8) as pool:
            start = file.write(len(header).to_bytes(8, "little") + header)

            def write(name: str) -> None:
                os.pwrite(file.fileno(), bytes_of(data[name]).cpu().numpy().data, start + offsets[name])

            list(pool.map(write, offsets))

    def load(self, path: Path, setting: str) -> object:
        from safetensors.torch import load_file

        return load_file(path, device=str(self.device), backend=setting)


class GpufsSafetensors(GpufsPeer[Weights]):
    suffix = ".safetensors"

    def save(self, data: Weights, path: Path) -> None:
        import gpufs.torch

        gpufs.torch.save_file(data, path)

    def load(self, path: Path, setting: str) -> object:
        import gpufs.torch

        return gpufs.torch.load_file(path, device=str(self.device))


class Torch(Peer[Checkpoint]):
    name = "torch"
    suffix = ".pt"

    def save(self, data: Checkpoint, path: Path) -> None:
        torch.save(data, path)

    def load(self, path: Path, setting: str) -> object:
        return torch.load(path, weights_only=True)


class GpufsTorch(GpufsPeer[Checkpoint]):
    suffix = ".pt"

    def save(self, data: Checkpoint, path: Path) -> None:
        import gpufs.torch

        gpufs.torch.save(data, path)

    def load(self, path: Path, setting: str) -> object:
        import gpufs.torch

        return gpufs.torch.load(path, weights_only=True)


class Dcp(Peer[Checkpoint]):
    name = "dcp"

    def save(self, data: Checkpoint, path: Path) -> None:
        from torch.distributed.checkpoint.filesystem import FileSystemWriter
        from torch.distributed.checkpoint.state_dict_saver import save

        save(data, storage_writer=FileSystemWriter(path, thread_count=DCP_THREADS), no_dist=True)

    def before_load(self, data: Checkpoint) -> None:
        self._destination = blank(data)

    def take_destination(self) -> Checkpoint:
        destination, self._destination = self._destination, {}
        return destination

    def load(self, path: Path, setting: str) -> object:
        from torch.distributed.checkpoint.filesystem import FileSystemReader
        from torch.distributed.checkpoint.state_dict_loader import load

        destination = self.take_destination()
        load(destination, storage_reader=FileSystemReader(path), no_dist=True)
        return destination


class GpufsDcp(GpufsPeer[Checkpoint], Dcp):
    def save(self, data: Checkpoint, path: Path) -> None:
        from torch.distributed.checkpoint.state_dict_saver import save

        import gpufs.dcp

        save(data, storage_writer=gpufs.dcp.Writer(path), no_dist=True)

    def load(self, path: Path, setting: str) -> object:
        from torch.distributed.checkpoint.state_dict_loader import load

        import gpufs.dcp

        destination = self.take_destination()
        load(destination, storage_reader=gpufs.dcp.Reader(path), no_dist=True)
        return destination
