"""The safetensors format: the length of a JSON header in 8 bytes, the header, and then the tensors without gaps."""

import dataclasses
import json
import math
from collections.abc import Mapping

import torch

from gpufs import _extents, _tensors
from gpufs._errors import FormatError
from gpufs._extents import Extent
from gpufs._loading import InputFile

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_MAX_DIMENSIONS = 64
_METADATA = "__metadata__"

_TORCH_NAMES = {
    **{f"{prefix}{bits}": f"{kind}{bits}" for prefix, kind in (("I", "int"), ("U", "uint")) for bits in (8, 16, 32, 64)},
    **{"F16": "float16", "F32": "float32", "F64": "float64", "BF16": "bfloat16", "C64": "complex64", "BOOL": "bool"},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2": "float8_e5m2"},
    **{"F8_E5M2FNUZ": "float8_e5m2fnuz", "F8_E8M0": "float8_e8m0fnu", "F4": "float4_e2m1fn_x2"},
}
DTYPES: dict[str, torch.dtype] = {name: getattr(torch, own) for name, own in _TORCH_NAMES.items() if hasattr(torch, own)}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
# The header counts numbers of four bits, where PyTorch counts pairs of them along the last dimension.
_PAIRED = "F4"


@dataclasses.dataclass(frozen=True)
class Entry:
    """One tensor of a file. Its shape is the header's, and its offset counts from the start of the file."""

    dtype_name: str
    shape: list[int]
    offset: int
    length: int

    def layout(self) -> torch.Tensor:
        shape = [*self.shape[:-1], self.shape[-1] // 2] if self.dtype_name == _PAIRED else self.shape
        return torch.empty(shape, dtype=DTYPES[self.dtype_name], device="meta")


@dataclasses.dataclass(frozen=True)
class Header:
    entries: dict[str, Entry]  # in the order of the file
    metadata: dict[str, str] | None


def extents(tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str] | None) -> list[Extent]:
    """Returns the extents of a whole file."""
    if not isinstance(tensors, Mapping):
        raise TypeError(f"expected a dict of names and tensors, but got {type(tensors).__name__}")
    for name, tensor in tensors.items():
        _check_saveable(name, tensor)
    if metadata is not None and not _is_text_map(dict(metadata)):
        raise TypeError("the keys and values of the metadata must all be strings")
    header: dict[str, object] = {} if metadata is None else {_METADATA: dict(metadata)}
    starts: dict[str, int] = {}
    end = 0
    # With the widest types first, every tensor is aligned for its type.
    for name in sorted(tensors, key=lambda name: (-tensors[name].element_size(), name)):
        tensor, starts[name] = tensors[name], end
        end += tensor.numel() * tensor.element_size()
        dtype_name, shape = _NAMES[tensor.dtype], list(tensor.shape)
        if dtype_name == _PAIRED:
            shape[-1] *= 2
        header[name] = {"dtype": dtype_name, "shape": shape, "data_offsets": [starts[name], end]}
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise ValueError(f"the header would have {len(text)} bytes, and the format allows {MAX_HEADER_BYTES}")
    head = _extents.constant(0, len(text).to_bytes(8, "little") + text)
    return [head, *(_tensors.source(name, head.length + start, tensors[name]) for name, start in starts.items())]


def _check_saveable(name: object, tensor: object) -> None:
    if not isinstance(name, str) or name == _METADATA:
        raise ValueError(f"{name!r} cannot be the name of a tensor; use a string other than {_METADATA!r}")
    if not isinstance(tensor, torch.Tensor):
        raise ValueError(f"{name!r} is a {type(tensor).__name__}, not a tensor; use gpufs.torch.save for nested state")
    if not _tensors.is_dense(tensor):
        raise ValueError(f"{name!r} is sparse, quantized, distributed or without data; use gpufs.torch.save or gpufs.dcp")
    if tensor.dtype not in _NAMES or (_NAMES[tensor.dtype] == _PAIRED and not tensor.dim()):
        raise ValueError(f"safetensors cannot hold {name!r}, which has the type {tensor.dtype}; use gpufs.torch.save")


def _is_text_map(value: object) -> bool:
    return isinstance(value, dict) and all(isinstance(item, str) for pair in value.items() for item in pair)


def read_header(file: InputFile) -> Header:
    """Reads and checks a header. Every entry of the result lies inside the file."""
    try:
        return _parse(file)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{file.name!r} is not a valid safetensors file: {error}") from error


def _parse(file: InputFile) -> Header:
    start = file.read(0, 24)
    length = int.from_bytes(start[:8], "little")
    if start.startswith(b"PK\3\4") and start[8:9] != b"{":
        raise ValueError("it is a ZIP file; if torch.save wrote it, use gpufs.torch.load")
    if start.startswith(b"version https://git-lfs"):
        raise ValueError("it is a Git LFS pointer; run `git lfs pull`")
    if file.size < 8 or length > min(MAX_HEADER_BYTES, file.size - 8):
        raise ValueError(f"it has {file.size} bytes, and its first 8 give an impossible length for the header")
    header = json.loads(file.read(8, length).decode())
    if not isinstance(header, dict):
        raise ValueError("its header is not a JSON object")
    metadata = header.pop(_METADATA, None)
    if metadata is not None and not _is_text_map(metadata):
        raise ValueError("its metadata is not a map from strings to strings")
    entries = [(name, _parse_entry(name, fields, 8 + length)) for name, fields in header.items()]
    entries.sort(key=lambda pair: (pair[1].offset, pair[1].length))
    end = 8 + length
    for name, entry in entries:
        if entry.offset != end:
            raise ValueError(f"{name!r} does not start where the tensor before it ends")
        end += entry.length
    if end != file.size:
        raise ValueError(f"its header describes {end} bytes, but it has {file.size}; it may be an incomplete copy")
    return Header(dict(entries), metadata)


def _sizes(value: object, most: int) -> list[int] | None:
    if isinstance(value, list) and len(value) <= most and all(type(size) is int and 0 <= size < 1 << 63 for size in value):
        return value
    return None


def _parse_entry(name: str, fields: object, data_start: int) -> Entry:
    if not isinstance(fields, dict):
        raise ValueError(f"the entry {name!r} is not a JSON object")
    dtype_name, shape, offsets = (
        fields.get("dtype"),
        _sizes(fields.get("shape"), _MAX_DIMENSIONS),
        _sizes(fields.get("data_offsets"), 2),
    )
    if not isinstance(dtype_name, str) or dtype_name not in DTYPES:
        raise ValueError(f"{name!r} has the type {dtype_name!r:.40}, which this version of PyTorch lacks")
    if shape is None or offsets is None or len(offsets) != 2 or math.prod(max(size, 1) for size in shape) >= 1 << 60:
        raise ValueError(f"{name!r} has no valid shape or offsets")
    length = math.prod(shape) * DTYPES[dtype_name].itemsize
    if dtype_name == _PAIRED:
        if not shape or shape[-1] % 2:
            raise ValueError(f"{name!r} has rows with an odd count of four-bit numbers")
        length //= 2
    if offsets[1] - offsets[0] != length:
        raise ValueError(f"{name!r} needs {length} bytes, but its offsets give it {offsets[1] - offsets[0]}")
    return Entry(dtype_name, shape, data_start + offsets[0], length)
