"""Importing this module makes our scan a back end of flash-linear-attention's gated delta rule.

docs/delta.md is its reference. A call that asks for anything that we lack is declined.
"""

from typing import Any

import torch
import torch.nn.functional as F
from fla.backends import BaseBackend, register
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from torch import Tensor

from .delta.inputs import Tokens, check_scan
from .delta.ops import gated_delta_scan
from .runtime.checks import Checker

__all__: list[str] = []

# These say how to compute, and change no result.
_HINTS = {"cu_seqlens_cpu", "chunk_indices", "chunk_size", "disable_recompute"}
_HINTS |= {"use_graph", "max_num_seqs"}


class _Backend(BaseBackend):
    backend_type = "sdm_ops"
    env_var = "FLA_SDM_OPS"
    priority = 0


def _verify(*arguments: Any, **options: Any) -> tuple[bool, str | None]:
    """flash-linear-attention takes an exception as a refusal, and logs its message."""
    return _run(*arguments, **options, only_check=True)


def _run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    only_check: bool = False,
    **others: Any,
) -> Any:
    state = initial_state.mT if state_v_first and initial_state is not None else initial_state
    if only_check:
        check_scan(Checker("sdm_ops", q.device), Tokens(q, k, v, g, beta), state, cu_seqlens)
        lacking = [
            n for n, x in others.items() if n not in _HINTS and x is not None and x is not False
        ]
        lacking += ["allow_neg_eigval alone"] * (
            allow_neg_eigval and not use_beta_sigmoid_in_kernel
        )
        lacking += ["use_gate_in_kernel without A_log"] * (use_gate_in_kernel and A_log is None)
        return not lacking, f"sdm_ops lacks {', '.join(lacking)}" if lacking else None

    wide = torch.promote_types(g.dtype, torch.float32)
    if use_gate_in_kernel and A_log is not None:
        g = -A_log.to(wide).exp() * F.softplus(g.to(wide) + (0 if dt_bias is None else dt_bias))
    if use_beta_sigmoid_in_kernel:
        beta = beta.to(wide).sigmoid() * (2 if allow_neg_eigval else 1)
    options = output_final_state, scale, use_qk_l2norm_in_kernel
    y, final = gated_delta_scan(q, k, v, g, beta, state, cu_seqlens, *options)
    if not output_final_state:
        return y, None
    return y, final.mT.contiguous() if state_v_first else final


register(chunk_gated_delta_rule, backend=_Backend, verifier=_verify)(_run)
