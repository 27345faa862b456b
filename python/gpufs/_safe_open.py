"""Reads the tensors of a safetensors file one by one, or in parts."""

import os
from collections.abc import Sequence
from types import EllipsisType

import torch

from gpufs import _safetensors
from gpufs._loading import InputFile
from gpufs._report import reporting
from gpufs._safetensors import Entry
from gpufs._tensors import TensorLoads

Device = str | int | torch.device
_IndexItem = int | slice | EllipsisType | Sequence[int] | torch.Tensor | None
Index = _IndexItem | tuple[_IndexItem, ...]

_TORCH_NAMES = ("pt", "torch", "pytorch")


class safe_open:  # noqa: N801
    """Opens a safetensors file, and loads its tensors to `device` as they are asked for, like `safetensors.safe_open`.

    Several threads may use it at once. `backend` is accepted, and has no effect.

    Example:
        with gpufs.torch.safe_open("model.safetensors", framework="pt", device="cuda") as file:
            embedding = file.get_tensor("embedding")
            shard = file.get_slice("projection")[:1024]
    """

    def __init__(
        self,
        filename: str | os.PathLike[str],
        framework: str = "pt",
        device: Device | None = "cpu",
        *,
        backend: str = "mmap",
    ) -> None:
        if framework.lower() not in _TORCH_NAMES:
            raise ValueError(f"the framework must be 'pt', not {framework!r}; gpufs.read_into serves other libraries")
        self._device = resolved("cpu" if device is None else device)
        self._gave_slices = False
        self._file: InputFile | None = InputFile(filename)
        try:
            self._header = _safetensors.read_header(self._file)
        except BaseException:
            self._file.close()
            raise

    def __enter__(self) -> "safe_open":
        return self

    def __exit__(self, *_: object) -> None:
        # Slices stay usable. If there are any, the file is closed when the last of them is gone.
        if self._file is not None and not self._gave_slices:
            self._file.close()
        self._file = None

    def keys(self) -> list[str]:
        """Returns the names of the tensors, sorted."""
        return sorted(self._header.entries)

    def offset_keys(self) -> list[str]:
        """Returns the names of the tensors, in the order of the file."""
        return list(self._header.entries)

    def metadata(self) -> dict[str, str] | None:
        """Returns the text that was saved with the tensors."""
        return None if self._header.metadata is None else dict(self._header.metadata)

    def get_tensor(self, name: str) -> torch.Tensor:
        """Loads one tensor."""
        return self._slice(name)[...]

    def get_tensors(self) -> dict[str, torch.Tensor]:
        """Loads all tensors, which is faster than one by one."""
        wanted = {name: (entry, entry.layout()) for name, entry in self._header.entries.items()}
        return _load(self._open_file(), wanted, self._device)

    def get_slice(self, name: str) -> "Slice":
        """Returns an object that loads a part of a tensor when it is indexed."""
        self._gave_slices = True
        return self._slice(name)

    def _slice(self, name: str) -> "Slice":
        if name not in self._header.entries:
            raise KeyError(f"{self._open_file().name!r} has no tensor {name!r}")
        return Slice(self._open_file(), name, self._header.entries[name], self._device)

    def _open_file(self) -> InputFile:
        if self._file is None:
            raise ValueError("the safetensors file is closed")
        return self._file


class Slice:
    """A tensor that is still in its file."""

    def __init__(self, file: InputFile, name: str, entry: Entry, device: torch.device) -> None:
        self._file, self._name, self._entry, self._device = file, name, entry, device

    def get_shape(self) -> list[int]:
        return list(self._entry.shape)

    def get_dtype(self) -> str:
        return self._entry.dtype_name

    def __getitem__(self, index: Index) -> torch.Tensor:
        items = index if isinstance(index, tuple) else (index,)
        if not all(item is None or type(item) in (int, slice, EllipsisType) for item in items):
            return self[...][index]
        return _load(self._file, {self._name: (self._entry, self._entry.layout()[index])}, self._device)[self._name]

    def _whole_on(self, device: Device) -> torch.Tensor:
        return Slice(self._file, self._name, self._entry, resolved(device))[...]


def _load(file: InputFile, wanted: dict[str, tuple[Entry, torch.Tensor]], device: torch.device) -> dict[str, torch.Tensor]:
    """Loads the part of each entry that a view of its layout selects."""
    with reporting() as tally:
        loads = TensorLoads(file, tally)
        tensors = {name: loads.add_new(name, entry.offset, view, device) for name, (entry, view) in wanted.items()}
        loads.finish()
    return {name: tensor.result() for name, tensor in tensors.items()}


def resolved(device: Device) -> torch.device:
    """Returns a device with its index, since "cuda" means another GPU in each thread."""
    return torch.empty(0, device=f"cuda:{device}" if isinstance(device, int) else device).device
