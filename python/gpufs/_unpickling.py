"""Loads a torch.save file through torch.load, but moves the data of its storages itself.

torch.load does all the unpickling, so `weights_only` and `map_location` mean exactly what they mean there. It reads from a
file object that leaves each storage's memory untouched, and notes its address. torch.load then offers that storage to the
registered deserializers, and ours replaces it with one on the right device.
"""

import ctypes
import dataclasses
import pickletools
import re
import threading
from collections.abc import Callable, Iterator, Mapping

import torch

from gpufs import _lanes, _tensors, _zip
from gpufs._errors import DamagedError, FormatError
from gpufs._loading import InputFile
from gpufs._report import Tally

# Unpickling these reads no tensor's data. If a pickle names nothing else, its storages on GPUs are filled at the end.
_INERT = re.compile(
    r"collections (OrderedDict|defaultdict|Counter)|_codecs encode|(__builtin__|builtins) (set|dict|list)"
    r"|torch (\w+Storage|device|(b?float|u?int|complex)\d\w*|bool)|torch\.storage UntypedStorage"
    r"|torch\._utils _rebuild_(tensor_v[23]|parameter)|numpy (dtype|ndarray)|numpy\._?core\.multiarray (_reconstruct|scalar)"
)
_OTHER_IMPORTS = frozenset(("STACK_GLOBAL", "INST", "EXT1", "EXT2", "EXT4"))
# A longer pickle costs more to scan than filling the storages one by one does.
_MAX_PICKLE_BYTES_PER_STORAGE = 2000
_HEADER_OF_NOTHING = _zip.LOCAL_HEADER.pack(_zip.SIGNATURE, 0, 0)


def _is_inert(pickled: bytes) -> bool:
    return not any(
        opcode.name in _OTHER_IMPORTS or (opcode.name == "GLOBAL" and not _INERT.fullmatch(str(argument)))
        for opcode, argument, _ in pickletools.genops(pickled)
    )


@dataclasses.dataclass(frozen=True)
class _Record:
    name: str
    offset: int
    length: int


class Unpickling(_zip.Window):
    """One load, and the file object that torch.load reads. Making it raises one of _zip.MALFORMED for an unusual file."""

    def __init__(self, file: InputFile, tally: Tally) -> None:
        headers: dict[int, bytes] = {}

        def read_frame(offset: int, length: int) -> bytes:
            header = headers.get(offset, b"")
            return header if len(header) == length else file.read(offset, length)

        super().__init__(read_frame, file.size)
        self._file, self._tally = file, tally
        archive = _zip.Archive(file.read, file.size)
        worth_scanning = archive.records["data.pkl"].file_size <= _MAX_PICKLE_BYTES_PER_STORAGE * len(archive.storages)
        self._deferring = worth_scanning and _is_inert(archive.read("data.pkl"))
        self._records: dict[int, _Record] = {}
        self._unreadable: set[str] = set()

        def locate(name: str) -> None:
            try:
                header = archive.local_header(name)
            except DamagedError:
                # The load goes on, to find out which tensor this is.
                header = _HEADER_OF_NOTHING
                self._unreadable.add(name)
            record = _Record(name, archive.data_offset(name, header), archive.storages[name].file_size)
            if record.offset + record.length > file.size:
                raise ValueError(f"the record {name} is cut short")
            headers[archive.storages[name].header_offset] = header
            self._records[record.offset] = record

        _lanes.run(locate, archive.storages)
        self._skipped: dict[int, _Record] = {}  # by the address of the memory that was left untouched
        self._storages: dict[str, torch.UntypedStorage] = {}
        self._deferred: list[_Record] = []
        self._failure: BaseException | None = None

    def readinto(self, buffer: memoryview, /) -> int:  # type: ignore[override]
        record = self._records.get(self.tell())
        if record and record.length == len(buffer) > 0 and _active.unpickling is self:
            self._skipped[ctypes.addressof(ctypes.c_char.from_buffer(buffer))] = record
            self.seek(record.offset + record.length)
            return record.length
        try:
            return super().readinto(buffer)
        except BaseException as error:
            # PyTorch's reader cannot pass an exception on, but it fails on a short read.
            self._failure = error
            return 0

    def restore(self, storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage | None:
        record = self._skipped.pop(storage.data_ptr(), None)
        if record is None:
            return None
        if storage.nbytes() != record.length:
            raise FormatError(f"{self._file.name!r} is not a valid checkpoint: {record.name} has the wrong size")
        # This raises PyTorch's own error for a device that does not exist.
        device = torch.serialization.default_restore_location(torch.UntypedStorage(0), location).device
        on_gpu = _tensors.gpu_of(device) is not None
        if on_gpu:
            # Zeros, because a crafted pickle could look at the memory before it is filled.
            storage = torch.zeros(record.length, dtype=torch.uint8, device=device).untyped_storage()
        self._storages[record.name] = storage
        if record.name in self._unreadable:
            self._failure = self._failure or DamagedError(self._file.name, record.name)
        if on_gpu and self._deferring:
            self._deferred.append(record)
        else:
            self._fill([record])
            if self._failure:
                torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).zero_()
        return storage if on_gpu else None

    def _fill(self, records: list[_Record]) -> None:
        extents = [_tensors.storage_extent(record.name, record.offset, self._storages[record.name]) for record in records]
        for record, extent in zip(records, extents, strict=True):
            # A tensor that does not fit a storage on a GPU makes PyTorch enlarge the storage.
            if extent.length != record.length:
                raise FormatError(f"{self._file.name!r} is not a valid checkpoint: a tensor is larger than {record.name}")
        try:
            if self._failure is None:
                self._file.load(extents, _tensors.TORCH, self._tally)
        except DamagedError as error:
            self._failure = error

    def run(self, load: Callable[["Unpickling"], object]) -> object:
        """Calls `load`, which must pass its argument to torch.load, and returns the result once it has all its data."""
        outer, _active.unpickling = _active.unpickling, self
        try:
            state = load(self)
        except Exception:
            if self._failure is None:
                raise
            state = None
        finally:
            _active.unpickling = outer
        self._fill(self._deferred)
        if isinstance(self._failure, DamagedError) and self._failure.tensor in self._storages:
            address = self._storages[self._failure.tensor].data_ptr()
            paths = (
                path for path, tensor in _dense_tensors(state, "", set()) if tensor.untyped_storage().data_ptr() == address
            )
            raise DamagedError(self._file.name, next(paths, "") or self._failure.tensor) from self._failure
        if self._failure is not None:
            raise self._failure
        if self._skipped:
            raise FormatError(f"{self._file.name!r} is not a valid checkpoint: its records overlap")
        return state


def _dense_tensors(state: object, path: str, seen: set[int]) -> Iterator[tuple[str, torch.Tensor]]:
    """Gives the tensors in nested state, each with the keys that lead to it."""
    if id(state) in seen:
        return
    seen.add(id(state))
    if isinstance(state, torch.Tensor):
        if _tensors.is_dense(state):
            yield path, state
        return
    children = state if isinstance(state, Mapping) else getattr(state, "__dict__", {})
    for key, child in enumerate(state) if isinstance(state, list | tuple) else children.items():
        yield from _dense_tensors(child, f"{path}.{key}" if path else str(key), seen)


class _Active(threading.local):
    unpickling: Unpickling | None = None


_active = _Active()


def _deserialize(storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage | None:
    return _active.unpickling.restore(storage, location) if _active.unpickling is not None else None


# The lowest number goes first, and PyTorch's own start at 10. Outside our loads, this one declines every storage.
torch.serialization.register_package(-46581, lambda _: None, _deserialize)  # type: ignore[arg-type]
