"""The shapes and the inputs of the memory's cases, all in bfloat16."""

import gzip
import io
import math
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ...memory.inputs import Tokens
from ...memory.ops import product_key_topk
from .case import normal

CHECKED_TOKENS = 4200  # of the first sequence: into a third chunk, and seconds for the token loop


class Sizes(NamedTuple):
    B: int = 1
    H: int = 2
    T: int = 32768
    D: int = 1024
    S: int = 65536
    W: int = 64
    slots: str = "uniform"
    shared_bank: bool = False  # in training, by all the rows of the batch


# The two shapes of the memory in the paper's 1.5B model.
_HEADS16 = Sizes(B=4, H=16, T=8192, D=120, S=57600, slots="heads16", shared_bank=True)
_HEADS2 = _HEADS16._replace(H=2, D=960, slots="heads2")

SIZES = {
    "heads16": _HEADS16,
    "heads2": _HEADS2,
    "uniform16": _HEADS16._replace(slots="uniform"),
    "text": Sizes(slots="text"),
    "flagship": Sizes(),
    "batch": Sizes(B=4, T=8192),
    "wide": Sizes(B=2, T=8192, W=128),
    "skewed": Sizes(slots="skewed"),
    "repeated": Sizes(slots="repeated"),
    "small": Sizes(4, 8, 4096, 128, 4096, 32),
}


def _text_slots(T: int, H: int) -> list[Tensor]:
    """`k_idx` and `q_idx` as one head of a trained model chose them: see docs/performance.md."""
    recorded = torch.load(Path(__file__).with_name("text_slots.pt"))
    length = len(recorded["k_idx"])
    rows = (torch.arange(T)[:, None] + length // 2 * torch.arange(H)) % length
    return [recorded[name].int()[rows][None].cuda() for name in ("k_idx", "q_idx")]


def _subword_slots(name: str, B: int, T: int, H: int) -> list[Tensor]:
    """The same for a layer of a subword model. The file holds each slot's step from the last."""
    stored = Path(__file__).with_name("subword_slots.pt.gz").read_bytes()
    recorded = torch.load(io.BytesIO(gzip.decompress(stored)))
    heads, length, _ = recorded[f"{name}_k"].shape
    streams = torch.arange(B * H, device="cuda").view(B, 1, H)
    rows = (torch.arange(T, device="cuda")[:, None] + 512 * streams) % length
    slots = (recorded[f"{name}_{kind}"].int().cuda().cumsum(-1).int() for kind in "kq")
    return [x[streams % heads, rows] for x in slots]


def make_tokens(sizes: Sizes) -> Tokens[Tensor]:
    B, H, T, D, S, W, slots, _ = sizes
    side = math.isqrt(S)

    def select() -> tuple[Tensor, Tensor]:
        scores = normal(B, T, H, 2 * side)
        if slots == "skewed":
            scores += normal(B, 1, H, 2 * side)
        values, chosen = product_key_topk(scores, (side, side), W)
        return chosen, values.softmax(-1)

    (k_idx, k), (q_idx, q) = select(), select()
    if slots == "repeated":
        k_idx = q_idx = k_idx[:, :1].repeat(1, T, 1, 1)
    if slots == "text":
        k_idx, q_idx = _text_slots(T, H)
    if slots in ("heads16", "heads2"):
        k_idx, q_idx = _subword_slots(slots, B, T, H)
    beta, g = torch.rand(2, B, T, H, device="cuda")
    return Tokens(k_idx, k, normal(B, T, H, D), beta, -0.1 * g, q_idx, q)


def make_banks(sizes: Sizes) -> Tensor:
    return normal(sizes.B, sizes.H, sizes.S, sizes.D).mul_(0.02)


def checked_part(x: Tensor) -> Tensor:
    x = x.detach()[:1, :CHECKED_TOKENS]
    return x.double() if x.is_floating_point() else x
