"""Trains and measures every model from every seed, and writes the record."""

import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from ..corpus import read_corpus
from . import measures
from .recipe import RECIPE, Recipe
from .training import build, convert, train

SEEDS = 0, 1, 2
SOURCE = "full attention"  # of the converted models


class Comparison(NamedTuple):
    recipe: Recipe
    trial: measures.Trial
    corpus: Tensor

    def run(self, name: str, seed: int, source: Any = None) -> tuple[Any, dict[str, Any]]:
        """A trained model and its figures. A converted one starts from the weights `source`."""
        recipe, trial = self.recipe, self.trial
        text, held_out = self.corpus.tensor_split([-trial.held_out_tokens])
        torch.manual_seed(seed)
        if source is None:
            model, steps = build(recipe, name), recipe.steps
        else:
            model, steps = convert(recipe, name, source), recipe.tuning_steps
        model.to(text.device)
        losses = train(model, recipe, text, steps)
        for _ in tqdm(losses, f"{name}, seed {seed}", steps, leave=False, disable=None):
            pass
        figures = measures.quality(model, recipe, trial, held_out)
        if name == "memory":
            figures["decoding_losses"] = measures.decoding_losses(model, recipe, trial, held_out)
        figures["tokens_per_second"] = measures.tokens_per_second(model, recipe, text)
        return model, figures

    def run_all(self, seeds: tuple[int, ...]) -> dict[str, list[dict[str, Any]]]:
        """For each model, the figures of each seed."""
        results: dict[str, list[dict[str, Any]]] = {}
        sources: dict[int, dict[str, Tensor]] = {}
        for name in (*self.recipe.models(), *self.recipe.conversions()):
            torch.compiler.reset()
            for seed in seeds:
                source = sources[seed] if name in self.recipe.conversions() else None
                model, figures = self.run(name, seed, source)
                results.setdefault(name, []).append(figures)
                if name == SOURCE:
                    sources[seed] = model.state_dict()
        return results


if __name__ == "__main__":
    path = Path(sys.argv[1])
    corpus = read_corpus(RECIPE.vocabulary.subwords).cuda()
    results = Comparison(RECIPE, measures.TRIAL, corpus).run_all(SEEDS)
    record = {"card": torch.cuda.get_device_name(), "subwords": len(corpus), "models": results}
    path.write_text(json.dumps(record, indent=1) + "\n")
