"""Whether the memory earns its place: `python -m sdm_ops.tools.bench.recall JSON`, on a GPU.

It trains a small hybrid to recall values by their keys, and the same model with no memory. Then it
finds what decoding in each dtype of pool does to the loss, there and on the demo's text.
"""

import copy
import dataclasses
import itertools
import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from ...hybrid.architecture import POOL_DTYPES
from ...hybrid.language_model import LanguageModel
from .. import demo
from ..demo.model import small_hybrid
from ..demo.server import Request, Server
from ..demo.train import GPU_RECIPE, Examples, Recipe, logits_of, random_windows, train

KEYS = VALUES = FILLERS = 64  # tokens of each kind, in that order
IGNORED = -100
MOST_PAIRS = 32
TRAINED_LENGTHS, TESTED_LENGTHS = (32, 64, 256, 1024), (256, 1024, 8192)
_SMALL = small_hybrid(width=64, window=8, slots=1024, entries=32)
ARCHITECTURE = dataclasses.replace(
    _SMALL,
    num_hidden_layers=2,
    memory_layers=[1],
    memory={**_SMALL.memory, "query_batchnorm": True},
)
# Shorter sequences come in larger batches, of as many tokens.
RECIPE = Recipe(ARCHITECTURE, batch=8, length=1024, steps=2500, learning_rate=3e-3)
DECODED_ROWS, DECODED_LENGTH = 8, 2048


def recall_task(B: int, T: int, device: torch.device) -> tuple[Examples, Tensor]:
    """Each key and its value stand side by side twice, at random places among fillers.

    The only targets are the values' second appearances. Also gives, at those places, how far back
    the first one lies.
    """
    pairs = min(T // 6, MOST_PAIRS)
    keys = torch.rand(B, KEYS, device=device).topk(pairs).indices
    values = KEYS + torch.randint(VALUES, (B, pairs), device=device)
    places = torch.rand(B, T // 2, device=device).topk(2 * pairs).indices.view(B, 2, pairs)
    first, second = 2 * places.amin(1), 2 * places.amax(1)
    tokens = KEYS + VALUES + torch.randint(FILLERS, (B, T), device=device)
    for place in (first, second):
        tokens.scatter_(1, place, keys).scatter_(1, place + 1, values)
    targets = torch.full_like(tokens, IGNORED).scatter_(1, second, values)
    return (tokens, targets), torch.zeros_like(tokens).scatter_(1, second, second - first - 1)


def trained(recipe: Recipe, draw: Callable[[], Examples], device: torch.device) -> LanguageModel:
    torch.manual_seed(0)
    model = LanguageModel(recipe.architecture).to(device)
    for _ in tqdm(train(model, draw, recipe), total=recipe.steps, leave=False, disable=None):
        pass
    return model.eval()


@torch.no_grad()
def recall_by_distance(
    model: LanguageModel, tasks: list[tuple[Examples, Tensor]]
) -> dict[int, float]:
    """The share of right answers, by the power of two that their distance is just under."""
    right, bins = [], []
    for (tokens, targets), distances in tasks:
        asked = targets != IGNORED
        right.append((logits_of(model, tokens).argmax(-1) == targets)[asked])
        bins.append(2 ** (distances[asked].log2().long() + 1))
    all_right, all_bins = torch.cat(right).float(), torch.cat(bins)
    return {end: float(all_right[all_bins == end].mean()) for end in all_bins.unique().tolist()}


def decoded_logits(model: LanguageModel, tokens: Tensor) -> Tensor:
    """Those that follow each of `tokens [B, T]`, when they are fed one at a time."""
    (B, T), seen = tokens.shape, []
    following = itertools.cycle(tokens.roll(-1, 1).T)

    def follow(logits: Tensor) -> Tensor:
        seen.append(logits.clone())
        return next(following)

    server = Server(model, B, T + 1, captured=tokens.is_cuda)
    list(server.serve((Request(row[:1], T + 1) for row in tokens.tolist()), follow))
    return torch.stack(seen, 1)


@torch.no_grad()
def losses_by_pool(model: LanguageModel, tokens: Tensor, targets: Tensor) -> dict[str, float]:
    """Of the model in bfloat16: by its training forward, and then by decoding."""
    model = copy.deepcopy(model).freeze(torch.bfloat16)
    logits = {"training forward": model(tokens)}
    for name in POOL_DTYPES:
        model.model.follow(dataclasses.replace(model.architecture, pool_dtype=name))
        logits[name] = decoded_logits(model, tokens)
    return {name: float(F.cross_entropy(x.mT, targets)) for name, x in logits.items()}


def on_recall(memory_layers: list[int], recipe: Recipe, device: torch.device) -> dict[str, Any]:
    architecture = dataclasses.replace(recipe.architecture, memory_layers=memory_layers)
    tokens = recipe.batch * recipe.length
    tasks = (recall_task(tokens // T, T, device)[0] for T in itertools.cycle(TRAINED_LENGTHS))
    model = trained(recipe._replace(architecture=architecture), tasks.__next__, device)
    recall = recall_by_distance(model, [recall_task(128, T, device) for T in TESTED_LENGTHS])
    examples, _ = recall_task(DECODED_ROWS, DECODED_LENGTH, device)
    return {"recall": recall, "losses": losses_by_pool(model, *examples) if memory_layers else None}


def on_text(device: torch.device) -> dict[str, Any]:
    data = torch.tensor(list(demo.read_text(None)), device=device)
    held_out = DECODED_ROWS * (DECODED_LENGTH + 1)
    model = trained(GPU_RECIPE, partial(random_windows, data[:-held_out], GPU_RECIPE), device)
    rows = data[-held_out:].view(DECODED_ROWS, -1)
    return {"losses": losses_by_pool(model, rows[:, :-1], rows[:, 1:])}


EXPERIMENTS: dict[str, Callable[[torch.device], dict[str, Any]]] = {
    "hybrid": partial(on_recall, [1], RECIPE),
    "no memory": partial(on_recall, [], RECIPE),
    "text": on_text,
}

if __name__ == "__main__":
    results = {name: run(torch.device("cuda")) for name, run in EXPERIMENTS.items()}
    record = {"card": torch.cuda.get_device_name(), **results}
    Path(sys.argv[1]).write_text(json.dumps(record, indent=1) + "\n")
