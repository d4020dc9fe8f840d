"""The batch norm of `query_batchnorm`, on the scores from which slots are selected."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..runtime.call import Call
from ..runtime.checks import is_known
from ..runtime.op import op
from ..runtime.torch_internals import in_backward
from .scores import widened


class ScoreBatchNorm(nn.BatchNorm1d):
    """A `BatchNorm1d` over tokens that leaves padding out, and guards its running statistics.

    It uses them, and leaves them alone, in eval mode, while serving, and when its weight is frozen.
    Otherwise it moves them once for each batch, unless that batch's statistics are not finite.
    """

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    def forward(self, rows: Tensor, live: Tensor | None = None, serving: bool = False) -> Tensor:
        """`rows` is `[tokens, scores]`, and `live` is `[tokens, 1]`."""
        learns = self.training and self.weight.requires_grad and not serving
        mean, variance = self.running_mean, self.running_var
        # PyTorch's own cannot be traced with a number of rows that depends on data. In torch 2.11
        # it takes no DTensor either.
        suits_pytorch = is_known(rows.shape[0] > 0) and not hasattr(rows, "device_mesh")
        if suits_pytorch and not learns:
            return F.batch_norm(rows, mean, variance, self.weight, self.bias, eps=self.eps)
        if suits_pytorch and live is None:
            # With a momentum of 1, it leaves this batch's statistics in the two buffers.
            mean, variance = torch.zeros_like(mean), torch.zeros_like(variance)
            y = F.batch_norm(rows, mean, variance, self.weight, self.bias, True, 1.0, self.eps)
            _move_statistics(self, mean, variance)
            return y
        if learns:
            live = torch.ones_like(rows[:, :1], dtype=torch.bool) if live is None else live
            count = live.sum().clamp(min=1)
            mean = (widened(rows) * live).sum(0) / count
            squares = ((rows - mean).square() * live).sum(0)
            variance = squares / count
            _move_statistics(self, mean, squares / (count - 1))  # not finite for a single token
        scale = self.weight * (variance + self.eps).rsqrt()
        return ((rows - mean) * scale + self.bias).to(rows.dtype)


def _fill_unless_in_backward(out: Tensor) -> None:
    out.fill_(not in_backward())


@op(title="query_batchnorm")
def _is_first_pass(call: Call, like: Tensor) -> Tensor:
    """`not in_backward()`, as an op, so that compiled code asks each time that it runs."""
    out = call.empty((), torch.bool)
    call.fill(_fill_unless_in_backward, lambda plan, x: plan.call(_fill_unless_in_backward, x), out)
    return out


@torch.no_grad()
def _move_statistics(norm: ScoreBatchNorm, mean: Tensor, unbiased_variance: Tensor) -> None:
    """Gradient checkpointing runs a batch again during the backward, which must not count."""
    counts = (mean + unbiased_variance).isfinite().all()
    if torch.compiler.is_compiling() and not hasattr(counts, "device_mesh"):
        counts = counts & _is_first_pass(counts)
    elif not torch.compiler.is_compiling() and in_backward():
        return
    norm.num_batches_tracked.add_(counts.long())
    momentum = 1 / norm.num_batches_tracked if norm.momentum is None else norm.momentum
    for running, new in ((norm.running_mean, mean), (norm.running_var, unbiased_variance)):
        running.add_((momentum * (new - running)).where(counts, 0))


def batch_norm(norm: Any, x: Tensor, live: Tensor | None, serving: bool) -> Tensor:
    """On `x [B, T, scores]`. `norm` may have become a `SyncBatchNorm`, which knows no padding."""
    rows, live = x.flatten(0, 1), None if live is None else live.flatten(0, 1)
    if not isinstance(norm, nn.SyncBatchNorm):
        return norm(rows, live, serving).view_as(x)
    if live is None and not serving and norm.weight.requires_grad:
        return norm(rows).view_as(x)
    return ScoreBatchNorm.forward(norm, rows, live, serving).view_as(x)  # type: ignore[arg-type]
