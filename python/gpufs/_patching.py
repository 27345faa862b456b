"""Redirects the calls of PyTorch, safetensors and transformers to ours, for files on a gpufs mount."""

import functools
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable

import torch

import gpufs.torch
from gpufs import _safe_open, _tensors
from gpufs._errors import FormatError
from gpufs._safe_open import Device, Index

_Function = Callable[..., object]


def is_on_mount(path: object) -> bool:
    """Reports whether a path leads into a gpufs mount. Only a mount has this attribute, and nobody can copy it."""
    if not isinstance(path, str | os.PathLike):
        return False
    try:
        os.getxattr(os.path.dirname(os.path.realpath(path)), "user.gpufs.setting")
    except (OSError, ValueError):
        return False
    return True


def _on_mounts(stock: _Function, ours: _Function, path_parameter: str) -> _Function:
    """Returns a function that calls `ours` if that accepts the arguments and the path is on a mount."""
    signature = inspect.signature(ours)

    @functools.wraps(stock)
    def either(*arguments: object, **keywords: object) -> object:
        try:
            path = signature.bind(*arguments, **keywords).arguments[path_parameter]
        except TypeError:
            path = None
        return (ours if is_on_mount(path) else stock)(*arguments, **keywords)

    return either


class _EitherSlice:
    """A slice of safetensors' own, which transformers can also load straight to a GPU."""

    def __init__(self, stock: _safe_open.Slice, ours: _safe_open.Slice) -> None:
        self._stock, self.ours = stock, ours

    def __getattr__(self, name: str) -> object:
        return getattr(self._stock, name)

    def __getitem__(self, index: Index) -> torch.Tensor:
        return self._stock[index]


class _EitherFile:
    """A file that safetensors has opened for the host, whose slices are _EitherSlices."""

    def __init__(self, stock: _safe_open.safe_open, ours: _safe_open.safe_open) -> None:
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
    return device is not None and _tensors.gpu_of(_safe_open.resolved(device)) is not None


def _hook_transformers() -> bool:
    """Makes transformers load whole tensors straight to their GPU, if it is imported, and returns whether it will.

    transformers opens its files for the host, and names a tensor's device only in this private function.
    """
    module = sys.modules.get("transformers.core_model_loading")
    stock = getattr(module, "_materialize_copy", None)
    if stock is None or hasattr(stock, "__wrapped__"):
        return stock is not None
    if list(inspect.signature(stock).parameters) != ["tensor", "device", "dtype"]:
        return False

    @functools.wraps(stock)
    def materialize(tensor: object, device: Device | None = None, dtype: torch.dtype | None = None) -> object:
        if isinstance(tensor, _EitherSlice) and device is not None and _is_gpu(device):
            tensor = tensor.ours._whole_on(device)
        return stock(tensor, device, dtype)

    vars(module)["_materialize_copy"] = materialize
    return True


def _safe_open_on_mounts(stock: Callable[..., _safe_open.safe_open]) -> object:
    def either(filename: str | os.PathLike[str], framework: str, device: Device | None = "cpu", **options: str) -> object:
        if framework in _safe_open.TORCH_NAMES and is_on_mount(filename):
            try:
                if _is_gpu(device):
                    return _safe_open.safe_open(filename, framework, device)
                # For the host, safetensors' own mapping of the file saves memory.
                if _hook_transformers():
                    return _EitherFile(stock(filename, framework, device, **options), _safe_open.safe_open(filename))
            except FormatError:
                pass  # the caller expects safetensors' own exception
        return stock(filename, framework, device, **options)

    # It stays a class, because programs use it in annotations.
    return type(
        "safe_open", (), {"__new__": lambda _, *args, **keywords: either(*args, **keywords), "__doc__": stock.__doc__}
    )


@functools.cache
def apply() -> None:
    replacements: list[tuple[object, object]] = [
        (torch.save, _on_mounts(torch.save, gpufs.torch.save, "f")),
        (torch.load, _on_mounts(torch.load, gpufs.torch.load, "f")),
    ]
    if importlib.util.find_spec("safetensors"):
        stock = importlib.import_module("safetensors.torch")
        # Its load_file calls safe_open.
        replacements.append((stock.safe_open, _safe_open_on_mounts(stock.safe_open)))
        replacements.append((stock.save_file, _on_mounts(stock.save_file, gpufs.torch.save_file, "filename")))
    by_id = {id(old): new for old, new in replacements}
    # Modules that are imported already have their own references. Ours reach PyTorch through torch.serialization.
    for name, module in list(sys.modules.items()):
        if name != "torch.serialization" and inspect.ismodule(module):
            namespace = object.__getattribute__(module, "__dict__")
            namespace.update({key: by_id[id(value)] for key, value in list(namespace.items()) if id(value) in by_id})
