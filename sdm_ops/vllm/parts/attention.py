"""`paged_attention` as a back end, for any decoder whose cache is not latent."""

import dataclasses
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)

from ...attention.inputs import MAX_VALUE_SIZE
from ...attention.ops import append_kv, paged_attention_out
from ...runtime.dtypes import E4M3


class PagedMetadata(CommonAttentionMetadata):
    """vLLM's class has slots, and its wrappers of a builder add fields to what that builds."""


_FIELDS = [field.name for field in dataclasses.fields(CommonAttentionMetadata) if field.init]


class PassThroughBuilder(AttentionMetadataBuilder):
    """The ops plan nothing on the host, so vLLM's own description of a batch is all they need."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        is_diffusion = getattr(self.vllm_config.model_config, "is_diffusion", False)
        if is_diffusion and getattr(self.kv_cache_spec, "sliding_window", None):
            raise ValueError("sdm_ops attention: expected sliding windows only in a causal model")

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> PagedMetadata:
        return PagedMetadata(**{name: getattr(common_attn_metadata, name) for name in _FIELDS})


class PagedImpl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        if alibi_slopes is not None:
            raise ValueError("sdm_ops attention: expected a model without ALiBi")
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads or num_heads
        self.head_size, self.scale, self.kv_cache_dtype = head_size, scale, kv_cache_dtype
        self.window_left = (sliding_window or 0) - 1
        self.softcap, self.sinks = logits_soft_cap or 0.0, sinks
        self.is_fp8 = kv_cache_dtype.startswith("fp8")
        self.batch_invariant = envs.VLLM_BATCH_INVARIANT

    def _keys_and_values(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        """vLLM's is `[pages, Hkv, page_size, D + Dv]`, and bytes if it is FP8."""
        pages = (kv_cache.view(E4M3) if self.is_fp8 else kv_cache).transpose(1, 2)
        return pages[..., : self.head_size], pages[..., self.head_size :]

    def _scales(self, layer: Any) -> dict[str, Tensor]:
        return {"k_scale": layer._k_scale, "v_scale": layer._v_scale} if self.is_fp8 else {}

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slots: Tensor
    ) -> None:
        tokens = min(len(slots), len(key))  # either may be padded for a graph
        new = key[:tokens], value[:tokens], slots[:tokens]
        append_kv(*self._keys_and_values(kv_cache), *new, **self._scales(layer))

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: CommonAttentionMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if (batch := attn_metadata) is None:  # vLLM is measuring its use of memory
            return output.zero_()
        query, out = query[: batch.num_actual_tokens], output[: batch.num_actual_tokens]
        if not isinstance(batch.causal, Tensor):
            self._attend(out, query, kv_cache, layer, batch, batch.causal)
            return output
        # The op has one setting for all requests, so each token takes its own of two results.
        self._attend(out, query, kv_cache, layer, batch, causal=False)
        self._attend(masked := torch.empty_like(out), query, kv_cache, layer, batch, causal=True)
        tokens = torch.arange(len(out), device=out.device, dtype=batch.query_start_loc.dtype)
        requests = torch.searchsorted(batch.query_start_loc[1 : batch.num_reqs], tokens, right=True)
        torch.where(batch.causal[requests, None, None] != 0, masked, out, out=out)
        return output

    def _attend(
        self, out: Tensor, query: Tensor, kv_cache: Tensor, layer: Any, batch: Any, causal: bool
    ) -> None:
        paged_attention_out(
            out,
            query.new_empty(len(query), self.num_heads, dtype=torch.float32),
            query,
            *self._keys_and_values(kv_cache),
            batch.block_table_tensor[: batch.num_reqs],
            batch.seq_lens,
            cu_seqlens_q=batch.query_start_loc,
            max_seqlen_q=batch.max_query_len,
            scale=self.scale,
            causal=causal,
            window_left=self.window_left,
            softcap=self.softcap,
            sinks=self.sinks,
            batch_invariant=self.batch_invariant,
            **self._scales(layer),
        )


class PagedBackend(AttentionBackend):
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[PagedImpl]:
        return PagedImpl

    @staticmethod
    def get_builder_cls() -> type[PassThroughBuilder]:
        return PassThroughBuilder

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size % 8 == 0 and head_size <= MAX_VALUE_SIZE

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return cls.supports_head_size(head_size_v)

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return capability.major >= 8

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True
