"""Writes a whole file from memory: directly where that is possible, and otherwise the ordinary way.

Each chunk is first *staged* in a slot, as payloads or as plain bytes, and then *delivered* to the file. An asynchronous save
keeps all staged chunks in host memory in between.
"""

import concurrent.futures
import ctypes
import logging
import mmap
import os
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from gpufs import _cuda, _extents, _lanes, _protocol
from gpufs._atomic import NewFile
from gpufs._cuda import CudaError, Stream
from gpufs._extents import Chunk, Extent, Framework, Memory
from gpufs._lanes import Slot
from gpufs._report import Tally, Transfer
from gpufs._workspace import Workspaces

# The background of an asynchronous save leaves most cores, and most of Python's time, to the program.
_BACKGROUND_LANES = 4
_MADV_WIPEONFORK = 18
_MAP_NORESERVE = 0x4000

_log = logging.getLogger("gpufs")


class _Staged(NamedTuple):
    """The contents of a slot: `size` bytes, which are the payloads of `blocks` entries, or plain if that is zero."""

    start: int
    size: int
    blocks: int


class _Stager:
    """Brings the chunks of one file into slots."""

    def __init__(self, file: NewFile, extents: Sequence[Extent], framework: Framework, tally: Tally) -> None:
        self.chunks = _extents.cut(extents)
        self.size = self.chunks[-1].stop if self.chunks else 0
        self.block_size = 0
        self._name, self._tally = file.name, tally
        self._workspaces: Workspaces | None = None
        os.ftruncate(file.descriptor, self.size)
        index = _extents.busiest_gpu(extents)
        self.gpu = None if index is None else _cuda.gpu_at(index)
        if self.gpu is not None:
            try:
                with _lanes.slot() as slot:
                    description = _protocol.describe(file.descriptor, slot.descriptor)
                self._workspaces = Workspaces(self.gpu, framework, description, self.chunks, encoding=True)
                self.block_size = description.block_size
            except (_protocol.UnavailableError, CudaError) as reason:
                tally.explain(str(reason))
        for used in {extent.gpu for extent in extents if extent.gpu is not None}:
            framework.wait(used)

    def stage(self, chunk: Chunk, slot: Slot) -> _Staged:
        if self._workspaces is not None:
            size = self._compress(self._workspaces, chunk, slot)
            if size is not None:
                self._tally.add(chunk.length, size, direct=True)
                return _Staged(chunk.start, size, _extents.round_up(chunk.length, self.block_size) // self.block_size)
            reason = "the GPU compressed some data wrongly; check it for hardware faults"
            _log.warning("%s. That part of %r is saved the ordinary way.", reason, self._name)
            self._tally.explain(reason)
        _copy_host_parts(chunk, slot)
        if self.gpu is not None:
            with self.gpu.stream() as stream:
                sources = _copy_gpu_parts(chunk, stream, slot.payloads_address)
            del sources
        self._tally.add(chunk.length, chunk.length, direct=False)
        return _Staged(chunk.start, chunk.length, 0)

    @staticmethod
    def _compress(workspaces: Workspaces, chunk: Chunk, slot: Slot) -> int | None:
        from_host = _copy_host_parts(chunk, slot)
        with workspaces.take() as workspace:
            for at, length in from_host:
                workspace.stream.copy(workspace.plain + at, slot.payloads_address + at, length)
            sources = _copy_gpu_parts(chunk, workspace.stream, workspace.plain)
            size = workspace.encode(slot, chunk.length)
            del sources
        return size


def _copy_host_parts(chunk: Chunk, slot: Slot) -> list[tuple[int, int]]:
    """Copies the bytes that are on the host to their places in the slot, and returns those places and their lengths."""
    places = []
    for extent in chunk.extents:
        if extent.gpu is None:
            for at, memory in chunk.pieces(extent):
                ctypes.memmove(slot.payloads_address + at, memory.address, memory.length)
                places.append((at, memory.length))
    return places


def _copy_gpu_parts(chunk: Chunk, stream: Stream, address: int) -> list[Memory]:
    """Queues copies of the bytes that are on GPUs. The caller must keep the result until the copies have ended."""
    pieces = [piece for extent in chunk.extents if extent.gpu is not None for piece in chunk.pieces(extent)]
    for at, memory in pieces:
        stream.copy(address + at, memory.address, memory.length)
    return [memory for _, memory in pieces]


def _deliver(file: NewFile, block_size: int, staged: _Staged, slot: Slot) -> None:
    if staged.blocks:
        _protocol.request(file.descriptor, _protocol.WRITE, slot.descriptor, staged.start // block_size, staged.blocks)
        return
    done = 0
    while done < staged.size:
        done += os.pwrite(file.descriptor, slot.payloads[done : staged.size].data, staged.start + done)


# The latest asynchronous save of each path that is still running. Saves of one path take effect in the order of their calls.
_unfinished: dict[str, concurrent.futures.Future[Transfer]] = {}
os.register_at_fork(after_in_child=_unfinished.clear)


def publish_in_order(file: NewFile) -> None:
    with file.discarded_on_error():
        if earlier := _unfinished.get(file.path):
            concurrent.futures.wait([earlier])
    file.publish()


def save(path: str | os.PathLike[str], extents: Sequence[Extent], framework: Framework, tally: Tally) -> None:
    """Replaces a file, atomically and durably. The extents must cover the new file without gaps."""
    file = NewFile(path)
    with file.discarded_on_error():
        stager = _Stager(file, extents, framework, tally)

        def write(chunk: Chunk) -> None:
            with _lanes.slot(stager.gpu) as slot:
                _deliver(file, stager.block_size, stager.stage(chunk, slot), slot)

        _lanes.run(write, stager.chunks)
    publish_in_order(file)


class _Backlog:
    """The staged chunks of an asynchronous save. It holds nothing of the caller's, and nothing on a GPU."""

    def __init__(self, stager: _Stager) -> None:
        self._block_size = stager.block_size
        # Only the part that is used costs memory. Huge pages make filling it several times faster.
        size = _extents.round_up(stager.size + 1, mmap.PAGESIZE)
        mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE | _MAP_NORESERVE)
        mapping.madvise(_MADV_WIPEONFORK)
        if os.path.exists("/sys/kernel/mm/transparent_hugepage"):
            mapping.madvise(mmap.MADV_HUGEPAGE)
        self._free = np.frombuffer(mapping, np.uint8)
        self._lock = threading.Lock()
        self._chunks: list[tuple[_Staged, npt.NDArray[np.void], npt.NDArray[np.uint8]]] = []

        def keep(chunk: Chunk) -> None:
            with _lanes.slot(stager.gpu) as slot:
                staged = stager.stage(chunk, slot)
                with self._lock:
                    room, self._free = self._free[: staged.size], self._free[staged.size :]
                ctypes.memmove(room.ctypes.data, slot.payloads_address, staged.size)
                self._chunks.append((staged, slot.entries[: staged.blocks].copy(), room))

        _lanes.run(keep, stager.chunks)

    def deliver(self, file: NewFile) -> None:
        """Writes the chunks, and gives up their memory."""

        def write(index: int) -> None:
            staged, entries, payloads = self._chunks[index]
            with _lanes.slot() as slot:
                slot.entries[: staged.blocks] = entries
                ctypes.memmove(slot.payloads_address, payloads.ctypes.data, staged.size)
                _deliver(file, self._block_size, staged, slot)

        try:
            _lanes.run(write, range(len(self._chunks)), _BACKGROUND_LANES)
        finally:
            del self._chunks, self._free


def save_later(
    path: str | os.PathLike[str], extents: Sequence[Extent], framework: Framework, tally: Tally
) -> concurrent.futures.Future[Transfer]:
    """Is like `save`, but returns once the memory of the extents may change. Python waits for the rest before it exits."""
    file = NewFile(path)
    future = concurrent.futures.Future[Transfer]()
    future.set_running_or_notify_cancel()

    def finish(backlog: _Backlog, earlier: concurrent.futures.Future[Transfer] | None) -> None:
        try:
            try:
                with file.discarded_on_error():
                    backlog.deliver(file)
            finally:
                concurrent.futures.wait([earlier] if earlier else [])
            file.publish()
        except BaseException as error:
            # The program may never look at the future.
            _log.error("the asynchronous save of %r failed: %s", file.name, error)
            future.set_exception(error)
        else:
            future.set_result(tally.result())

    with file.discarded_on_error():
        backlog = _Backlog(_Stager(file, extents, framework, tally))
        threading.Thread(target=finish, args=(backlog, _unfinished.get(file.path)), name="gpufs-save", daemon=False).start()
    _unfinished[file.path] = future
    future.add_done_callback(lambda _: _unfinished.get(file.path) is future and _unfinished.pop(file.path))
    return future
