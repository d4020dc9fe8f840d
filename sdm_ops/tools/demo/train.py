"""Training and held-out evaluation, for the demo and the bench's experiments."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...hybrid.architecture import Architecture
from ...hybrid.decoder import without_weight_decay
from ...hybrid.language_model import LanguageModel
from .model import small_hybrid

Examples = tuple[Tensor, Tensor]  # tokens [B, T], and the targets that follow each, or -100


class Recipe(NamedTuple):
    architecture: Architecture
    batch: int
    length: int
    steps: int
    learning_rate: float


GPU_RECIPE = Recipe(small_hybrid(256, 64, 1024, 16), 16, length=512, steps=500, learning_rate=3e-3)
CPU_RECIPE = Recipe(small_hybrid(64, 16, 64, 4), 16, length=48, steps=400, learning_rate=1e-2)


def _loss(model: LanguageModel, tokens: Tensor, targets: Tensor) -> Tensor:
    with torch.autocast(tokens.device.type, torch.bfloat16, enabled=tokens.is_cuda):
        logits = model(tokens)
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def _shifted(windows: Tensor) -> Examples:
    return windows[:, :-1].long(), windows[:, 1:].long()


def random_windows(data: Tensor, recipe: Recipe) -> Examples:
    windows = data.unfold(0, recipe.length + 1, 1)
    return _shifted(windows[torch.randint(len(windows), (recipe.batch,), device=data.device)])


def optimize(
    model: nn.Module, next_loss: Callable[[], Tensor], steps: int, learning_rate: float
) -> Iterator[Tensor]:
    """Takes one step of AdamW for each loss that it yields."""
    exempt, named = without_weight_decay(model), dict(model.named_parameters())
    groups = [
        {"params": [p for name, p in named.items() if name not in exempt], "weight_decay": 0.1},
        {"params": [p for name, p in named.items() if name in exempt], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, learning_rate, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda i: min((i + 1) / 20, 0.55 + 0.45 * math.cos(math.pi * i / steps))
    )
    for _ in range(steps):
        loss = next_loss()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        yield loss.detach()


def train(
    model: LanguageModel, draw: Callable[[], Examples], recipe: Recipe, compiled: bool = False
) -> Iterator[Tensor]:
    """Takes one step for each loss that it yields."""
    loss_of = torch.compile(_loss, fullgraph=True) if compiled else _loss
    return optimize(model, lambda: loss_of(model, *draw()), recipe.steps, recipe.learning_rate)


@torch.no_grad()
def mean_loss(
    loss_of: Callable[[Tensor, Tensor], Tensor], data: Tensor, length: int, batch: int
) -> float:
    """Over `data`, cut into rows of `length`. `loss_of` takes the `Examples` of `batch` rows."""
    windows = data.unfold(0, length + 1, length)
    parts = windows.split(batch)
    return sum(float(loss_of(*_shifted(part))) * len(part) for part in parts) / len(windows)


def evaluate(model: LanguageModel, data: Tensor, recipe: Recipe) -> float:
    """The mean loss on `data`, in nats for each byte."""
    return mean_loss(partial(_loss, model), data, min(recipe.length, len(data) - 1), batch=128)
