"""The prompts of `sdm-ops recall`: some facts, then filler, and then questions on the facts."""

import itertools
import random
from collections.abc import Callable
from typing import NamedTuple

from .. import demo

_SYLLABLES = [consonant + vowel for consonant in "bdklmnrt" for vowel in "aiou"]
_CODES = range(1000, 10000)
_MOST_QUESTIONS = 4  # in one prompt
MAX_FACTS, MAX_DISTANCE = 8192, 2**20


class Prompt(NamedTuple):
    tokens: list[int]
    answers: list[slice]  # of the tokens


class Task:
    def __init__(self, encode: Callable[[str], list[int]], start: list[int]) -> None:
        """`start` is the tokens with which any text begins."""
        self.encode, self.start = encode, start
        self.names = ["".join(parts) for parts in itertools.product(_SYLLABLES, repeat=3)]
        self.filler = encode(demo.read_text(None).decode())

    def prompt(self, facts: int, distance: int, seed: int) -> Prompt:
        """`distance` is the tokens of filler. A question repeats a fact up to its code."""
        draw = random.Random(seed)
        stated = [
            (self.encode(f"\nThe code of {name} is"), self.encode(f" {code}"), self.encode("."))
            for name, code in zip(
                draw.sample(self.names, facts), draw.sample(_CODES, facts), strict=True
            )
        ]
        tokens = self.start + [token for fact in stated for part in fact for token in part]
        first, answers = draw.randrange(len(self.filler)), []
        tokens += itertools.islice(itertools.cycle(self.filler), first, first + distance)
        for question, code, ending in draw.sample(stated, min(facts, _MOST_QUESTIONS)):
            tokens += question
            answers.append(slice(len(tokens), len(tokens) + len(code)))
            tokens += code + ending
        return Prompt(tokens, answers)
