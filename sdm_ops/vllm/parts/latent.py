"""A back end for dense latent attention (MLA), as in DeepSeek-V3.

vLLM divides a step. Requests with few tokens attend to the latent cache as it is, with queries into
which it has absorbed the projection. For prompts it expands the keys and values, a chunk at a time.
"""

import dataclasses
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
from vllm.v1.attention.backends.mla.prefill.registry import (
    MLAPrefillBackendEnum,
    register_mla_prefill_backend,
)

from ...attention.inputs import MAX_KEY_SIZE
from ...attention.ops import append_kv, paged_attention
from ...attention.varlen.ops import varlen_attention
from ...runtime.dtypes import E4M3
from .attention import PagedBackend

_PREFILL_NAME = "SDM_OPS"
if _PREFILL_NAME not in MLAPrefillBackendEnum.__members__:
    register_mla_prefill_backend(_PREFILL_NAME, f"{__name__}.ExpandedPrefill")


class ExpandedPrefill(MLAPrefillBackend):
    """vLLM wants each log-sum-exp as `[heads, tokens]`."""

    @staticmethod
    def get_name() -> str:
        return _PREFILL_NAME

    def run_prefill_new_tokens(
        self, q: Tensor, k: Tensor, v: Tensor, return_softmax_lse: bool, **_: Any
    ) -> Tensor | tuple[Tensor, Tensor]:
        offsets = self._prefill_metadata.query_start_loc
        out, lse = varlen_attention(q[None], k[None], v[None], offsets, self.scale)
        return (out[0], lse[0].T.contiguous()) if return_softmax_lse else out[0]

    def run_prefill_context_chunk(
        self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, **_: Any
    ) -> tuple[Tensor, Tensor]:
        keys = torch.arange(len(k), dtype=torch.int32, device=k.device)  # each is a page
        out, lse = paged_attention(
            q, k[:, None], v[:, None], keys, chunk.cu_seq_lens.diff(), chunk.cu_seq_lens,
            chunk.query_start_loc, chunk.max_query_len, self.scale, causal=False,
        )  # fmt: skip
        return out, lse.T.contiguous()


@dataclasses.dataclass
class _Decodes(MLACommonDecodeMetadata):
    cu_seqlens_q: Tensor
    max_seqlen_q: int


class _Metadata(MLACommonMetadata):
    def __post_init__(self) -> None:
        """vLLM's own class refuses all but three sizes of head."""


class LatentBuilder(MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN
    reorder_batch_threshold = 128  # tokens. Up to about here, expanding the keys costs more.

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options, metadata_cls=_Metadata)

    def _build_decode(
        self, block_table_tensor: Tensor, seq_lens_device: Tensor, query_start_loc_device: Tensor,
        max_query_len: int, **_: Any,
    ) -> _Decodes:  # fmt: skip
        fields: Any = block_table_tensor, seq_lens_device, None, query_start_loc_device
        return _Decodes(*fields, max_seqlen_q=max_query_len)


class LatentImpl(MLACommonImpl):
    supports_pcp = False

    def __init__(self, sliding_window: int | None, **options: Any) -> None:
        if sliding_window is not None:
            raise ValueError("sdm_ops attention: expected latent attention with no sliding window")
        super().__init__(sliding_window=None, **options)
        self.supports_quant_query_input = False
        self.is_fp8 = self.kv_cache_dtype.startswith("fp8")
        # The layer chooses its prefill next, and otherwise takes FlashAttention.
        config = get_current_vllm_config().attention_config
        config.mla_prefill_backend = (
            config.mla_prefill_backend or MLAPrefillBackendEnum[_PREFILL_NAME]
        )

    def _caches(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        """vLLM's is `[pages, page_size, D]`, and bytes if it is FP8."""
        keys = (kv_cache.view(E4M3) if self.is_fp8 else kv_cache)[:, :, None]
        return keys, keys[..., : self.kv_lora_rank]

    def do_kv_cache_update(
        self, kv_c_normed: Tensor, k_pe: Tensor, kv_cache: Tensor, slot_mapping: Tensor,
        kv_cache_dtype: str, k_scale: Tensor, skip_scale: bool = False,
    ) -> None:  # fmt: skip
        if kv_cache.numel() == 0:  # vLLM is measuring its use of memory
            return
        slots = slot_mapping.flatten()[: len(k_pe)]  # either may be padded for a graph
        keys = torch.cat([kv_c_normed[:, None], k_pe], -1)[: len(slots)]
        scale = k_scale if self.is_fp8 else None
        append_kv(
            *self._caches(kv_cache), keys, keys[..., : self.kv_lora_rank], slots, scale, scale
        )

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_cache: Tensor, metadata: Any, layer: Any
    ) -> tuple[Tensor, Tensor]:
        decodes, scale = metadata.decode, layer._k_scale if self.is_fp8 else None
        return paged_attention(
            q if isinstance(q, Tensor) else torch.cat(q, -1), *self._caches(kv_cache),
            decodes.block_table, decodes.seq_lens, cu_seqlens_q=decodes.cu_seqlens_q,
            max_seqlen_q=decodes.max_seqlen_q, scale=self.scale, k_scale=scale, v_scale=scale,
        )  # fmt: skip


class LatentBackend(MLACommonBackend):
    supported_kv_cache_dtypes: ClassVar = PagedBackend.supported_kv_cache_dtypes

    @staticmethod
    def get_name() -> str:
        return PagedBackend.get_name()

    @staticmethod
    def get_impl_cls() -> type[LatentImpl]:
        return LatentImpl

    @staticmethod
    def get_builder_cls() -> type[LatentBuilder]:
        return LatentBuilder

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size % 8 == 0 and head_size <= MAX_KEY_SIZE

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return PagedBackend.supports_compute_capability(capability)
