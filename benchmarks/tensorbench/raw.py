"""The raw limit: how fast the machine moves uncompressed bytes between the GPU and files, with no format at all."""

import mmap
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from tensorbench.data import Weights, bytes_of, size_of
from tensorbench.peers import Peer

THREADS = 16
PIECE = 16 << 20
PIECES = {"16 MiB": PIECE, "4 MiB": 4 << 20}


class Lane:
    """One thread's two pinned buffers, each with its own stream. One is copied over the bus while the other is in I/O."""

    def __init__(self, device: torch.device) -> None:
        self.streams: list[torch.cuda.Stream] = []
        if device.type == "cuda":
            self.streams = [torch.cuda.Stream(device) for _ in range(2)]
            self.buffers = [torch.empty(PIECE, dtype=torch.uint8, pin_memory=True) for _ in range(2)]
        else:
            self.buffers = [torch.frombuffer(mmap.mmap(-1, PIECE), dtype=torch.uint8) for _ in range(2)]

    def write(self, descriptor: int, source: torch.Tensor) -> None:
        pieces = torch.split(source, PIECE)
        self._copy(0, self._buffer(0, pieces[0]), pieces[0])
        for n, piece in enumerate(pieces):
            if n + 1 < len(pieces):
                self._copy(n + 1, self._buffer(n + 1, pieces[n + 1]), pieces[n + 1])
            self._wait(n)
            if os.write(descriptor, self._buffer(n, piece).numpy().data) != len(piece):
                raise OSError("short write")
        os.fsync(descriptor)

    def read(self, descriptor: int, destination: torch.Tensor, piece_size: int) -> None:
        for n, piece in enumerate(torch.split(destination, piece_size)):
            self._wait(n)
            os.preadv(descriptor, [self._buffer(n, piece).numpy().data], n * piece_size)
            self._copy(n, piece, self._buffer(n, piece))
        self._wait(0)
        self._wait(1)

    def _buffer(self, n: int, piece: torch.Tensor) -> torch.Tensor:
        return self.buffers[n % 2][: len(piece)]

    def _copy(self, n: int, destination: torch.Tensor, source: torch.Tensor) -> None:
        if self.streams:
            with torch.cuda.stream(self.streams[n % 2]):
                destination.copy_(source, non_blocking=True)
        else:
            destination.copy_(source)

    def _wait(self, n: int) -> None:
        if self.streams:
            self.streams[n % 2].synchronize()


class Raw(Peer[Weights]):
    """Each thread moves one row of a single tensor to or from a file of its own."""

    name = "raw"

    def __init__(self, device: torch.device, on_disk: bool) -> None:
        super().__init__(device)
        self.flags = os.O_DIRECT if on_disk else 0
        self.settings = ("16 MiB",) if on_disk else tuple(PIECES)
        self.lanes: list[Lane] = []

    def prepare(self, data: Weights) -> Weights:
        self.lanes = self.lanes or [Lane(self.device) for _ in range(THREADS)]
        size = size_of(data)
        flat = torch.zeros(size + -size % (THREADS * mmap.PAGESIZE), dtype=torch.uint8, device=self.device)
        pieces = torch.split(flat[:size], [tensor.nbytes for tensor in data.values()])
        for piece, tensor in zip(pieces, data.values(), strict=True):
            piece.copy_(bytes_of(tensor))
        return {"rows": flat.view(THREADS, -1)}

    def save(self, data: Weights, path: Path) -> None:
        path.mkdir()
        self._for_each_file(path, os.O_WRONLY | os.O_CREAT, lambda n, file: self.lanes[n].write(file, data["rows"][n]))

    def load(self, path: Path, setting: str) -> object:
        rows = torch.empty(THREADS, (path / "0").stat().st_size, dtype=torch.uint8, device=self.device)
        self._for_each_file(path, os.O_RDONLY, lambda n, file: self.lanes[n].read(file, rows[n], PIECES[setting]))
        return {"rows": rows}

    def _for_each_file(self, folder: Path, flags: int, move: Callable[[int, int], None]) -> None:
        def run(n: int) -> None:
            descriptor = os.open(folder / str(n), flags | self.flags, 0o644)
            try:
                move(n, descriptor)
            finally:
                os.close(descriptor)

        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(run, range(THREADS)))
