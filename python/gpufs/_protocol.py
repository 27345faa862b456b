"""The client's side of the ioctl that moves blocks as they are stored. docs/transfer-protocol.md specifies it."""

import errno
import fcntl
import struct
from typing import NamedTuple

import numpy as np

from gpufs._mounts import is_gpufs

VERSION = 1
MEMORY_NAME = "gpufs-transfer"
MAX_BLOCKS = 8192
PAYLOADS_AT = 256 << 10

ENTRY = np.dtype(
    [(name, "<u4") for name in ("at", "stored_length", "plain_length", "stored_sum", "plain_sum")]
    + [(name, "u1") for name in ("codec", "filter", "kind", "zero")]
)
STORED, HOLE, NOT_GIVEN = range(3)  # the kinds of an entry
DESCRIBE, READ, WRITE = 1, 2, 3

_IOCTL = 0xC040B947
_REQUEST = struct.Struct("<IIiIQ40x")
_REPLY = struct.Struct("<24xQIIBBB21x")

_ELSEWHERE = "the file is not on a gpufs mount"
_REFUSALS = {
    errno.EPROTONOSUPPORT: f"the mount's daemon does not speak version {VERSION} of the transfer protocol; upgrade both",
    errno.EREMOTE: "the mount's daemon cannot reach this process's memory: it must run as root or as the same user, "
    "and in the same PID namespace or an outer one",
}


class Reply(NamedTuple):
    file_size: int
    block_size: int
    used: int
    codec: int
    level: int
    may_filter: int


class UnavailableError(Exception):
    """A direct transfer is not possible. The message says why."""


def request(descriptor: int, operation: int, memory: int, first: int = 0, count: int = 1) -> Reply:
    message = bytearray(_REQUEST.pack(VERSION, operation, memory, count, first))
    fcntl.ioctl(descriptor, _IOCTL, message)
    return Reply(*_REPLY.unpack(message))


def describe(descriptor: int, memory: int) -> Reply:
    """Returns the file's block size and compression setting, or raises UnavailableError."""
    try:
        reply = request(descriptor, DESCRIBE, memory)
    except OSError as error:
        if error.errno in _REFUSALS:
            raise UnavailableError(_REFUSALS[error.errno]) from error
        if not is_gpufs(descriptor):
            raise UnavailableError(_ELSEWHERE) from error
        raise UnavailableError(f"the mount's daemon refuses direct transfers ({error.strerror}); upgrade gpufs") from error
    if not reply.block_size:
        raise UnavailableError(_ELSEWHERE)
    return reply
