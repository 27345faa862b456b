"""The tensors that are saved and loaded. The same size gives the same tensors, in any process."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

Weights = dict[str, torch.Tensor]
Checkpoint = dict[str, object]

MIN_LAYERS = 4


@dataclass(frozen=True)
class Llama:
    """The dimensions of a Llama model with tied embeddings. The defaults are those of Llama 3.2 3B."""

    layers: int = 28
    hidden: int = 3072
    intermediate: int = 8192
    vocabulary: int = 128256
    heads: int = 24
    kv_heads: int = 8

    @staticmethod
    def of_size(size: int) -> "Llama":
        """Chooses the number of layers that comes nearest to size bytes of bf16. A small size also gets narrower layers."""
        full = Llama()
        for divisor in (1, 2, 4, 8, 16, 32):
            widths = (full.hidden // divisor, full.intermediate // divisor, full.vocabulary // divisor)
            fixed = Llama(0, *widths).size()
            layers = round((size - fixed) / (Llama(1, *widths).size() - fixed))
            if layers >= MIN_LAYERS:
                break
        return Llama(max(layers, 1), *widths)

    def shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        hidden, kv = self.hidden, self.hidden // self.heads * self.kv_heads
        yield "model.embed_tokens.weight", (self.vocabulary, hidden)
        for n in range(self.layers):
            for name, shape in (
                ("self_attn.q_proj", (hidden, hidden)),
                ("self_attn.k_proj", (kv, hidden)),
                ("self_attn.v_proj", (kv, hidden)),
                ("self_attn.o_proj", (hidden, hidden)),
                ("mlp.gate_proj", (self.intermediate, hidden)),
                ("mlp.up_proj", (self.intermediate, hidden)),
                ("mlp.down_proj", (hidden, self.intermediate)),
                ("input_layernorm", (hidden,)),
                ("post_attention_layernorm", (hidden,)),
            ):
                yield f"model.layers.{n}.{name}.weight", shape
        yield "model.norm.weight", (hidden,)

    def size(self) -> int:
        return sum(2 * torch.Size(shape).numel() for _, shape in self.shapes())


def make_weights(size: int, device: torch.device) -> Weights:
    """Returns about size bytes of Gaussian bf16 weights, with norms near 1."""
    generator = torch.Generator(device).manual_seed(1)
    weights = {}
    for name, shape in Llama.of_size(size).shapes():
        mean = 1.0 if "norm" in name else 0.0
        weights[name] = torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(mean, 0.02, generator=generator)
    return weights


def make_checkpoint(size: int, device: torch.device) -> Checkpoint:
    """Returns about size bytes of weights and AdamW state, keyed by name as in torch.distributed's get_state_dict.

    As in torch.optim.AdamW, the moments have the weights' type and the step counts stay on the CPU. The moments are those
    that Gaussian gradients settle at, where each row of a gradient has a scale of its own.
    """
    step, beta1, beta2 = 1000, 0.9, 0.95
    generator = torch.Generator(device).manual_seed(2)

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=device, generator=generator)

    weights = make_weights(size // 3, device)
    state = {}
    for name, weight in weights.items():
        scale = 1e-4 * (0.5 * noise(len(weight), *[1] * (weight.dim() - 1))).exp()
        mean = scale * ((1 - beta1) / (1 + beta1)) ** 0.5 * noise(*weight.shape)
        square = scale**2 * ((2 * (1 - beta2) / (1 + beta2)) ** 0.5 * noise(*weight.shape)).exp()
        state[name] = {"step": torch.tensor(float(step)), "exp_avg": mean.bfloat16(), "exp_avg_sq": square.bfloat16()}
    group = {"lr": 3e-4, "betas": (beta1, beta2), "eps": 1e-8, "weight_decay": 0.1, "params": list(weights)}
    return {"model": weights, "optimizer": {"state": state, "param_groups": [group]}, "step": step}


def leaves(tree: object, path: str = "") -> Iterator[tuple[str, object]]:
    """Yields the values in nested mappings and sequences, each with its path."""
    if isinstance(tree, Mapping):
        for key, value in tree.items():
            yield from leaves(value, f"{path}/{key}")
    elif isinstance(tree, list | tuple):
        for n, value in enumerate(tree):
            yield from leaves(value, f"{path}/{n}")
    else:
        yield path, tree


def tensors_in(tree: object) -> list[torch.Tensor]:
    return [value for _, value in leaves(tree) if isinstance(value, torch.Tensor)]


def size_of(tree: object) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(tree))


def blank(checkpoint: Checkpoint) -> Checkpoint:
    """Returns a copy with zeroed tensors, for a reader that loads in place."""

    def copy(value: object) -> object:
        if isinstance(value, torch.Tensor):
            return torch.zeros_like(value)
        if isinstance(value, dict):
            return {key: copy(item) for key, item in value.items()}
        return [copy(item) for item in value] if isinstance(value, list) else value

    return {key: copy(value) for key, value in checkpoint.items()}


def check_equal(loaded: object, source: object) -> None:
    """Raises unless loaded has the values of source, bit for bit and on the same devices."""
    got, want = dict(leaves(loaded)), dict(leaves(source))
    if got.keys() != want.keys():
        raise ValueError(f"keys are missing or extra, such as {min(got.keys() ^ want.keys())}")
    for path, value in want.items():
        if not _same(got[path], value):
            raise ValueError(f"{path} differs from the source")


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1).view(torch.uint8)


def _same(a: object, b: object) -> bool:
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return (a.dtype, a.shape, a.device) == (b.dtype, b.shape, b.device) and torch.equal(bytes_of(a), bytes_of(b))
    return type(a) is type(b) and a == b
