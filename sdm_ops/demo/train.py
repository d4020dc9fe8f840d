"""Training and held-out evaluation for the demo."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..memory.layer import MemoryConfig
from .model import CONTEXT, Model


class Recipe(NamedTuple):
    config: MemoryConfig
    layers: int
    batch: int
    length: int
    steps: int
    learning_rate: float


def _config(dim: int, heads: int, slots: int, entries: int) -> MemoryConfig:
    options = {"output_gate": True, "normalize_readings": True}
    return MemoryConfig(dim, heads, slots, entries, entries, **options)  # type: ignore[arg-type]


GPU_RECIPE = Recipe(
    _config(256, 2, 1024, 16), 3, batch=16, length=512, steps=500, learning_rate=3e-3
)
CPU_RECIPE = Recipe(_config(64, 1, 64, 4), 2, batch=24, length=48, steps=400, learning_rate=1e-2)


def autocast(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda")


def _loss(model: Model, windows: Tensor) -> Tensor:
    windows = windows.long()
    with autocast(windows.device):
        logits = model(windows[:, :-1])
    return F.cross_entropy(logits.flatten(0, 1), windows[:, CONTEXT:].flatten())


def train(model: Model, data: Tensor, recipe: Recipe, compiled: bool) -> Iterator[Tensor]:
    """Takes one step on random windows of the bytes in `data` for each loss that it yields."""
    exempt = {m.get_parameter(name) for m in model.memories() for name in m.no_weight_decay()}
    groups = [
        {"params": [p for p in model.parameters() if (p in exempt) == flag], "weight_decay": decay}
        for flag, decay in ((False, 0.1), (True, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, recipe.learning_rate, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda i: min((i + 1) / 20, 0.55 + 0.45 * math.cos(math.pi * i / recipe.steps))
    )
    loss_of = torch.compile(_loss, fullgraph=True) if compiled else _loss
    windows = data.unfold(0, recipe.length + CONTEXT, 1)
    for _ in range(recipe.steps):
        loss = loss_of(
            model, windows[torch.randint(len(windows), (recipe.batch,), device=data.device)]
        )
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        yield loss.detach()


@torch.no_grad()
def evaluate(model: Model, data: Tensor, recipe: Recipe) -> float:
    """The mean loss on `data`, in nats for each byte."""
    length = min(recipe.length, len(data) - CONTEXT)
    windows = data.unfold(0, length + CONTEXT, length)
    return sum(float(_loss(model, part)) * len(part) for part in windows.split(128)) / len(windows)
