"""Builds, converts and trains the comparison's models, through the names that users have."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Phi3Config, Phi3ForCausalLM

from ....models import SDMHybridConfig, SDMHybridForCausalLM, add_memory
from ...demo.train import optimize
from .documents import Documents, training_steps
from .recipe import Recipe

_MAX_POSITIONS = 2**20


def _shared_fields(recipe: Recipe) -> dict[str, Any]:
    return recipe.sizes | dict(
        vocab_size=sum(recipe.vocabulary),
        tie_word_embeddings=True,
        rms_norm_eps=1e-6,
        max_position_embeddings=_MAX_POSITIONS,
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),
    )


def build(recipe: Recipe, name: str) -> SDMHybridForCausalLM:
    fields: dict[str, Any] = dict(sliding_window=recipe.window, memory_layers=[])
    fields |= _shared_fields(recipe) | recipe.models()[name]
    return SDMHybridForCausalLM(SDMHybridConfig(**fields))


def convert(recipe: Recipe, name: str, weights: dict[str, Tensor]) -> SDMHybridForCausalLM:
    """`weights` are those of the model with full attention, which is a Phi-3 in all but name."""
    source = Phi3ForCausalLM(Phi3Config(**_shared_fields(recipe)))
    source.load_state_dict(weights)
    layers = recipe.conversions()[name]
    return add_memory(source, layers, recipe.memory, sliding_window=recipe.window)


def logits_of(model: Any, tokens: Tensor, **options: Any) -> Tensor:
    with torch.autocast(tokens.device.type, torch.bfloat16, enabled=tokens.is_cuda):
        return model(tokens, use_cache=False, **options).logits


def _loss(model: Any, step: Documents, first_value: int) -> Tensor:
    """The mean over the text, plus the mean over the answers."""
    logits = logits_of(model, step.tokens, position_ids=step.positions)
    losses = F.cross_entropy(logits[0].float(), step.targets[0], reduction="none")
    is_answer = step.targets[0] >= first_value
    kinds = torch.stack([(step.targets[0] >= 0) & ~is_answer, is_answer])
    return ((losses * kinds).sum(1) / kinds.sum(1).clamp(min=1)).sum()


def train(model: Any, recipe: Recipe, text: Tensor, steps: int) -> Iterator[Tensor]:
    """Takes one step for each loss that it yields. On a GPU, the loss is compiled."""
    loss_of = torch.compile(_loss, fullgraph=True, dynamic=False) if text.is_cuda else _loss
    rows, first_value = training_steps(recipe, text, steps), recipe.vocabulary.first_value
    return optimize(
        model.train(), lambda: loss_of(model, next(rows), first_value), steps, recipe.learning_rate
    )
