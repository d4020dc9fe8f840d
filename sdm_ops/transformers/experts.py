"""The function of `experts_implementation="sdm_ops"`: layers of experts on the FP8 ops."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN
from transformers.integrations import moe
from transformers.integrations.finegrained_fp8 import FP8Experts

from ..gemm.inputs import BLOCK, ROW_MULTIPLE
from ..gemm.layer import quantize_weight
from ..gemm.moe_inputs import MAX_EXPERTS
from ..gemm.moe_ops import fp8_grouped_linear, fp8_moe
from ..runtime.dtypes import E4M3
from ..runtime.sizes import ceil_div
from .refusal import Refusal

_WEIGHTS = "gate_up_proj", "down_proj"
_SILU_TYPES = nn.SiLU, type(ACT2FN["silu"])
_PLAIN_GATES = moe._default_apply_gate, FP8Experts._apply_gate
_GATE_OPTIONS = "limit", "swiglu_limit", "swiglu_alpha", "gate_softcap"  # of FP8Experts


def _check(experts: Any) -> None:
    if experts.has_bias or not experts.has_gate or getattr(experts, "has_post_expert_norm", False):
        raise Refusal("sdm_ops does not run experts with a bias, with a norm or without a gate")
    if experts.is_transposed or not experts.is_concatenated:
        raise Refusal("sdm_ops does not run experts whose weights are transposed or interleaved")
    is_plain = type(experts)._apply_gate in _PLAIN_GATES and isinstance(experts.act_fn, _SILU_TYPES)
    if not is_plain or any(getattr(experts, name, None) is not None for name in _GATE_OPTIONS):
        raise Refusal("sdm_ops does not run experts whose activation is not plain SwiGLU")
    count, dim, width = experts.down_proj.shape
    if count > MAX_EXPERTS:
        raise Refusal(f"sdm_ops does not run more than {MAX_EXPERTS} experts, got {count}")
    if dim % ROW_MULTIPLE or width % ROW_MULTIPLE:
        raise Refusal(
            f"sdm_ops does not run experts of {dim} x {width}: each must be a multiple of 16"
        )
    if experts.down_proj.itemsize == 1:
        block = tuple(experts.block_size or ())
        if experts.down_proj.dtype != E4M3 or block != (BLOCK, BLOCK):
            raise Refusal(
                "sdm_ops does not run quantised experts that are not e4m3 in blocks of 128 x 128"
            )
        # Gate and up are joined along the rows. A checkpoint may have quantised them apart, and
        # where both ways give as many scales, nothing tells which was used.
        if width % BLOCK and experts.gate_up_proj_scale_inv.shape[1] == 2 * ceil_div(width, BLOCK):
            raise Refusal(
                f"sdm_ops does not run FP8 experts of width {width} whose gate and up have scales "
                "of their own: the width must then be a multiple of 128"
            )


def _quantized(experts: Any, ids: Tensor) -> tuple[Tensor, list[Any]]:
    """The ids, and the weights and scales that they refer to.

    Wide weights are quantised on each call, since nothing can tell when they have been written.
    For a few tokens, only the chosen experts are.
    """
    weights = [getattr(experts, name).detach() for name in _WEIGHTS]
    if weights[0].dtype == E4M3:
        scales = [getattr(experts, f"{name}_scale_inv").detach().float() for name in _WEIGHTS]
        return ids, [weights[0], scales[0], weights[1], scales[1]]
    if 0 < 2 * ids.numel() < len(weights[0]):
        weights = [weight[ids.flatten()] for weight in weights]
        ids = torch.arange(ids.numel(), device=ids.device).view_as(ids).where(ids >= 0, -1)
    return ids, [x for weight in weights for x in quantize_weight(weight)]


def _with_gradients(experts: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """An id past the last expert sorts among the padding rows."""
    sorted_ids, order = ids.flatten().sort(stable=True)
    numbers = torch.arange(len(experts.down_proj), device=ids.device, dtype=ids.dtype)
    ends = torch.searchsorted(sorted_ids, numbers, right=True)
    gate_up = fp8_grouped_linear(x[order // ids.shape[1]], experts.gate_up_proj, ends)
    results = fp8_grouped_linear(experts._apply_gate(gate_up), experts.down_proj, ends)
    return (results[order.argsort().view(ids.shape)] * weights[..., None]).sum(1).to(x.dtype)


def run_experts(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    _check(experts)
    x, ids, weights = hidden_states, top_k_index, top_k_weights
    inputs = x, weights, experts.gate_up_proj, experts.down_proj
    needs_gradients = torch.is_grad_enabled() and any(t.requires_grad for t in inputs)
    if needs_gradients and experts.down_proj.dtype != E4M3:
        return _with_gradients(experts, x, ids, weights)
    if getattr(experts, "_is_expert_parallel", True):  # where one on another rank is past the last
        ids = ids.where(ids < len(experts.down_proj), -1)
    ids, operands = _quantized(experts, ids)
    return fp8_moe(x, ids, weights, *operands)
