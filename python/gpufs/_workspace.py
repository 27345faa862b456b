"""Encodes and decodes chunks on the caller's GPU.

A chunk's plain bytes lie in a workspace, in the order of the file. Its payloads, and the protocol's entries that describe
them, lie in a slot on the host.
"""

import contextlib
import queue
from collections.abc import Iterator, Sequence

import numpy as np
import numpy.typing as npt

from gpufs import _kernels, _protocol
from gpufs._cuda import Gpu, Stream
from gpufs._extents import MAX_BLOCK_BYTES, Chunk, Framework, round_up
from gpufs._kernels import ALL_ZEROS, DONE, JOB, NOT_SMALLER, Kernel
from gpufs._lanes import Slot
from gpufs._protocol import PAYLOADS_AT, Reply

# With this many, the GPU copies for some chunks while it computes for others.
_DECODING_WORKSPACES, _ENCODING_WORKSPACES = 4, 3
# Scratch memory limits a kernel's number of thread blocks. Of the decoders, only that of LZ4 needs any.
_ENCODING_SCRATCH_BYTES = 24 << 20
_DECODING_SCRATCH_BYTES = 8 << 20

_DECODING_KERNELS = ("check_stored", "join", "check_plain")
_ENCODING_KERNELS = ("sum_plain", "pack_all", "join", "verify")


class _Layout:
    """The offsets in a workspace. It starts with the kernels' job counter, in the place of one job, and then the jobs."""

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

    def __init__(self, gpu: Gpu, stream: Stream, address: int, layout: _Layout, file: Reply) -> None:
        self.stream = stream
        self.plain = address + layout.plain
        self._gpu, self._file, self._scratch_bytes = gpu, file, layout.scratch_bytes
        self._ticket, self._jobs = address, address + JOB.itemsize
        self._stored, self._work, self._scratch = address + layout.stored, address + layout.work, address + layout.scratch
        self._count = 0

    def encode(self, slot: Slot, length: int) -> int | None:
        """Compresses the plain bytes, decodes the result and compares it, and then queues its copy to the slot.

        Returns the size of the payloads, or None if the comparison failed.
        """
        file = self._file
        jobs = self._new_jobs(slot, round_up(length, file.block_size) // file.block_size)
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
        self.stream.wait()

        compressed, holes = jobs["status"] == DONE, jobs["status"] == ALL_ZEROS
        plain = jobs["status"] == NOT_SMALLER
        sizes = np.where(plain, jobs["plain_length"], jobs["stored_length"])
        size = int(jobs["stored_at"][-1]) + int(sizes[-1])
        if not (compressed | holes | plain).all() or size > round_up(length, 16):
            return None
        if size:
            self.stream.copy(slot.payloads_address, self._stored, size)
        entries = slot.entries[: len(jobs)]
        entries["at"], entries["stored_length"] = jobs["stored_at"] + PAYLOADS_AT, sizes
        entries["plain_length"], entries["plain_sum"] = jobs["plain_length"], jobs["plain_sum"]
        # kernels/cuda/verify.cuh explains the planes in the checksum.
        entries["stored_sum"] = np.where(plain, jobs["plain_sum"], jobs["stored_sum"] ^ jobs["planes"])
        entries["codec"], entries["filter"] = jobs["codec"] * compressed, jobs["planes"]
        entries["kind"], entries["zero"] = _protocol.STORED, 0
        entries[holes] = (0, 0, 0, 0, 0, 0, 0, _protocol.HOLE, 0)
        return size

    def decode(self, slot: Slot, count: int, size: int) -> None:
        """Queues the decoding and checking of the slot's blocks. Afterwards, `missing_blocks` has the result."""
        entries, jobs = slot.entries[:count], self._new_jobs(slot, count)
        for field in ("plain_length", "stored_length", "plain_sum", "stored_sum", "codec"):
            jobs[field] = entries[field]
        jobs["stored_at"], jobs["planes"] = entries["at"] - PAYLOADS_AT, entries["filter"]
        jobs["status"] = np.where(entries["kind"] == _protocol.STORED, DONE, ALL_ZEROS)
        if size:
            self.stream.copy(self._stored, slot.payloads_address, size)
        self._send_jobs(slot)
        self._start("check_stored")
        for codec in _kernels.CODEC_NAMES.keys() & set(entries["codec"].tobytes()):
            self._start(_kernels.decoder(self._gpu, codec))
        self._start("join")
        self._start("check_plain")
        self._fetch_jobs(slot)

    def _new_jobs(self, slot: Slot, count: int) -> npt.NDArray[np.void]:
        self._count = count
        slot.jobs[: count + 2].view(np.uint8).fill(0)
        # check_plain needs one entry after the last job.
        slot.jobs["plain_at"][1 : count + 2] = np.arange(0, (count + 1) * self._file.block_size, self._file.block_size)
        return slot.jobs[1 : count + 1]

    def _send_jobs(self, slot: Slot) -> None:
        self.stream.copy(self._ticket, slot.jobs_address, (self._count + 2) * JOB.itemsize)

    def _fetch_jobs(self, slot: Slot) -> None:
        self.stream.copy(slot.jobs_address + JOB.itemsize, self._jobs, self._count * JOB.itemsize)

    def _start(self, which: Kernel | str, plain: int = 0, stored: int = 0, scratch: int = 0) -> None:
        kernel = _kernels.kernel(self._gpu, which) if isinstance(which, str) else which
        blocks = min(self._count, self._scratch_bytes // max(kernel.scratch_bytes, 1))
        memory = [plain or self.plain, stored or self._stored, scratch or self._scratch]
        kernel.start(self.stream, blocks, [self._jobs, self._count, *memory, self._ticket])


def missing_blocks(slot: Slot, count: int) -> npt.NDArray[np.intp]:
    """Returns the positions of the blocks that the daemon did not give, or that failed a check."""
    return np.flatnonzero((slot.jobs["status"][1 : count + 1] != DONE) & (slot.entries["kind"][:count] != _protocol.HOLE))


class Workspaces:
    """The device memory of one transfer. Making it raises CudaError if the GPU has no room or cannot run the kernels."""

    def __init__(self, gpu: Gpu, framework: Framework, file: Reply, chunks: Sequence[Chunk], *, encoding: bool) -> None:
        for name in _ENCODING_KERNELS if encoding else _DECODING_KERNELS:
            _kernels.kernel(gpu, name)
        if file.codec in _kernels.CODEC_NAMES:
            _kernels.decoder(gpu, file.codec)
            if encoding:
                _kernels.encoder(gpu, file.codec)
        elif file.codec and encoding:
            raise _protocol.UnavailableError(f"the file is set to codec {file.codec}; upgrade the Python package")
        self.file, self._gpu = file, gpu
        chunk_bytes = round_up(max(chunk.length for chunk in chunks), MAX_BLOCK_BYTES)
        self._layout = layout = _Layout(chunk_bytes, file.block_size, encoding=encoding)
        count = min(_ENCODING_WORKSPACES if encoding else _DECODING_WORKSPACES, len(chunks))
        self._memory = [framework.allocate(gpu.index, layout.size) for _ in range(count)]
        self._idle = queue.SimpleQueue[int]()
        for memory in self._memory:
            self._idle.put(memory.address)

    @contextlib.contextmanager
    def take(self) -> Iterator[Workspace]:
        """Lends a workspace. The work on its stream is complete when the block ends."""
        address = self._idle.get()
        try:
            with self._gpu.stream() as stream:
                yield Workspace(self._gpu, stream, address, self._layout, self.file)
        finally:
            self._idle.put(address)
