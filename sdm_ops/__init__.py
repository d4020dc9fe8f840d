"""GPU kernels for long-context language models, registered as `torch.ops.sdm.*`.

The names in `__all__` are public, and so are those of `sdm_ops.models`, `sdm_ops.transformers` and
`sdm_ops.distributed`. The other subpackages are internal.
"""

from . import stored as _stored
from .attention.ops import (
    append_kv,
    append_kv_joined,
    append_kv_rotary,
    merge_attention,
    paged_attention,
    paged_attention_out,
    topk_attention,
)
from .attention.varlen.ops import varlen_attention
from .blocksparse.functions import (
    blocksparse_attention,
    blocksparse_dds,
    blocksparse_dsd,
    blocksparse_sdd,
    blocksparse_softmax,
)
from .blocksparse.layout import BlockLayout
from .blocksparse.matmul import BlockSparseMatmul
from .delta.conv_ops import causal_conv1d, causal_conv1d_step
from .delta.layer import GatedDeltaNet
from .delta.ops import gated_delta_scan, gated_delta_step
from .delta.state import DeltaState
from .gemm import fusion as _fusion
from .gemm.layer import FP8Linear
from .gemm.linear_ops import fp8_linear, fused_linear
from .gemm.moe_ops import fp8_grouped_linear, fp8_moe
from .gemm.ops import (
    fp8_gemm,
    fp8_gemm_grouped,
    fp8_gemm_masked,
    fp8_quantize,
    fp8_wgrad,
)
from .gemm.out_ops import fp8_gemm_grouped_out, fp8_gemm_masked_out, fp8_gemm_out
from .memory.config import MemoryConfig
from .memory.layer import SparseDeltaMemory
from .memory.ops import memory_scan, memory_step, memory_write, product_key_topk
from .memory.pools.compact import CompactPool
from .memory.pools.layout import RowStatus
from .runtime.op import ops_to_save

_fusion.register()
_stored.register()

__version__ = "0.3.0"

__all__ = [
    "BlockLayout",
    "BlockSparseMatmul",
    "CompactPool",
    "DeltaState",
    "FP8Linear",
    "GatedDeltaNet",
    "MemoryConfig",
    "RowStatus",
    "SparseDeltaMemory",
    "append_kv",
    "append_kv_joined",
    "append_kv_rotary",
    "blocksparse_attention",
    "blocksparse_dds",
    "blocksparse_dsd",
    "blocksparse_sdd",
    "blocksparse_softmax",
    "causal_conv1d",
    "causal_conv1d_step",
    "fp8_gemm",
    "fp8_gemm_grouped",
    "fp8_gemm_grouped_out",
    "fp8_gemm_masked",
    "fp8_gemm_masked_out",
    "fp8_gemm_out",
    "fp8_grouped_linear",
    "fp8_linear",
    "fp8_moe",
    "fp8_quantize",
    "fp8_wgrad",
    "fused_linear",
    "gated_delta_scan",
    "gated_delta_step",
    "memory_scan",
    "memory_step",
    "memory_write",
    "merge_attention",
    "ops_to_save",
    "paged_attention",
    "paged_attention_out",
    "product_key_topk",
    "topk_attention",
    "varlen_attention",
]
