"""`sdm-ops recall`: how well a saved model repeats facts from earlier in its prompt."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from . import report

DISTANCES, FACTS, TRIALS = (64, 256, 1024, 4096), (1, 4, 16, 64, 256), 8
MAX_TRIALS = 1024
_FACTS_AT_A_DISTANCE = 4


def run(
    folder: Path, distances: Sequence[int], facts: Sequence[int], trials: int, json_file: Path,
    chart_file: Path,
) -> None:  # fmt: skip
    from .measure import load, measure

    model, task = load(folder)
    cases = {
        "by_distance": [(_FACTS_AT_A_DISTANCE, distance) for distance in sorted(set(distances))],
        "by_facts": [(count, 0) for count in sorted(set(facts))],
    }
    record: dict[str, Any] = {"model": folder.resolve().name, **{name: [] for name in cases}}
    with tqdm(
        total=trials * sum(map(len, cases.values())), unit="prompt", disable=None
    ) as progress:
        for name, sizes in cases.items():
            for count, distance in sizes:
                prompts = [task.prompt(count, distance, seed) for seed in range(trials)]
                found = measure(model, prompts, progress)
                record[name].append({"facts": count, "distance": distance, **found})
    json_file.write_text(json.dumps(record, indent=1) + "\n")
    chart_file.write_text(report.chart(record), encoding="utf-8", errors="replace")
    print(f"{report.table(record)}\nWrote {json_file} and {chart_file}.")
