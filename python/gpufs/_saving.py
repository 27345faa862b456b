"""Writes a whole file from memory: directly where that is possible, and otherwise the ordinary way.

Each chunk is first *staged* in a slot, as payloads or as plain bytes, and then *delivered* to the file. An asynchronous save
returns once all chunks are staged, and keeps in host memory those that it could not deliver meanwhile.
"""

import concurrent.futures
import contextlib
import ctypes
import errno
import functools
import logging
import os
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from gpufs import _atomic, _cuda, _extents, _lanes, _protocol, _spare
from gpufs._atomic import NewFile
from gpufs._borrowing import Base, Lender, NoDeltasError
from gpufs._cuda import CudaError
from gpufs._extents import Chunk, Extent, Framework
from gpufs._lanes import Slot
from gpufs._report import Tally, Transfer
from gpufs._workspace import Workspaces, deltas_in, encoded

# The background of an asynchronous save leaves most cores, and most of Python's time, to the program.
_BACKGROUND_LANES = 4
# Delivering this much during its pause makes up for the memory of the slots. More would prolong the pause.
_EARLY_BYTES = 640 << 20

_log = logging.getLogger("gpufs")


class _Staged(NamedTuple):
    """The contents of a slot: `size` bytes, which are the payloads of `blocks` entries, or plain if that is zero."""

    start: int
    size: int
    blocks: int
    lent: bytes = b""  # the ranges of the base bytes, if any block is a delta


