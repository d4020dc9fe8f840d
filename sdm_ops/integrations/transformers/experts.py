"""Registers `experts_implementation="sdm_ops"`: layers of experts on the FP8 ops."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN
from transformers.distributed.fsdp import is_fsdp_managed_module
from transformers.integrations import moe
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS, FP8Experts

from ...gemm.inputs import BLOCK, ROW_MULTIPLE
from ...gemm.layer import quantize_weight
from ...gemm.moe_inputs import MAX_EXPERTS
from ...gemm.moe_ops import fp8_grouped_linear, fp8_moe
from ...runtime.dtypes import E4M3
from .quantized_copies import quantized_copy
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


def _operand(experts: Any, name: str) -> tuple[Tensor, Tensor]:
    weight = getattr(experts, name)
    if weight.dtype == E4M3:
        return weight.detach(), getattr(experts, f"{name}_scale_inv").detach().float()
    # FSDP gathers a weight with no new version, and a kept copy would be whole on every rank.
    return quantize_weight(weight) if is_fsdp_managed_module(experts) else quantized_copy(weight)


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
    gate_up, down = (_operand(experts, name) for name in _WEIGHTS)
    return fp8_moe(x, ids, weights, *gate_up, *down)


for _interface in (moe.ALL_EXPERTS_FUNCTIONS, ALL_FP8_EXPERTS_FUNCTIONS):
    _interface.register("sdm_ops", run_experts)
