"""What a patched safetensors.safe_open returns on a mount.

For the host, safetensors' own mapping of the file saves memory, so it is kept. But transformers opens its files for the
host, and names a tensor's device only later, in a private function. Its slices therefore need both ways.
"""

import functools
import inspect
import os
import types
from collections.abc import Callable

import torch

from gpufs import _tensors
from gpufs._errors import FormatError
from gpufs._safe_open import Device, Index, Slice, resolved, safe_open

_hooked_transformers = False


class _EitherSlice:
    """A slice of safetensors' own, which transformers can also load straight to a GPU."""

    def __init__(self, stock: Slice, ours: Slice) -> None:
        self._stock, self.ours = stock, ours

    def __getattr__(self, name: str) -> object:
        return getattr(self._stock, name)

    def __getitem__(self, index: Index) -> torch.Tensor:
        return self._stock[index]


class _EitherFile:
    """A file that safetensors has opened for the host, whose slices are _EitherSlices."""

    def __init__(self, stock: safe_open, ours: safe_open) -> None:
        self._stock, self._ours = stock, ours

    def __getattr__(self, name: str) -> object:
        return getattr(self._stock, name)

    def __enter__(self) -> "_EitherFile":
        return self

    def __exit__(self, *exception: object) -> None:
        self._ours.__exit__()
        self._stock.__exit__(*exception)

    def get_slice(self, name: str) -> _EitherSlice:
        return _EitherSlice(self._stock.get_slice(name), self._ours.get_slice(name))


def _is_gpu(device: Device | None) -> bool:
    return device is not None and _tensors.gpu_of(resolved(device)) is not None


def hook_transformers(module: types.ModuleType) -> None:
    """Makes transformers load whole tensors straight to their GPU. A version that works differently is left alone."""
    global _hooked_transformers
    stock = getattr(module, "_materialize_copy", None)
    if stock is None or list(inspect.signature(stock).parameters) != ["tensor", "device", "dtype"]:
        return

    @functools.wraps(stock)
    def materialize(tensor: object, device: Device | None = None, dtype: torch.dtype | None = None) -> object:
        if isinstance(tensor, _EitherSlice) and device is not None and _is_gpu(device):
            tensor = tensor.ours._whole_on(device)
        return stock(tensor, device, dtype)

    vars(module)["_materialize_copy"] = materialize
    _hooked_transformers = True


def open_on_mount(
    stock: Callable[..., safe_open],
    filename: str | os.PathLike[str],
    framework: str,
    device: Device | None = "cpu",
    **options: str,
) -> object:
    try:
        if _is_gpu(device):
            return safe_open(filename, framework, device)
        if _hooked_transformers:
            return _EitherFile(stock(filename, framework, device, **options), safe_open(filename))
    except FormatError:
        pass  # the caller expects safetensors' own exception
    return stock(filename, framework, device, **options)