class _Stager:
    """Brings the chunks of one file into slots, until `cleanup` is closed. Each chunk uses the GPU that has most of it."""

    def __init__(
        self,
        file: NewFile,
        extents: Sequence[Extent],
        framework: Framework,
        tally: Tally,
        base: Base | None,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self.chunks = _extents.cut(extents)
        self.size = self.chunks[-1].stop if self.chunks else 0
        self.block_size = 0
        self._name, self._tally = file.name, tally
        self._workspaces: dict[int, Workspaces] = {}
        self._lender: Lender | None = None
        os.ftruncate(file.descriptor, self.size)
        sizes = _extents.bytes_on_each_gpu(extents)
        # Chunks that are all on the host go through a GPU too, if any is in use.
        self._usual_gpu = max(sizes, key=sizes.__getitem__, default=None)
        try:
            if sizes:
                with _lanes.slot() as slot:
                    description = _protocol.describe(file.descriptor, slot.descriptor)
                self.block_size = description.block_size
                try:
                    self._lender = Lender(base, file, description, tally, cleanup) if base else None
                except NoDeltasError as reason:
                    tally.explain_deltas(str(reason))
            for index in sizes:
                self._workspaces[index] = Workspaces(
                    *(_cuda.gpu_at(index), framework, description, self.chunks, cleanup),
                    encoding=True,
                    with_bases=self._lender is not None,
                )
        except (_protocol.UnavailableError, CudaError) as reason:
            tally.explain(str(reason))
        for index in sizes:
            framework.wait(index)

    def stage(self, chunk: Chunk, use: Callable[[_Staged, Slot, contextlib.ExitStack], None]) -> None:
        """Calls `use` with a slot that has the chunk in it, or in turn with each part if its bases are too large.

        The slot is lent until the stack is closed, which happens after the call unless that takes over its contents.
        """
        sizes = _extents.bytes_on_each_gpu(chunk.extents)
        index = max(sizes, key=sizes.__getitem__, default=self._usual_gpu)
        rest = chunk
        while rest.extents:
            with contextlib.ExitStack() as held:
                slot = held.enter_context(_lanes.slot(None if index is None else _cuda.gpu_at(index)))
                workspaces = None if index is None else self._workspaces.get(index)
                loan = self._lender.borrow(rest, slot, workspaces) if self._lender and workspaces else None
                part, rest = rest.split(rest.start + loan.served * self.block_size if loan else rest.stop)
                staged = self._compress(index, part, slot, loan) if index is not None and workspaces else None
                if staged is None:
                    _copy_to_slot(part, part.extents, slot)
                    staged = _Staged(part.start, part.length, 0)
                self._tally.add(part.length, staged.size, direct=staged.blocks > 0, deltas=deltas_in(slot, staged.blocks))
                use(staged, slot, held)

    def _compress(self, gpu: int, chunk: Chunk, slot: Slot, loan: _protocol.Reply | None) -> _Staged | None:
        lent = b""
        with contextlib.ExitStack() as queueing:
            workspace = None
            if loan and loan.lent:
                lent = bytes(slot.payloads[loan.lent_at - _protocol.PAYLOADS_AT :][: loan.lent * _protocol.RANGE_BYTES])
                workspace = queueing.enter_context(self._workspaces[gpu].take())
                if not workspace.decode_loan(slot, loan):
                    self._tally.explain_deltas("the base is damaged, or changed while it was being read")
                    lent = b""
            # What is on another GPU goes through the host, since GPUs cannot always reach each other's memory.
            elsewhere = _copy_to_slot(chunk, [extent for extent in chunk.extents if extent.gpu != gpu], slot)
            workspace = workspace or queueing.enter_context(self._workspaces[gpu].take())
            for at, length in elsewhere:
                workspace.stream.copy(workspace.plain + at, slot.payloads_address + at, length)
            pieces = [piece for extent in chunk.extents if extent.gpu == gpu for piece in chunk.pieces(extent)]
            for at, memory in pieces:
                workspace.stream.copy(workspace.plain + at, memory.address, memory.length)
            workspace.encode(slot, chunk.length, lent)
        count = _extents.round_up(chunk.length, self.block_size) // self.block_size
        size = encoded(slot, count, chunk.length)
        if size is None:
            reason = "the GPU compressed some data wrongly; check it for hardware faults"
            _log.warning("%s. That part of %r is saved the ordinary way.", reason, self._name)
            self._tally.explain(reason)
            return None
        return _Staged(chunk.start, size, count, lent if lent and deltas_in(slot, count) else b"")


def _copy_to_slot(chunk: Chunk, extents: Sequence[Extent], slot: Slot) -> list[tuple[int, int]]:
    """Copies the chunk's part of some extents to their places in the slot, and returns those places and their lengths."""
    places = []
    for extent in extents:
        for at, memory in chunk.pieces(extent):
            if extent.gpu is None:
                ctypes.memmove(slot.payloads_address + at, memory.address, memory.length)
            else:
                with _cuda.gpu_at(extent.gpu).stream() as stream:
                    stream.copy(slot.payloads_address + at, memory.address, memory.length)
            places.append((at, memory.length))
    return places


def _deliver(file: NewFile, block_size: int, staged: _Staged, slot: Slot) -> None:
    if staged.blocks:
        slot.payloads[staged.size : staged.size + len(staged.lent)] = staged.lent
        _protocol.request(
            *(file.descriptor, _protocol.WRITE, slot.descriptor, staged.start // block_size, staged.blocks),
            keys=slot.put_keys(_protocol.key_of(file.holder) if staged.lent else b""),
            ranges=len(staged.lent) // _protocol.RANGE_BYTES,
            ranges_at=_protocol.PAYLOADS_AT + staged.size,
        )
        return
    done = 0
    while done < staged.size:
        done += os.pwrite(file.descriptor, slot.payloads[done : staged.size], staged.start + done)


def publish_in_order(file: NewFile) -> None:
    with file.discarded_on_error():
        _atomic.wait_for_saves(file.path)
    file.publish()


def save(
    path: str | os.PathLike[str], extents: Sequence[Extent], framework: Framework, tally: Tally, base: Base | None = None
) -> None:
    """Replaces a file, atomically and durably. The extents must cover the new file without gaps."""
    try:
        _save_once(path, extents, framework, tally, base)
    except OSError as error:
        # The blocks that a save borrows count towards a quota too, so the file may still fit without them.
        if error.errno != errno.EDQUOT or base is None:
            raise
        tally.start_over("the quota has no room for the base beside the new file")
        _save_once(path, extents, framework, tally, None)


def _save_once(
    path: str | os.PathLike[str], extents: Sequence[Extent], framework: Framework, tally: Tally, base: Base | None
) -> None:
    file = NewFile(path)
    with file.discarded_on_error(), contextlib.ExitStack() as cleanup:
        stager = _Stager(file, extents, framework, tally, base, cleanup)

        def write(staged: _Staged, slot: Slot, _: contextlib.ExitStack) -> None:
            _deliver(file, stager.block_size, staged, slot)

        _lanes.run(functools.partial(stager.stage, use=write), stager.chunks)
    publish_in_order(file)


class _Backlog:
    """The staged chunks of an asynchronous save. It holds nothing of the caller's, and nothing on a GPU."""

    def __init__(self, stager: _Stager, file: NewFile, early: _lanes.Errands) -> None:
        self._block_size, self._early = stager.block_size, early
        self._memory = _spare.take(stager.size)
        self._free = np.frombuffer(self._memory, np.uint8)
        self._lock = threading.Lock()
        self._chunks: list[tuple[_Staged, bytes, npt.NDArray[np.uint8]]] = []
        early_sizes: list[int] = []

        def keep(staged: _Staged, slot: Slot, held: contextlib.ExitStack) -> None:
            deliver = functools.partial(_deliver, file, self._block_size, staged, slot)
            if sum(early_sizes) < _EARLY_BYTES and early.offer(deliver, held):
                early_sizes.append(staged.size)
                return
            with self._lock:
                room, self._free = self._free[: staged.size], self._free[staged.size :]
            ctypes.memmove(room.ctypes.data, slot.payloads_address, staged.size)
            self._chunks.append((staged, bytes(slot.entries[: staged.blocks * _protocol.ENTRY.itemsize]), room))

        _lanes.run(functools.partial(stager.stage, use=keep), stager.chunks)

    def deliver(self, file: NewFile) -> None:
        """Writes the chunks, and gives up their memory."""

        def write(index: int) -> None:
            staged, entries, payloads = self._chunks[index]
            with _lanes.slot() as slot:
                slot.entries[: len(entries)] = entries
                ctypes.memmove(slot.payloads_address, payloads.ctypes.data, staged.size)
                _deliver(file, self._block_size, staged, slot)

        try:
            self._early.finish()
            _lanes.run(write, range(len(self._chunks)), _BACKGROUND_LANES)
        finally:
            _spare.give_back(self._memory)
            del self._chunks, self._free, self._memory


def save_later(
    path: str | os.PathLike[str], extents: Sequence[Extent], framework: Framework, tally: Tally, base: Base | None = None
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

    def forget(_: object) -> None:
        if _atomic.unfinished.get(file.path) is future:
            del _atomic.unfinished[file.path]

    with file.discarded_on_error(), contextlib.ExitStack() as on_error:
        early = _lanes.Errands()
        on_error.callback(early.cancel)
        with contextlib.ExitStack() as cleanup:
            backlog = _Backlog(_Stager(file, extents, framework, tally, base, cleanup), file, early)
        earlier = _atomic.unfinished.get(file.path)
        if threading.main_thread().is_alive():
            threading.Thread(target=finish, args=(backlog, earlier), name="gpufs-save", daemon=False).start()
        else:
            # Python is exiting, and would not wait for a new thread.
            finish(backlog, earlier)
        on_error.pop_all()
    _atomic.unfinished[file.path] = future
    future.add_done_callback(forget)
    return future
