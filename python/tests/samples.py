"""Tensors of every kind, and a comparison of their bits."""

import torch

from gpufs._safetensors import DTYPES


def gaussian(*shape, device, seed=0, dtype=torch.bfloat16):
    return (0.02 * torch.randn(shape, generator=torch.Generator().manual_seed(seed))).to(device, dtype)


def noise(size, device, seed=0):
    return torch.randint(256, (size,), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed)).to(device)


def every_dtype(device):
    tensors = {name: noise(7 * 24, device, i).view(7, 24).view(dtype) for i, (name, dtype) in enumerate(DTYPES.items())}
    return tensors | {"BOOL": noise(77, device) > 99}


def packed(device):
    """Tensors that safetensors itself can save."""
    return every_dtype(device) | {
        "large": gaussian(509, 601, device=device),
        "odd": noise(70001, device),
        "zeros": torch.zeros(70000, device=device),
        "empty": torch.empty(0, 3, device=device),
        "scalar": torch.tensor(2.5, device=device),
        "on the host": gaussian(300, 301, device="cpu", seed=1, dtype=torch.float32),
        'n\u00e4me "with"\n\U0001f600': torch.ones(1, dtype=torch.int8, device=device),
    }


def views(device):
    base = gaussian(301, 457, device=device, seed=2)
    return {
        "base": base,
        "tied": base,
        "transposed": base.T,
        "rows": base[5:200],
        "columns": base[:, 3::7],
        "expanded": base[0].expand(400, -1),
        "permuted": noise(3 * 5 * 7001, device).view(3, 5, 7001).permute(1, 0, 2),
        "conjugate": torch.complex(base[1].float(), base[2].float()).conj(),
        "parameter": torch.nn.Parameter(base[7].float()),
    }


def bits(tensor):
    tensor = tensor.detach().resolve_conj().cpu()
    if tensor.element_size() == 1:
        tensor = tensor.view(torch.uint8)
    return tensor.reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()


def assert_same(got, want, path="", device=None):
    """Compares nested state. Tensors must be on `device`, or else where the wanted ones are."""
    if isinstance(want, torch.Tensor):
        assert (got.dtype, got.shape, got.device) == (want.dtype, want.shape, device or want.device), path
        assert got.numel() == 0 or bits(got) == bits(want), path
    elif isinstance(want, dict):
        assert got.keys() == want.keys(), path
        for key in want:
            assert_same(got[key], want[key], f"{path}/{key}", device)
    elif isinstance(want, list | tuple):
        assert type(got) is type(want), path
        assert_same(dict(enumerate(got)), dict(enumerate(want)), path, device)
    else:
        assert got == want, path
