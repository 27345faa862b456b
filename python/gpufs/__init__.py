"""Saves and loads tensors straight from the GPU, compressed, on a gpufs mount.

`gpufs.torch` has the calls of safetensors and PyTorch, `gpufs.dcp` serves torch.distributed.checkpoint, and
`gpufs.lightning` serves Lightning. Each is imported at its first use, so this module needs none of those libraries.
"""

import importlib
import typing

from gpufs._errors import DamagedError, FormatError
from gpufs._report import Transfer, last_transfer

if typing.TYPE_CHECKING:
    from gpufs import dcp as dcp
    from gpufs import lightning as lightning
    from gpufs import torch as torch
    from gpufs._buffers import read_into, write

__version__ = "0.1.0"
__all__ = ["DamagedError", "FormatError", "Transfer", "last_transfer", "patch", "read_into", "write"]


def patch() -> None:
    """Makes `torch.save`, `torch.load`, safetensors and transformers use gpufs's calls for files on a gpufs mount.

    Other files are left to those libraries. Calling it again does nothing. `python -m gpufs train.py` calls it for a script.

    Example:
        gpufs.patch()
        model = transformers.AutoModelForCausalLM.from_pretrained("/mnt/gpufs/llama", device_map="cuda")
    """
    importlib.import_module("gpufs._patching").apply()


def __getattr__(name: str) -> object:
    # Even NumPy is imported late, so that `python -m gpufs` imports nothing before the program has set its environment.
    if name in ("read_into", "write"):
        return getattr(importlib.import_module("gpufs._buffers"), name)
    if name in ("torch", "dcp", "lightning"):
        return importlib.import_module(f"gpufs.{name}")
    raise AttributeError(f"module 'gpufs' has no attribute {name!r}")
