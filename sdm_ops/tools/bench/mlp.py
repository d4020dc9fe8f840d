"""The cases for a feed-forward block as a user writes it, in plain PyTorch, and compiles it."""

import copy
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...gemm.layer import FP8Linear, quantize_weight
from ...runtime.dtypes import E4M3
from .case import Case, Workload, normal, relative_error

PEER = None
BASELINES = ("bf16",)
COLUMNS = ("us", "ceiling_share", "peak_mib", "error")
_HIDDEN, _WIDTH = 4096, 14336
FP8_TOLERANCE = 0.1  # against bfloat16: each quantised operand costs about 3%


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(_HIDDEN, 1e-6)
        self.up = nn.Linear(_HIDDEN, 2 * _WIDTH, bias=False)
        self.down = nn.Linear(_WIDTH, _HIDDEN, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.up(self.norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


def _blocks(convert: Callable[[nn.Linear], nn.Linear]) -> tuple[_Block, _Block]:
    """One in FP8, and one in bfloat16 with the same weights."""
    torch.compiler.reset()
    with torch.device("cuda"):
        wide = _Block().bfloat16()
    ours = copy.deepcopy(wide)
    ours.up, ours.down = convert(ours.up), convert(ours.down)
    return ours, wide


def _serve(M: int) -> Workload:
    blocks = _blocks(lambda layer: FP8Linear.from_quantized(*quantize_weight(layer.weight)))
    x = normal(M, _HIDDEN)
    ours, wide = (partial(torch.no_grad()(torch.compile(b, dynamic=False)), x) for b in blocks)

    def errors() -> dict[str, float]:
        return {"y - x": relative_error(ours().float() - x, wide().float() - x)}

    weights = 3 * _HIDDEN * _WIDTH  # more than L2 holds
    operations = E4M3, 2 * M * weights
    return Workload(
        [ours], errors, FP8_TOLERANCE, weights, {"bf16": [wide]}, None, True, operations
    )


def _trainable(layer: nn.Linear) -> FP8Linear:
    new = FP8Linear(layer.in_features, layer.out_features, bias=False, device="meta")
    new.weight = layer.weight
    return new


def _train(M: int) -> Workload:
    x, dy = normal(M, _HIDDEN), normal(M, _HIDDEN)

    def step(block: Callable[[Tensor], Tensor], parameters: list[Tensor]) -> tuple[Tensor, ...]:
        leaf = x.detach().requires_grad_()
        return torch.autograd.grad(block(leaf), [leaf, *parameters], dy)

    ours, wide = (
        partial(step, torch.compile(block, dynamic=False), list(block.parameters()))
        for block in _blocks(_trainable)
    )

    def errors() -> dict[str, float]:
        names = "dx", "d_norm", "d_up", "d_down"
        return dict(zip(names, map(relative_error, ours(), wide()), strict=True))

    operations = E4M3, 18 * M * _HIDDEN * _WIDTH
    return Workload([ours], errors, FP8_TOLERANCE, 0, {"bf16": [wide]}, operations=operations)


CASES = {
    **{f"serve M{M}": Case(partial(_serve, M)) for M in (1, 64, 8192)},
    "train M8192": Case(partial(_train, 8192)),
}
