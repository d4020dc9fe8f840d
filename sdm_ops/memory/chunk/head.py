"""Plans the refinement of the initial bank's gradient: see csrc/memory/backward/refine_head.cu."""

import torch

from ...runtime.builder import PlanBuilder
from ...runtime.cuda_kernel import CudaKernel
from ...runtime.sizes import ceil_div
from ...runtime.spec import TensorSpec
from .records import Chunking, Head, PackedEntries

_HEAD_TOKENS = 8


def _kernel(chunking: Chunking, name: str, bank: torch.dtype) -> CudaKernel:
    return chunking.kernel(
        "backward/refine_head",
        name,
        threads=32 * _HEAD_TOKENS,
        HEAD=_HEAD_TOKENS,
        Bank=bank,
        Operand=chunking.operand,
    )


def prepare_head(plan: PlanBuilder, chunking: Chunking, packed: PackedEntries) -> Head:
    head = Head(
        writes=plan.empty((chunking.streams, _HEAD_TOKENS, chunking.writes, 3), torch.int32),
        pairs=plan.empty((chunking.streams, _HEAD_TOKENS, _HEAD_TOKENS, 2), torch.float32),
    )
    launch = _kernel(chunking, "head_pairs", chunking.operand)(
        chunking.streams,
        shape=chunking.shape,
        tokens=packed.tokens,
        packed_slots=packed.slots,
        weights=packed.weights,
        head_writes=head.writes,
        pairs=head.pairs,
    )
    plan.launch(launch)
    return head


def plan_refine_head(
    plan: PlanBuilder,
    d_banks: TensorSpec,
    chunking: Chunking,
    head: Head,
    dv_dy: TensorSpec,
    dv_scales: TensorSpec,
    dy_scales: TensorSpec,
) -> None:
    """For one slab of columns. `dv_dy` is that of the first chunk."""
    width = d_banks.shape[-1]
    launch = _kernel(chunking, "refine_head", d_banks.dtype)(
        chunking.streams * ceil_div(width, 32),
        shape=chunking.shape,
        width=width,
        head_writes=head.writes,
        pairs=head.pairs,
        dv_dy=dv_dy,
        dv_scales=dv_scales,
        dy_scales=dy_scales,
        d_banks=d_banks,
    )
    plan.launch(launch)
