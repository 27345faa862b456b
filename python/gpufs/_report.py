"""Tells a caller which way its bytes took."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator


@dataclasses.dataclass(frozen=True)
class Transfer:
    """What one save or load did."""

    direct: bool
    """True if the call compressed or decoded on the caller's GPU, and false if it took the ordinary way."""
    reason: str
    """Why the transfer was not direct. It is empty for a direct one."""
    bytes: int
    """The uncompressed size of what was moved."""
    stored_bytes: int
    """How many bytes were exchanged with the filesystem. On the ordinary way, that equals `bytes`."""
    deltas: int = 0
    """How many blocks the caller's GPU encoded or decoded as deltas."""
    delta_reason: str = ""
    """Why a save with a base made no deltas, or why a load left some deltas to the daemon. Otherwise it is empty."""


class Tally:
    """Adds up the parts of one call. It is safe for concurrent use."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._bytes = self._stored_bytes = self._deltas = 0
        self._direct = False
        self._reason = self._delta_reason = ""
        self.has_base = False

    def add(self, plain_bytes: int, stored_bytes: int, *, direct: bool, deltas: int = 0) -> None:
        with self._lock:
            self._deltas += deltas
            self._bytes += plain_bytes
            self._stored_bytes += stored_bytes
            self._direct |= direct

    def start_over(self, delta_reason: str) -> None:
        """Forgets the counts of a save that is tried again without its base."""
        self._bytes = self._stored_bytes = self._deltas = 0
        self._delta_reason = delta_reason

    def explain(self, reason: str) -> None:
        """Says why some bytes took the ordinary way. The first reason is kept."""
        self._reason = self._reason or reason

    def explain_deltas(self, reason: str) -> None:
        """Says why some blocks were not moved as deltas. The first reason is kept."""
        self._delta_reason = self._delta_reason or reason

    def result(self) -> Transfer:
        reason = self._reason or ("" if self._direct else "no data is on an NVIDIA GPU")
        delta_reason = self._delta_reason
        if self.has_base:
            delta_reason = "" if self._deltas else delta_reason or reason or "no block was smaller as a delta than alone"
        return Transfer(not reason, reason, self._bytes, self._stored_bytes, self._deltas, delta_reason)


class _Latest(threading.local):
    transfer: Transfer | None = None


_latest = _Latest()


@contextlib.contextmanager
def reporting() -> Iterator[Tally]:
    """Surrounds a public call, and makes its tally the thread's latest transfer if the call succeeds."""
    _latest.transfer = None
    tally = Tally()
    yield tally
    _latest.transfer = tally.result()


def last_transfer() -> Transfer | None:
    """Returns what the calling thread's latest save or load did, or None if there was none or it failed.

    Example:
        gpufs.torch.save_file(tensors, "model.safetensors")
        if not gpufs.last_transfer().direct:
            print(gpufs.last_transfer().reason)
    """
    return _latest.transfer
