"""The arguments of `fp8_moe`, and what makes them valid."""

from typing import Generic, NamedTuple

import torch
from torch import Tensor

from ..runtime.checks import Checker
from ..runtime.dtypes import E4M3, FLOATS, INDICES
from ..runtime.sizes import ceil_div
from ..runtime.spec import TensorLike
from ..runtime.value_checks import check_entries
from .inputs import BLOCK, MAX_SIZE, Quantized, check_max_sms, check_side

MAX_EXPERTS = 512
MAX_TOP_K = 64


class Moe(NamedTuple, Generic[TensorLike]):
    x: TensorLike  # [T, K]
    ids: TensorLike  # [T, k]
    weights: TensorLike  # [T, k]
    gate_up: Quantized[TensorLike]  # [E, 2 * I, K]
    down: Quantized[TensorLike]  # [E, K, I]
    max_sms: int


def check_moe(check: Checker, moe: Moe[Tensor]) -> None:
    sizes = check.sizes
    check.tensor("x", moe.x, "TK", FLOATS)
    check.tensor("topk_ids", moe.ids, "Tk", INDICES)
    check.tensor("topk_weights", moe.weights, "Tk", FLOATS)
    check.tensor("w2", moe.down.data, "EKI", (E4M3,))
    sizes["2 * I"] = 2 * sizes["I"]
    check.tensor("w13", moe.gate_up.data, ("E", "2 * I", "K"), (E4M3,))
    check_side(check, "x", "K", sizes["K"])
    check_side(check, "w2", "I", sizes["I"])
    check.within("I", sizes["I"], 1, MAX_SIZE // 2)
    check.within("E", sizes["E"], 1, MAX_EXPERTS)
    check.within("k", sizes["k"], 1, MAX_TOP_K)
    check.within("T * k", sizes["T"] * sizes["k"], 0, MAX_SIZE)
    check_max_sms(check, moe.max_sms)

    sizes |= {f"ceil({dim}/128)": ceil_div(sizes[dim], BLOCK) for dim in ("K", "I", "2 * I")}
    gate_up_blocks = ("E", "ceil(2 * I/128)", "ceil(K/128)")
    check.tensor("w13_scale", moe.gate_up.scale, gate_up_blocks, (torch.float32,))
    check.tensor("w2_scale", moe.down.scale, ("E", "ceil(K/128)", "ceil(I/128)"), (torch.float32,))


def check_expert_ids(op: str, moe: Moe[Tensor]) -> None:
    experts = len(moe.down.data)
    check_entries(op, "topk_ids", moe.ids, moe.ids >= experts, f"below E={experts}")
