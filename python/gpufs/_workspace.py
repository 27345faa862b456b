"""Encodes and decodes chunks on the caller's GPU.

A chunk's plain bytes lie in a workspace, in the order of the file. Its payloads, and the protocol's entries that describe
them, lie in a slot on the host. Each workspace has a stream, which orders its uses. So a lane holds a workspace only while
it queues work, and then waits for an event.
"""

import collections
import contextlib
import functools
import os
import queue
import re
from collections.abc import Iterator, Sequence

import numpy as np

from gpufs import _kernels, _protocol
from gpufs._cuda import Gpu, Stream
from gpufs._extents import MAX_BLOCK_BYTES, Chunk, Framework, Memory, round_up
from gpufs._kernels import ALL_ZEROS, DONE, JOB, NOT_SMALLER, Kernel
from gpufs._lanes import Slot
from gpufs._protocol import ENTRY, PAYLOADS_AT, Reply

# With this many, the GPU copies for some chunks while it computes for others.
WORKSPACES = 3
# Concurrent transfers on one GPU share this much. Each gets one workspace in any case, so none waits for another.
_BUDGET_BYTES = 361 << 20
# Scratch memory limits a kernel's number of thread blocks. Of the decoders, only that of LZ4 needs any.
_ENCODING_SCRATCH_BYTES = 24 << 20
_DECODING_SCRATCH_BYTES = 8 << 20

_DECODING_KERNELS = ("check_stored", "join", "check_plain")
_ENCODING_KERNELS = ("sum_plain", "pack_all", "join", "verify")

_bytes_in_use = collections.Counter[Gpu]()
os.register_at_fork(after_in_child=_bytes_in_use.clear)


def _offset_of(table: np.dtype[np.void], field: str) -> int:
    assert table.fields is not None
    return table.fields[field][1]


