"""Training and held-out evaluation for the demo."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import MemoryConfig, SparseDeltaMemory
from .model import Config, Model


class Recipe(NamedTuple):
    config: Config
    batch: int
    length: int
    steps: int
    learning_rate: float


def _config(dim: int, window: int, slots: int, entries: int) -> Config:
    memory = MemoryConfig(
        dim, 2, slots, entries, entries, normalize_readings=True, output_gate=True
    )
    return Config(memory, layers=4, heads=4, window=window, hidden=2 * dim)


GPU_RECIPE = Recipe(_config(256, 64, 1024, 16), batch=16, length=512, steps=500, learning_rate=3e-3)
CPU_RECIPE = Recipe(_config(64, 16, 64, 4), batch=16, length=48, steps=400, learning_rate=1e-2)


def _loss(model: Model, windows: Tensor) -> Tensor:
    windows = windows.long()
    with torch.autocast(windows.device.type, torch.bfloat16, enabled=windows.is_cuda):
        logits = model(windows[:, :-1])
    return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def train(model: Model, data: Tensor, recipe: Recipe, compiled: bool) -> Iterator[Tensor]:
    """Takes one step on random windows of the bytes in `data` for each loss that it yields."""
    memories = (m for m in model.modules() if isinstance(m, SparseDeltaMemory))
    exempt = {m.get_parameter(name) for m in memories for name in m.no_weight_decay()}
    groups = [
        {"params": [p for p in model.parameters() if (p in exempt) == flag], "weight_decay": decay}
        for flag, decay in ((False, 0.1), (True, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, recipe.learning_rate, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda i: min((i + 1) / 20, 0.55 + 0.45 * math.cos(math.pi * i / recipe.steps))
    )
    loss_of = torch.compile(_loss, fullgraph=True) if compiled else _loss
    windows = data.unfold(0, recipe.length + 1, 1)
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
    length = min(recipe.length, len(data) - 1)
    windows = data.unfold(0, length + 1, length)
    return sum(float(_loss(model, part)) * len(part) for part in windows.split(128)) / len(windows)
