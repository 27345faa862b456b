"""The peers for save_pretrained and from_pretrained of transformers."""

from pathlib import Path

import torch

from tensorbench.data import Llama, Weights, size_of
from tensorbench.peers import Peer
from tensorbench.report import GPUFS


class Transformers(Peer[Weights]):
    name = "transformers"

    def prepare(self, data: Weights) -> Weights:
        """Builds a model around the weights, without copying them."""
        import transformers

        transformers.logging.disable_progress_bar()
        shape = Llama.of_size(size_of(data))
        config = transformers.LlamaConfig(
            num_hidden_layers=shape.layers,
            hidden_size=shape.hidden,
            intermediate_size=shape.intermediate,
            vocab_size=shape.vocabulary,
            num_attention_heads=shape.heads,
            num_key_value_heads=shape.kv_heads,
            tie_word_embeddings=True,
        )
        with torch.device("meta"):
            self.model = transformers.LlamaForCausalLM(config)
        self.model.load_state_dict(data, strict=False, assign=True)
        self.model.tie_weights()
        return data

    def save(self, data: Weights, path: Path) -> None:
        self.model.save_pretrained(path)

    def load(self, path: Path, setting: str) -> object:
        import transformers

        model = transformers.AutoModelForCausalLM.from_pretrained(path, device_map=self.device.type, dtype=torch.bfloat16)
        return {name: parameter.detach() for name, parameter in model.named_parameters()}


class GpufsTransformers(Transformers):
    """The same calls after gpufs.patch(). The patch stays, so no stock peer may run after this one."""

    name = GPUFS

    def prepare(self, data: Weights) -> Weights:
        import gpufs

        gpufs.patch()
        return super().prepare(data)