class _Column:
    """One field of a table, as a slice of the table's bytes or words.

    Loads are limited by Python's global lock. NumPy would release it for each column, and take long to get it back.
    """

    def __init__(self, table: np.dtype[np.void], field: str) -> None:
        kind, offset = table[field], _offset_of(table, field)
        self._in_words = kind.itemsize == 4
        self._slice = slice(offset // kind.itemsize, None, table.itemsize // kind.itemsize)

    def of(self, table: memoryview) -> memoryview:
        return (table.cast("I") if self._in_words else table)[self._slice]


_ENTRY_TO_JOB = [
    (_Column(ENTRY, field), _Column(JOB, {"at": "stored_at", "filter": "planes"}.get(field, field)))
    for field in ("at", "stored_length", "plain_length", "stored_sum", "plain_sum", "codec", "filter")
]
_KIND, _CODEC = _Column(ENTRY, "kind"), _Column(ENTRY, "codec")
_STATUS_BYTE = slice(_offset_of(JOB, "status"), None, JOB.itemsize)
# A block that the daemon did not give starts as damaged.
_STATUS_OF_KIND = bytes({_protocol.STORED: DONE, _protocol.HOLE: ALL_ZEROS}.get(k, _kernels.DAMAGED) for k in range(256))
_FAILURES = re.compile(b"[^%c%c]+" % (DONE, ALL_ZEROS))


@functools.cache
def _blank_jobs(block_size: int) -> memoryview:
    """Returns the kernels' job counter, in the place of one job, and then jobs that have only their place in a chunk."""
    jobs = np.zeros(_protocol.MAX_BLOCKS + 2, JOB)
    jobs["plain_at"][1:] = np.arange(_protocol.MAX_BLOCKS + 1) * block_size
    return memoryview(jobs.tobytes())


def _jobs_in(slot: Slot, count: int) -> memoryview:
    return slot.jobs[JOB.itemsize : (count + 1) * JOB.itemsize]


class _Layout:
    """The offsets in a workspace, which starts with the job counter and the jobs."""

    def __init__(self, chunk_bytes: int, block_size: int, *, encoding: bool) -> None:
        buffer = chunk_bytes + _kernels.READ_SLACK
        self.plain = round_up((chunk_bytes // block_size + 2) * JOB.itemsize, 256)
        self.stored = self.plain + buffer
        self.work = self.stored + buffer
        self.scratch = self.work + (buffer if encoding else 0)
        self.scratch_bytes = _ENCODING_SCRATCH_BYTES if encoding else _DECODING_SCRATCH_BYTES
        self.size = self.scratch + self.scratch_bytes


class Workspace:
    """Device memory for one chunk, and a stream. The chunk's plain bytes are at the address `plain`."""

    def __init__(self, gpu: Gpu, stream: Stream, memory: Memory, layout: _Layout, file: Reply) -> None:
        address = memory.address
        self.stream = stream
        self.plain = address + layout.plain
        self._gpu, self._memory, self._file, self._scratch_bytes = gpu, memory, file, layout.scratch_bytes
        self._ticket, self._jobs = address, address + JOB.itemsize
        self._stored, self._work, self._scratch = address + layout.stored, address + layout.work, address + layout.scratch
        self._count = 0

    def encode(self, slot: Slot, length: int) -> int | None:
        """Compresses the plain bytes, decodes the result and compares it, and then queues its copy to the slot.

        Returns the size of the payloads, or None if the comparison failed.
        """
        file = self._file
        jobs = np.frombuffer(self._new_jobs(slot, round_up(length, file.block_size) // file.block_size), JOB)
        jobs["plain_length"] = np.minimum(length - jobs["plain_at"], file.block_size)
        jobs["codec"], jobs["level"], jobs["may_split"] = file.codec, file.level, file.may_filter
        jobs["status"] = DONE if file.codec else NOT_SMALLER
        self._send_jobs(slot)
        self._start("sum_plain")
        if file.codec:
            self._start(_kernels.encoder(self._gpu, file.codec), stored=self._work)
        self._start("pack_all", scratch=self._work)
        if file.codec:
            self._start(_kernels.decoder(self._gpu, file.codec), plain=self._work)
            self._start("join", plain=self._work)
            self._start("verify", scratch=self._work)
        self._fetch_jobs(slot)
        self.stream.record().wait()

        compressed, holes = jobs["status"] == DONE, jobs["status"] == ALL_ZEROS
        plain = jobs["status"] == NOT_SMALLER
        sizes = np.where(plain, jobs["plain_length"], jobs["stored_length"])
        size = int(jobs["stored_at"][-1]) + int(sizes[-1])
        if not (compressed | holes | plain).all() or size > round_up(length, 16):
            return None
        if size:
            self.stream.copy(slot.payloads_address, self._stored, size)
        entries = np.frombuffer(slot.entries, ENTRY, len(jobs))
        entries["at"], entries["stored_length"] = jobs["stored_at"] + PAYLOADS_AT, sizes
        entries["plain_length"], entries["plain_sum"] = jobs["plain_length"], jobs["plain_sum"]
        # kernels/cuda/verify.cuh explains the planes in the checksum.
        entries["stored_sum"] = np.where(plain, jobs["plain_sum"], jobs["stored_sum"] ^ jobs["planes"])
        entries["codec"], entries["filter"] = jobs["codec"] * compressed, jobs["planes"]
        entries["kind"], entries["zero"] = _protocol.STORED, 0
        entries[holes] = (0, 0, 0, 0, 0, 0, 0, _protocol.HOLE, 0)
        return size

    def decode(self, slot: Slot, count: int, size: int) -> None:
        """Queues the decoding and checking of the slot's blocks. Afterwards, `missing_runs` has the result."""
        entries, jobs = slot.entries[: count * ENTRY.itemsize], self._new_jobs(slot, count)
        for source, target in _ENTRY_TO_JOB:
            target.of(jobs)[:] = source.of(entries)
        jobs[_STATUS_BYTE] = _KIND.of(entries).tobytes().translate(_STATUS_OF_KIND)
        if size:
            self.stream.copy(self._stored, slot.payloads_address, size)
        self._send_jobs(slot)
        # An entry counts its payload's place from the start of the slot.
        stored = self._stored - PAYLOADS_AT
        self._start("check_stored", stored=stored)
        codecs = _CODEC.of(entries).tobytes()
        for codec in _kernels.CODEC_NAMES:
            if codec in codecs:
                self._start(_kernels.decoder(self._gpu, codec), stored=stored)
        self._start("join")
        self._start("check_plain")
        self._fetch_jobs(slot)

    def _new_jobs(self, slot: Slot, count: int) -> memoryview:
        self._count = count
        # check_plain needs one entry after the last job.
        length = (count + 2) * JOB.itemsize
        slot.jobs[:length] = _blank_jobs(self._file.block_size)[:length]
        return _jobs_in(slot, count)

    def _send_jobs(self, slot: Slot) -> None:
        self.stream.copy(self._ticket, slot.jobs_address, (self._count + 2) * JOB.itemsize)

    def _fetch_jobs(self, slot: Slot) -> None:
        self.stream.copy(slot.jobs_address + JOB.itemsize, self._jobs, self._count * JOB.itemsize)

    def _start(self, which: Kernel | str, plain: int = 0, stored: int = 0, scratch: int = 0) -> None:
        kernel = _kernels.kernel(self._gpu, which) if isinstance(which, str) else which
        blocks = min(self._count, self._scratch_bytes // max(kernel.scratch_bytes, 1))
        memory = [plain or self.plain, stored or self._stored, scratch or self._scratch]
        kernel.start(self.stream, blocks, [self._jobs, self._count, *memory, self._ticket])


def missing_runs(slot: Slot, count: int) -> list[range]:
    """Returns the positions of the blocks that the daemon did not give, or that failed a check."""
    statuses = _jobs_in(slot, count)[_STATUS_BYTE].tobytes()
    return [range(*run.span()) for run in _FAILURES.finditer(statuses)]


class Workspaces:
    """The device memory of one transfer on one GPU, until `cleanup` is closed.

    Making it raises CudaError if the GPU has no room or cannot run the kernels.
    """

    def __init__(
        self,
        gpu: Gpu,
        framework: Framework,
        file: Reply,
        chunks: Sequence[Chunk],
        cleanup: contextlib.ExitStack,
        *,
        encoding: bool,
    ) -> None:
        for name in _ENCODING_KERNELS if encoding else _DECODING_KERNELS:
            _kernels.kernel(gpu, name)
        if file.codec in _kernels.CODEC_NAMES:
            _kernels.decoder(gpu, file.codec)
            if encoding:
                _kernels.encoder(gpu, file.codec)
        elif file.codec and encoding:
            raise _protocol.UnavailableError(f"the file is set to codec {file.codec}; upgrade the Python package")
        self.block_size, self._gpu = file.block_size, gpu
        chunk_bytes = round_up(max(chunk.length for chunk in chunks), MAX_BLOCK_BYTES)
        layout = _Layout(chunk_bytes, file.block_size, encoding=encoding)
        count = max(min(WORKSPACES, len(chunks), (_BUDGET_BYTES - _bytes_in_use[gpu]) // layout.size), 1)
        _bytes_in_use[gpu] += count * layout.size
        cleanup.callback(_bytes_in_use.subtract, {gpu: count * layout.size})
        memories = [framework.allocate(gpu.index, layout.size) for _ in range(count)]
        self._idle = queue.SimpleQueue[Workspace]()
        for memory in memories:
            self._idle.put(Workspace(gpu, cleanup.enter_context(gpu.stream()), memory, layout, file))

    @contextlib.contextmanager
    def take(self) -> Iterator[Workspace]:
        """Lends a workspace. The work that the caller has queued is complete when the block ends, however it does."""
        with self._gpu:
            workspace = self._idle.get()
            try:
                yield workspace
            finally:
                try:
                    done = workspace.stream.record()
                finally:
                    self._idle.put(workspace)
                done.wait()
