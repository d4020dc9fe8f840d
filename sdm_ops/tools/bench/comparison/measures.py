"""What the comparison measures of a trained model."""

import copy
import itertools
import time
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ....hybrid.architecture import POOL_DTYPES
from ....hybrid.kinds.attention import Attention
from ....hybrid.kinds.delta import Matrices
from ....hybrid.kinds.memory import Banks
from ....models import SDMHybridCache
from ...demo.train import mean_loss
from .documents import IGNORED, TOKENS_OF_A_FACT, Documents, draw
from .recipe import Recipe
from .training import logits_of, train

_WARMING_STEPS, _TIMED_STEPS = 3, 10
_TIMED_SCALE = 8  # times the recipe's tokens, since on its own steps the GPU waits for the host


class Trial(NamedTuple):
    """What every model is asked."""

    distances: tuple[int, ...]  # the tokens of text between the facts and the questions
    facts_at_a_distance: int
    facts: tuple[int, ...]  # each with `distance_of_facts`
    distance_of_facts: int  # more than the windows of all the layers reach together
    questions: int  # in each of those cases
    held_out_tokens: int
    decoded_facts: int


TRIAL = Trial(
    distances=(16, 64, 256, 1024, 4096, 16384),
    facts_at_a_distance=16,
    facts=(16, 32, 64, 128, 256, 512, 1024),
    distance_of_facts=128,
    questions=2048,
    held_out_tokens=2**20,
    decoded_facts=128,
)


def _documents(recipe: Recipe, text: Tensor, count: int, facts: int, distance: int) -> Documents:
    counts = torch.full((count,), facts, device=text.device)
    length = TOKENS_OF_A_FACT * facts + distance
    return draw(recipe.vocabulary, text, counts, length, recipe.vocabulary.keys)


def recall(
    model: Any, recipe: Recipe, text: Tensor, questions: int, facts: int, distance: int
) -> float:
    """The share of questions whose answer is the model's first choice."""
    tokens, targets, _ = _documents(recipe, text, max(questions // facts, 1), facts, distance)
    rows, asked = max(recipe.step_tokens // tokens.shape[1], 1), 2 * facts
    parts = (logits_of(model, part, logits_to_keep=asked) for part in tokens.split(rows))
    chosen = torch.cat([logits.argmax(-1) for logits in parts])
    return (chosen == targets[:, -asked:])[:, ::2].float().mean().item()


def text_loss(model: Any, recipe: Recipe, text: Tensor) -> float:
    """In nats for each subword, on rows as long as the longest documents of training."""

    def loss_of(tokens: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(logits_of(model, tokens).flatten(0, 1).float(), targets.flatten())

    length = max(recipe.lengths)
    return mean_loss(loss_of, text, length, batch=recipe.step_tokens // length)


def state_bytes(model: Any, tokens: Tensor) -> int:
    """Of one request after these tokens, with 16-bit keys and values and float32 recurrent states.

    A compact pool counts with its map and its written slots.
    """
    cache, total = SDMHybridCache(), 0
    model(tokens[None], past_key_values=cache, logits_to_keep=1)
    for mixer, state in zip(model.model.mixers(), cache.states, strict=True):
        if isinstance(mixer, Attention):
            kept = min(mixer.window or len(tokens), len(tokens))
            total += kept * 2 * mixer.kv_heads * mixer.head_dim * torch.bfloat16.itemsize
        elif isinstance(state, Matrices):
            total += sum(part.nbytes for part in state.pool or ())
        elif isinstance(state, Banks):
            _, H, S, D = state.pool.shape
            slot = D * state.pool.dtype.itemsize + torch.int32.itemsize
            total += H * S * torch.int32.itemsize + int(state.pool.used) * slot
    return total


def parameters(model: Any) -> int:
    """Without the embeddings, and without the memories' initial banks, which count as state."""
    named = model.model.layers.named_parameters()
    return sum(x.numel() for name, x in named if not name.endswith("memory.memory"))


def losses_by_pool(model: Any, tokens: Tensor, targets: Tensor) -> dict[str, float]:
    """Of the model in bfloat16: by its training forward, and then by decoding every token."""
    model = copy.deepcopy(model).bfloat16()
    logits = {"training forward": model(tokens, use_cache=False).logits}
    for name in POOL_DTYPES:
        model.config.pool_dtype, cache = name, SDMHybridCache()
        steps = [model(token, past_key_values=cache).logits for token in tokens.split(1, 1)]
        logits[name] = torch.cat(steps, 1)
    return {name: float(F.cross_entropy(x.float().mT, targets)) for name, x in logits.items()}


@torch.no_grad()
def decoding_losses(model: Any, recipe: Recipe, trial: Trial, held_out: Tensor) -> dict[str, float]:
    """`losses_by_pool`, on the answers alone."""
    torch.manual_seed(0)
    facts = trial.decoded_facts
    count = trial.questions // facts
    tokens, targets, _ = _documents(recipe, held_out, count, facts, trial.distance_of_facts)
    answers = targets.where(targets >= recipe.vocabulary.first_value, IGNORED)
    return losses_by_pool(model.eval(), tokens, answers)


@torch.no_grad()
def quality(model: Any, recipe: Recipe, trial: Trial, held_out: Tensor) -> dict[str, Any]:
    """Every model gets the same documents."""
    torch.manual_seed(0)
    asking = model.eval(), recipe, held_out, trial.questions
    return {
        "parameters": parameters(model),
        "by_distance": {x: recall(*asking, trial.facts_at_a_distance, x) for x in trial.distances},
        "by_facts": {x: recall(*asking, x, trial.distance_of_facts) for x in trial.facts},
        "text_loss": text_loss(model, recipe, held_out),
        "state_bytes": state_bytes(model, held_out[: max(recipe.lengths)]),
    }


def tokens_per_second(model: Any, recipe: Recipe, text: Tensor) -> float:
    """Of whole steps of training on a copy, with the optimiser."""
    recipe = recipe._replace(step_tokens=_TIMED_SCALE * recipe.step_tokens)
    losses = train(copy.deepcopy(model), recipe, text, _WARMING_STEPS + _TIMED_STEPS)
    list(itertools.islice(losses, _WARMING_STEPS))[-1].item()
    began = time.perf_counter()
    list(losses)[-1].item()
    return _TIMED_STEPS * recipe.step_tokens / (time.perf_counter() - began)
