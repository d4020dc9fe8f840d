"""vLLM's gated delta layer for Qwen3-Next and Qwen3.5, with our convolution and rule inside it."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

from ...delta.conv_ops import causal_conv1d_step
from ...delta.gates import _delta_gates
from ...delta.inputs import Tokens
from ...delta.layer import Projected, Sizes
from ...delta.ops import _gated_delta_drafts, gated_delta_step
from ...delta.state import DeltaState

_NULL_ROW = 0  # which pads a graph's batch

logger = init_logger("vllm.sdm_ops")


class OurGatedDeltaNet(QwenGatedDeltaNetAttention):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        heads = self.num_k_heads // self.tp_size, self.num_v_heads // self.tp_size
        self.sizes = Sizes(*heads, self.head_k_dim, self.head_v_dim, self.conv_kernel_size)
        unmet = self.sizes.unmet_expectations()
        if self.activation not in ("silu", "swish"):
            unmet["hidden_act"] = "to be SiLU"
        if self.use_replayssm:
            unmet["--use-replayssm"] = "to be off"
        for name, expected in unmet.items():
            raise ValueError(f"sdm_ops: with SDM_OPS_GATED_DELTA=1, expected {name} {expected}")
        # Each of these would go around `_forward_core`.
        self.enable_fused_gdn_spec_decode, self._fused_gdn_gated_rms_norm = False, None
        self._forward_method = self.forward_cuda
        # vLLM then ends a prompt's steps at the ends of blocks, and copies the states itself.
        self._checkpoint_alignment, self.requires_grid_checkpoint_alignment = None, False
        logger.info_once("sdm_ops: the gated delta layers run on our ops.")

    def _pool(self) -> DeltaState:
        """Its inputs have a further column for each draft."""
        inputs, matrices = self.kv_cache[:2]
        return DeltaState(matrices.mT, inputs.mT if is_conv_state_dim_first() else inputs)

    def _convolve(
        self, inputs: Tensor, rows: Tensor, tokens: Projected, offsets: Tensor
    ) -> Tokens[Tensor]:
        parameters = self.conv1d.weight[:, 0], self.conv1d.bias
        mixed = causal_conv1d_step(
            inputs, rows, tokens.inputs, *parameters, offsets, pad_row=_NULL_ROW, silu=True
        )
        return self.sizes.split(mixed, tokens.g, tokens.beta)

    def _advance(self, tokens: Projected, metadata: Any) -> Tensor:
        """The requests with no drafts."""
        (matrices, inputs), offsets = self._pool(), metadata.non_spec_query_start_loc
        rows = metadata.non_spec_state_indices_tensor[: len(offsets) - 1]
        if metadata.has_initial_state is not None:  # a new request's row is stale
            stale = rows.masked_fill(metadata.has_initial_state, _NULL_ROW).long()
            matrices.index_fill_(0, stale, 0)
            inputs.index_fill_(0, stale, 0)
        x = self._convolve(inputs[:, : self.conv_kernel_size - 1], rows, tokens, offsets)
        return gated_delta_step(
            matrices, rows, *x, offsets, pad_row=_NULL_ROW,
            max_seqlen=None if metadata.num_prefills else 1, normalize_qk=True,
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
        )  # fmt: skip

    def _verify(self, tokens: Projected, metadata: Any) -> Tensor:
        """Each request goes on from the last token that was accepted, and keeps what follows each.

        Its matrices take a row for each token. Its inputs all stay in its first row.
        """
        (matrices, inputs), offsets = self._pool(), metadata.spec_query_start_loc
        count, kept = len(offsets) - 1, self.conv_kernel_size - 1
        targets = metadata.spec_state_indices_tensor[:count]
        last = (metadata.num_accepted_tokens[:count, None] - 1).clamp(min=0).long()
        first_rows, steps = targets[:, 0], torch.arange(inputs.shape[1], device=inputs.device)
        history = inputs[first_rows[:, None], last + steps[:kept]]
        # Numbered from 1, since the null row is padding here too.
        own_rows = torch.arange(1, count + 1, device=inputs.device) * (first_rows > _NULL_ROW)
        x = self._convolve(torch.cat([history[:1], history]), own_rows, tokens, offsets)
        places = (offsets[:-1, None] + steps[: targets.shape[1]]).clamp(max=x.v.shape[1] - 1)
        latest = torch.cat([history[:, 1:], tokens.inputs[0, places].to(inputs.dtype)], 1)
        inputs[first_rows, : latest.shape[1]] = latest.where(own_rows[:, None, None] > 0, 0)
        rows = targets.gather(1, last)[:, 0]
        return _gated_delta_drafts(matrices, rows, targets, *x, offsets, _NULL_ROW, True)

    def _forward_core(self, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
        all_metadata = get_forward_context().attn_metadata
        metadata = all_metadata.get(self.prefix) if isinstance(all_metadata, dict) else None
        if metadata is None:
            self._rehearse(mixed_qkv, b, a, core_attn_out)
            return
        live = slice(metadata.num_actual_tokens)
        tokens = self._projected(mixed_qkv[live], b[live], a[live])
        if metadata.spec_sequence_masks is None:
            core_attn_out[live] = self._advance(tokens, metadata)[0]
        elif metadata.num_prefills + metadata.num_decodes == 0:
            core_attn_out[live] = self._verify(tokens, metadata)[0]
        else:
            parts = (
                (self._verify, metadata.spec_token_indx),
                (self._advance, metadata.non_spec_token_indx),
            )
            for run, places in parts:
                core_attn_out[places] = run(
                    Projected._make(x[:, places] for x in tokens), metadata
                )[0]

    def _projected(self, inputs: Tensor, b: Tensor, a: Tensor) -> Projected:
        g, beta = _delta_gates(a, b, self.A_log, self.dt_bias)
        beta = beta if self.beta_scale == 1 else beta * self.beta_scale
        return Projected(inputs[None], g[None], beta[None])

    def _rehearse(self, inputs: Tensor, b: Tensor, a: Tensor, out: Tensor) -> None:
        """One request of padding, so that vLLM measures the working memory."""
        _, g, beta = self._projected(inputs, b, a)
        pool = g.new_empty(1, *self.sizes[1:4])
        x, rows = self.sizes.split(inputs[None].clone(), g, beta), g.new_full((1,), -1).int()
        out.copy_(gated_delta_step(pool, rows, *x, normalize_qk=True)[0])
