"""The hybrid as a vLLM model: the same layers, with keys that lie in vLLM's pages."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.compilation.decorators import support_torch_compile
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.model_loader.weight_utils import default_weight_loader
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

from ...gemm.layer import quantize_weight
from ...hybrid.batch import Batch
from ...hybrid.decoder import Decoder
from ...hybrid.language_model import LanguageModel
from ...runtime.dtypes import E4M3
from .attention import PagedBackend
from .delta import LayerMatrices
from .memory import LayerBanks
from .model_state import HybridState
from .rows import SharedRows
from .sharding import Shards


class _VllmKeysAndValues(nn.Module):
    """An attention layer's state. It attends by our back end, unless the user chose another."""

    def __init__(self, config: Any, layer: Any, shared: SharedRows, name: str) -> None:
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
_STATES = {"self_attn": _VllmKeysAndValues, "memory": LayerBanks, "linear_attn": LayerMatrices}


@support_torch_compile(dynamic_arg_dims={"input_ids": 0, "positions": 0, "inputs_embeds": 0})
class _CompiledDecoder(nn.Module):
    def __init__(
        self, *, vllm_config: Any, prefix: str, decoder: Decoder, shared: SharedRows
    ) -> None:
        super().__init__()
        self.decoder = decoder
        self.states: Any = nn.ModuleList(
            _STATES[name](vllm_config, getattr(layer, name), shared, f"model.layers.{i}.{name}")
            for i, layer in enumerate(decoder.layers)
            for name in layer.mixer_names
        )

    def forward(
        self, input_ids: Tensor | None, positions: Tensor, inputs_embeds: Tensor | None
    ) -> Tensor:
        x = self.decoder.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        batch = Batch(self.decoder.architecture, positions[None])
        return self.decoder.norm(self.decoder.run_layers(x[None], batch, self.states))[0]


def _checkpoint_error(expected: str, got: object) -> ValueError:
    return ValueError(f"sdm_ops: expected a checkpoint with {expected}, got {got}")


class HybridForVllm(LanguageModel):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        config, ranks = vllm_config.model_config, get_tp_group()
        if prefix == "draft_model":
            raise ValueError("sdm_ops: a hybrid model cannot be the draft model")
        with torch.device("meta"):
            super().__init__(config.hf_config.architecture())
        self.stored_shapes = {name: x.shape for name, x in self.state_dict().items()}
        self.parts = Shards(ranks.world_size, ranks.rank_in_group).divide(self)
        self._allocate_weights()
        self.device, self.dtype = torch.get_default_device(), config.dtype
        self.head_dtype = config.head_dtype
        # Any later load may bring only some of the weights.
        self.awaits_checkpoint = vllm_config.load_config.load_format != "dummy"
        self.shared = SharedRows(vllm_config)
        self.compiled = _CompiledDecoder(
            vllm_config=vllm_config, prefix=prefix, decoder=self.model, shared=self.shared
        )

    def _allocate_weights(self) -> None:
        """vLLM fills only parameters with dummy weights, so the buffers start as ones."""
        self.requires_grad_(False).to_empty(device=torch.get_default_device()).freeze_weights()
        for buffer in self.buffers():
            buffer.fill_(1)
        if self.architecture.tie_word_embeddings:
            self.lm_head.weight = self.model.embed_tokens.weight

    def get_model_state_cls(self) -> type[DefaultModelState]:
        return HybridState if self.shared.layers else DefaultModelState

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

    def _load(self, name: str, value: Tensor) -> None:
        """Through the live tensor's loader, which vLLM replaces while it reloads."""
        module, _, attribute = name.rpartition(".")
        target = getattr(self.get_submodule(module), attribute)
        if target.dtype == E4M3 and value.dtype != E4M3:
            value, scale = quantize_weight(value.to(self.device, self.dtype))
            self._load(f"{name}_scale_inv", scale)
        getattr(target, "weight_loader", default_weight_loader)(target, value)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        loaded = set()
        for name, weight in weights:
            if name not in self.stored_shapes:
                raise _checkpoint_error("only the weights that its config implies", name)
            if weight.shape != (shape := self.stored_shapes[name]):
                raise _checkpoint_error(f"{name} of shape {list(shape)}", list(weight.shape))
            if weight.dtype == E4M3:
                raise _checkpoint_error(f"{name} in 16 bits or more", weight.dtype)
            self._load(name, self.parts[name].of(weight) if name in self.parts else weight)
            loaded.add(name)
        if self.architecture.tie_word_embeddings and "model.embed_tokens.weight" in loaded:
            loaded.add("lm_head.weight")
        if self.awaits_checkpoint and (missing := self.stored_shapes.keys() - loaded):
            raise _checkpoint_error(", ".join(sorted(missing)), "one without")
        self.awaits_checkpoint = False
        return loaded
