"""The hybrid as a vLLM model: the same layers, with vLLM's attention and our journal as mixers."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.compilation.decorators import support_torch_compile
from vllm.model_executor.layers.attention import Attention

from ...hybrid.language_model import LanguageModel
from ...hybrid.layers import Decoder, Rotation
from .attention import PagedBackend
from .memory import MemoryMixer, Step
from .model_state import HybridState


class _AttentionMixer(nn.Module):
    """By our back end, unless the user has chosen another."""

    def __init__(self, config: Any, name: str) -> None:
        super().__init__()
        shape = config.model_config.hf_config
        self.attention = Attention(
            shape.num_attention_heads,
            shape.head_dim,
            shape.head_dim**-0.5,
            shape.num_key_value_heads,
            cache_config=config.cache_config,
            per_layer_sliding_window=shape.sliding_window,
            prefix=name,
            attn_backend=None if config.attention_config.backend else PagedBackend,
        )

    def attend(self, q: Tensor, k: Tensor, v: Tensor, rotation: Rotation) -> Tensor:
        q, k = rotation.apply(q), rotation.apply(k)
        return self.attention(*(x[0].flatten(1) for x in (q, k, v))).view(q.shape)


@support_torch_compile(dynamic_arg_dims={"input_ids": 0, "positions": 0, "inputs_embeds": 0})
class _CompiledDecoder(nn.Module):
    def __init__(self, *, vllm_config: Any, prefix: str, decoder: Decoder, step: Step) -> None:
        super().__init__()
        self.decoder = decoder
        self.mixers = nn.ModuleList(
            _AttentionMixer(vllm_config, f"model.layers.{i}.self_attn.attn")
            if layer.memory is None
            else MemoryMixer(vllm_config, layer.memory, step, f"model.layers.{i}.memory")
            for i, layer in enumerate(decoder.layers)
        )

    def forward(
        self, input_ids: Tensor | None, positions: Tensor, inputs_embeds: Tensor | None
    ) -> Tensor:
        x = self.decoder.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        return self.decoder(
            x[None], Rotation.at(positions[None], self.decoder.architecture), self.mixers
        )[0]


def _checkpoint_error(expected: str, got: object) -> ValueError:
    return ValueError(f"sdm_ops: expected a checkpoint with {expected}, got {got}")


class HybridForVllm(LanguageModel):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__(vllm_config.model_config.hf_config.architecture())
        self.requires_grad_(False)
        self.stored = self.state_dict()  # what a checkpoint holds
        self.step = Step(torch.full((vllm_config.scheduler_config.max_num_seqs,), -1))
        self.compiled = _CompiledDecoder(
            vllm_config=vllm_config, prefix=prefix, decoder=self.model, step=self.step
        )

    @staticmethod
    def get_model_state_cls() -> type[HybridState]:
        return HybridState

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.model.embed_tokens(input_ids)

    def forward(  # type: ignore[override]
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: None = None,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor:
        return self.compiled(input_ids, positions, inputs_embeds)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.lm_head(hidden_states)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        if not self.stored:
            raise ValueError("sdm_ops: a hybrid model does not support loading its weights again")
        missing = set(self.stored)
        if self.architecture.tie_word_embeddings:
            missing.remove("lm_head.weight")
        for name, weight in weights:
            if name not in self.stored:
                raise _checkpoint_error("only the weights that its config implies", name)
            if weight.shape != (shape := self.stored[name].shape):
                raise _checkpoint_error(f"{name} of shape {list(shape)}", list(weight.shape))
            self.stored[name].copy_(weight)
            missing.discard(name)
        if missing:
            raise _checkpoint_error(", ".join(sorted(missing)), "one without")
        self.stored = {}
        self.freeze_weights()
