"""The comparison's documents. Each states some facts, goes on with text, and asks for every fact.

A fact is a key followed by its value. A question is the key again, and the value is its answer.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .recipe import Recipe, Vocabulary

IGNORED = -100
TOKENS_OF_A_FACT = 4  # its key and its value, twice
_STEPS_AT_ONCE = 32  # that are drawn together, to spare launches


class Documents(NamedTuple):
    """Each field is `[B, T]`."""

    tokens: Tensor
    targets: Tensor  # the token that follows, where that is text after text, or an answer
    positions: Tensor


def _shuffled(counts: Tensor, size: int) -> Tensor:
    """`[B, size]`: each row begins with the numbers below its count, in a random order."""
    ranks = torch.rand(len(counts), size, device=counts.device)
    return (ranks + 2 * (torch.arange(size, device=counts.device) >= counts[:, None])).argsort()


def draw(
    vocabulary: Vocabulary, text: Tensor, facts: Tensor, length: int, choices: int
) -> Documents:
    """A document for each count in `facts [B]`. Its keys differ, and its questions are shuffled.

    It draws from only the first `choices` keys and values.
    """
    B, device, count = len(facts), text.device, facts[:, None]
    keys = vocabulary.first_key + torch.rand(B, choices, device=device).argsort()
    values = vocabulary.first_value + torch.randint_like(keys, min(choices, vocabulary.values))
    passages = text.unfold(0, length + 1, 1)
    passages = passages[torch.randint(len(passages), (B,), device=device)]

    positions = torch.arange(length + 1, device=device).expand(B, -1)
    into_questions = positions - (length - 2 * count)
    is_stated, is_asked = positions < 2 * count, into_questions >= 0
    place = torch.where(is_asked, into_questions, positions)
    pair = (place // 2).clamp(max=choices - 1)
    fact = _shuffled(facts, choices).gather(1, pair).where(is_asked, pair)
    is_text, is_key = ~(is_stated | is_asked), place % 2 == 0
    tokens = passages.where(is_text, keys.gather(1, fact).where(is_key, values.gather(1, fact)))
    has_target = (is_text[:, :-1] & is_text[:, 1:]) | (is_asked & is_key)[:, :-1]
    return Documents(tokens[:, :-1], tokens[:, 1:].where(has_target, IGNORED), positions[:, :-1])


def _packed_rows(recipe: Recipe, text: Tensor, is_early: bool) -> Documents:
    """A row for each of `_STEPS_AT_ONCE` steps."""
    groups, keys = [], recipe.vocabulary.keys
    for length in recipe.lengths:
        count = _STEPS_AT_ONCE * recipe.step_tokens // len(recipe.lengths) // length
        facts = torch.randint(length // TOKENS_OF_A_FACT + 1, (count,), device=text.device)
        choices = min(length // 2, keys) if is_early else keys
        documents = draw(recipe.vocabulary, text, facts, length, choices)
        groups.append([field.reshape(_STEPS_AT_ONCE, -1) for field in documents])
    return Documents._make(torch.cat(parts, 1) for parts in zip(*groups, strict=True))


def training_steps(recipe: Recipe, text: Tensor, steps: int) -> Iterator[Documents]:
    """One packed row each. A document has any number of facts that fits in it, or none.

    In the first half, short documents draw from few keys and values, which makes the task easier.
    """
    for step in range(steps):
        if (row := step % _STEPS_AT_ONCE) == 0:
            rows = _packed_rows(recipe, text, is_early=step < steps / 2)
        yield Documents._make(field[row : row + 1] for field in rows)
