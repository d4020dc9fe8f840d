"""The hybrid as a vLLM model: the same layers, with states that lie in vLLM's pages."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.compilation.decorators import support_torch_compile
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.model_loader.reload.types import WeightReloadValidator

from ...hybrid.batch import Batch
from ...hybrid.decoder import Decoder
from ...hybrid.language_model import LanguageModel
from .attention import PagedBackend
from .memory import JournalledBanks, Step
from .model_state import HybridState


class _VllmKeysAndValues(nn.Module):
    """An attention layer's state. It attends by our back end, unless the user chose another."""

    def __init__(self, config: Any, layer: Any, step: Step, name: str) -> None:
        super().__init__()
        backend, cache_dtype = config.attention_config.backend, config.cache_config.cache_dtype
        if not backend and cache_dtype not in PagedBackend.supported_kv_cache_dtypes:
            known = PagedBackend.supported_kv_cache_dtypes
            raise ValueError(f"sdm_ops: expected --kv-cache-dtype among {known}, got {cache_dtype}")
        # vLLM gives a layer without a window of its own that of this config.
        cache_config = copy.copy(config.cache_config)
        cache_config.sliding_window = layer.window
        self.attention = Attention(
            layer.heads,
            layer.head_dim,
            layer.head_dim**-0.5,
            layer.kv_heads,
            cache_config=cache_config,
            per_layer_sliding_window=layer.window,
            prefix=f"{name}.attn",
            attn_backend=None if backend else PagedBackend,
        )

    def attend(self, layer: Any, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        q, k = batch.rotation.apply(q), batch.rotation.apply(k)
        return self.attention(*(x[0].flatten(1) for x in (q, k, v))).view(q.shape)


# The state of each kind of layer, by the kind's attribute.
_STATES = {"self_attn": _VllmKeysAndValues, "memory": JournalledBanks}


@support_torch_compile(dynamic_arg_dims={"input_ids": 0, "positions": 0, "inputs_embeds": 0})
class _CompiledDecoder(nn.Module):
    def __init__(self, *, vllm_config: Any, prefix: str, decoder: Decoder, step: Step) -> None:
        super().__init__()
        self.decoder = decoder
        self.states: Any = nn.ModuleList(
            _STATES[x.mixer_name](vllm_config, x.mixer, step, f"model.layers.{i}.{x.mixer_name}")
            for i, x in enumerate(decoder.layers)
        )

    def forward(
        self, input_ids: Tensor | None, positions: Tensor, inputs_embeds: Tensor | None
    ) -> Tensor:
        x = self.decoder.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        batch = Batch(self.decoder.architecture, positions[None])
        return self.decoder.norm(self.decoder.run_layers(x[None], batch, self.states))[0]


def _checkpoint_error(expected: str, got: object) -> ValueError:
    return ValueError(f"sdm_ops: expected a checkpoint with {expected}, got {got}")


class HybridForVllm(LanguageModel, WeightReloadValidator):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__(vllm_config.model_config.hf_config.architecture())
        self.requires_grad_(False)
        self.head_dtype = vllm_config.model_config.head_dtype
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
        weight, dtype = self.lm_head.weight, self.head_dtype
        if dtype == hidden_states.dtype:
            return self.lm_head(hidden_states)
        if dtype == torch.float32 and weight.is_cuda:  # which needs no wide copy of the weight
            return torch.mm(hidden_states, weight.T, out_dtype=dtype)
        return hidden_states.to(dtype) @ weight.to(dtype).T

    def validate_weight_reload(self) -> None:
        """vLLM asks before it touches any weight."""
        raise ValueError("sdm_ops: a hybrid model does not support loading its weights again")

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        if not self.stored:
            self.validate_weight_reload()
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
