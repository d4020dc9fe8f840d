"""The gated RMSNorm after a gated delta rule: `rms_norm(y) * weight * silu(gate)`, by head."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..runtime.autograd import Formula
from ..runtime.call import Call
from ..runtime.dtypes import FLOATS
from ..runtime.op import op
from .inputs import MAX_HEAD
from .planners.norm import plan_norm, plan_norm_backward


def _widened(*tensors: Tensor) -> list[Tensor]:
    return [x.to(torch.promote_types(tensors[0].dtype, torch.float32)) for x in tensors]


def _norms(y: Tensor, eps: float) -> Tensor:
    return (y.square().mean(-1, keepdim=True) + eps).rsqrt()


def _reference(out: Tensor, y: Tensor, gate: Tensor, weight: Tensor, eps: float) -> None:
    y, gate, weight = _widened(y, gate, weight)
    out.copy_((y * _norms(y, eps) * weight * F.silu(gate)).where(y != 0, 0))


def _reference_backward(
    gradients: list[Tensor], d_out: Tensor, y: Tensor, gate: Tensor, weight: Tensor, eps: float
) -> None:
    y, gate, weight, d_out = _widened(y, gate, weight, d_out)
    normed, opening = y * (norms := _norms(y, eps)), gate.sigmoid()
    d_scaled = d_out * gate * opening
    along = (d_scaled * weight * normed).mean(-1, keepdim=True)
    dy, d_gate, d_weight = gradients
    dy.copy_((d_scaled * weight - along * normed) * norms)
    d_gate.copy_(d_out * normed * weight * opening * (1 + gate * (1 - opening)))
    d_weight.copy_((d_scaled * normed).sum((0, 1)))


def _save(ctx: Any, arguments: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.eps = arguments
    ctx.save_for_backward(*tensors)


def _gradients(ctx: Any, d_out: Tensor) -> list[Tensor]:
    y, gate, weight = ctx.saved_tensors
    return _gated_norm_backward(d_out, y, gate, weight, ctx.eps)


@op(gradients=Formula(_save, _gradients), title="GatedRMSNorm")
def _gated_norm(call: Call, y: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """On `[tokens, heads, V]`. A zero stays zero whatever its gate holds, as padding must."""
    for name, x in dict(y=y, gate=gate).items():
        call.check.tensor(name, x, ("tokens", "heads", "V"), FLOATS)
    call.check.tensor("weight", weight, "V", FLOATS)
    call.check.within("V, the last size of y,", y.shape[2], 1, MAX_HEAD)
    out = call.empty(y.shape, y.dtype)
    call.fill(_reference, plan_norm, out, y, gate, weight, eps)
    return out


@op(title="GatedRMSNorm's backward")
def _gated_norm_backward(
    call: Call, d_out: Tensor, y: Tensor, gate: Tensor, weight: Tensor, eps: float
) -> list[Tensor]:
    gradients = [call.empty(like.shape, like.dtype) for like in (y, gate, weight)]
    call.run(_reference_backward, plan_norm_backward, gradients, d_out, y, gate, weight, eps)
    return gradients


class GatedRMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(size)), eps

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(self, y: Tensor, gate: Tensor) -> Tensor:
        """On `[B, T, heads, size]`."""
        return _gated_norm(y.flatten(0, 1), gate.flatten(0, 1), self.weight, self.eps).view_as(y)
