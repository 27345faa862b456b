"""The few calls of the CUDA driver that transfers need.

They go through ctypes, so that the package works beside any version of CUDA that a framework brings. Nothing is loaded
until some data is on a GPU. All work runs in the GPU's primary context, which PyTorch, CuPy and JAX use too.
"""

import contextlib
import ctypes
import functools
import os
import struct
from collections.abc import Callable, Iterator
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p

LIBRARY = "libcuda.so.1"

LEGACY_STREAM = 1
_MULTIPROCESSORS, _MAX_SHARED_MEMORY = 16, 97  # attributes of a device
_MAX_DYNAMIC_SHARED_BYTES = 8  # an attribute of a function
_NON_BLOCKING = _PORTABLE = 1
_SLEEPING_AND_UNTIMED = 3  # the flags of an event whose waiters leave their cores to the daemon

_Handle = c_uint64
_SIGNATURES: dict[str, list[type]] = {
    "cuInit": [c_uint],
    "cuGetErrorString": [c_int, POINTER(c_char_p)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetAttribute": [POINTER(c_int), c_int, c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(_Handle), c_int],
    "cuCtxPushCurrent_v2": [_Handle],
    "cuCtxPopCurrent_v2": [POINTER(_Handle)],
    "cuModuleLoadData": [POINTER(_Handle), c_char_p],
    "cuModuleGetFunction": [POINTER(_Handle), _Handle, c_char_p],
    "cuFuncSetAttribute": [_Handle, c_int, c_int],
    "cuOccupancyMaxActiveBlocksPerMultiprocessor": [POINTER(c_int), _Handle, c_int, c_size_t],
    "cuLaunchKernel": [_Handle, *[c_uint] * 7, _Handle, c_void_p, c_void_p],
    "cuMemAlloc_v2": [POINTER(_Handle), c_size_t],
    "cuMemFree_v2": [_Handle],
    "cuMemHostRegister_v2": [c_void_p, c_size_t, c_uint],
    "cuMemcpyAsync": [_Handle, _Handle, c_size_t, _Handle],
    "cuStreamCreate": [POINTER(_Handle), c_uint],
    "cuEventCreate": [POINTER(_Handle), c_uint],
    "cuEventRecord": [_Handle, _Handle],
    "cuEventSynchronize": [_Handle],
}
# These only queue work. They keep Python's global lock, since passing it among the lanes takes longer than they do.
_BRIEF = ("cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2", "cuLaunchKernel", "cuMemcpyAsync", "cuEventRecord")


class CudaError(RuntimeError):
    """The GPU, or its driver, cannot do what was asked."""


@functools.cache
def _driver() -> dict[str, Callable[..., int]]:
    try:
        releasing, keeping = ctypes.CDLL(LIBRARY), ctypes.PyDLL(LIBRARY)
    except OSError as error:
        raise CudaError(f"the NVIDIA driver cannot be loaded: {error}") from error
    functions: dict[str, Callable[..., int]] = {}
    for name, argument_types in _SIGNATURES.items():
        functions[name] = function = (keeping if name in _BRIEF else releasing)[name]
        function.argtypes = argument_types
    return functions


def _call(name: str, *arguments: object) -> None:
    if status := _driver()[name](*arguments):
        text = c_char_p(b"unknown error")
        _driver()["cuGetErrorString"](status, byref(text))
        raise CudaError(f"{name} failed with CUDA error {status}: {(text.value or b'').decode()}")


def _new_handle(name: str, *arguments: object) -> int:
    handle = _Handle()
    _call(name, byref(handle), *arguments)
    return handle.value


def _ask_number(name: str, *arguments: object) -> int:
    number = c_int()
    _call(name, byref(number), *arguments)
    return number.value


class Event:
    """A point in a stream, to be waited for once."""

    def __init__(self, handle: int, idle: list[int]) -> None:
        self._handle, self._idle = handle, idle

    def wait(self) -> None:
        _call("cuEventSynchronize", self._handle)
        self._idle.append(self._handle)


class Stream:
    """A CUDA stream, for one thread at a time. Its GPU must be current."""

    def __init__(self, handle: int) -> None:
        self._handle = handle
        self._idle_events: list[int] = []
        self._arguments = (c_uint64 * 6)()
        first = ctypes.addressof(self._arguments)
        self._argument_addresses = (c_void_p * 6)(*range(first, first + 48, 8))

    def copy(self, to: int, source: int, length: int) -> None:
        """Queues a copy between any two kinds of memory."""
        _call("cuMemcpyAsync", to, source, length, self._handle)

    def launch(self, function: int, blocks: int, threads: int, shared_bytes: int, arguments: list[int]) -> None:
        struct.pack_into("6Q", self._arguments, 0, *arguments)
        shape = (blocks, 1, 1, threads, 1, 1, shared_bytes)
        _call("cuLaunchKernel", function, *shape, self._handle, self._argument_addresses, None)

    def record(self) -> Event:
        """Returns an event that happens once the work that is queued now is complete."""
        try:
            event = self._idle_events.pop()
        except IndexError:
            event = _new_handle("cuEventCreate", _SLEEPING_AND_UNTIMED)
        _call("cuEventRecord", event, self._handle)
        return Event(event, self._idle_events)


class Gpu:
    """One GPU. `with gpu:` makes it current for the thread, as every method but `stream` requires."""

    def __init__(self, index: int) -> None:
        _call("cuInit", 0)
        device = _ask_number("cuDeviceGet", index)
        self.index = index
        self.multiprocessors = _ask_number("cuDeviceGetAttribute", _MULTIPROCESSORS, device)
        self.max_shared_bytes = _ask_number("cuDeviceGetAttribute", _MAX_SHARED_MEMORY, device)
        self._context = _new_handle("cuDevicePrimaryCtxRetain", device)
        self._idle_streams: list[Stream] = []
        self.legacy_stream = Stream(LEGACY_STREAM)

    def __enter__(self) -> None:
        _call("cuCtxPushCurrent_v2", self._context)

    def __exit__(self, *_: object) -> None:
        _new_handle("cuCtxPopCurrent_v2")

    @contextlib.contextmanager
    def stream(self) -> Iterator[Stream]:
        """Makes the GPU current and lends a stream. The work queued on it has ended when the block ends, however it does."""
        with self:
            try:
                stream = self._idle_streams.pop()
            except IndexError:
                stream = Stream(_new_handle("cuStreamCreate", _NON_BLOCKING))
            try:
                yield stream
            finally:
                stream.record().wait()
                self._idle_streams.append(stream)

    def load(self, ptx: bytes, name: str) -> int:
        return _new_handle("cuModuleGetFunction", _new_handle("cuModuleLoadData", ptx), name.encode())

    def resident_blocks(self, function: int, threads: int, shared_bytes: int) -> int:
        """Allows a function its shared memory, and returns how many of its thread blocks the GPU holds at once."""
        _call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes)
        each = _ask_number("cuOccupancyMaxActiveBlocksPerMultiprocessor", function, threads, shared_bytes)
        return each * self.multiprocessors

    def allocate(self, length: int) -> int:
        return _new_handle("cuMemAlloc_v2", length)

    def free(self, address: int) -> None:
        _call("cuMemFree_v2", address)

    def pin(self, address: int, length: int) -> None:
        """Page-locks host memory for all GPUs, until the process ends."""
        _call("cuMemHostRegister_v2", address, length, _PORTABLE)


gpu_at = functools.cache(Gpu)
os.register_at_fork(after_in_child=gpu_at.cache_clear)
