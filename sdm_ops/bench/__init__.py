"""`sdm-ops bench`: checks each case against its reference, then times it."""

import importlib.metadata
import itertools
import json
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from . import attention, blocksparse, gemm, memory, model, timing
from .case import PEER_CARD, Case
from .ceilings import Ceilings, measure_ceilings

__all__: list[str] = []

FAMILIES = {
    "memory": memory,
    "attention": attention,
    "gemm": gemm,
    "blocksparse": blocksparse,
    "model": model,
}
_COLUMNS = {
    "us": ("time, us", "{:,.1f}"),
    "ceiling_share": ("of ceiling", "{:.0%}"),
    "peak_mib": ("peak, MiB", "{:,.0f}"),
    "kept_mib": ("kept, MiB", "{:,.0f}"),
    "error": ("error", "{:.1e}"),
    "peer_us": ("peer, us", "{:,.1f}"),
    "tokens_per_s": ("tokens/s", "{:,.0f}"),
}


def _columns(family: str) -> dict[str, tuple[str, str]]:
    unused = "tokens_per_s" if FAMILIES[family].PEER else "peer_us"
    return {key: column for key, column in _COLUMNS.items() if key != unused}


def _measure(case: Case, ceilings: Ceilings) -> dict[str, Any]:
    """A wrong result is reported, and not timed."""
    torch.manual_seed(0)
    work = case.build()
    errors = work.errors()
    if not all(error <= work.tolerance for error in errors.values()):
        return {"correct": False, "errors": errors}
    us = timing.microseconds(work.calls, work.captured)
    return {
        "correct": True,
        "errors": errors,
        "error": max(errors.values()),
        "us": us,
        "ceiling_share": ceilings.least_us(work) / us,
        "tokens_per_s": work.tokens and work.tokens / us * 1e6,
        "peak_mib": timing.memory_bytes(work.calls[0])[0] / 2**20,
        "kept_mib": timing.memory_bytes(work.forward)[1] / 2**20 if work.forward else None,
        "baselines_us": {name: timing.microseconds(c) for name, c in work.baselines.items()},
        "peer_us": case.peer_us if torch.cuda.get_device_name() == PEER_CARD else None,
    }


def _line(name: str, cells: Iterable[str]) -> str:
    return f"{name:32}" + "".join(f"{cell:>13}" for cell in cells)


def format_row(row: dict[str, Any]) -> str:
    if "skipped" in row:
        return _line(row["case"], [f"skipped: {row['skipped']}"])
    if not row["correct"]:
        return _line(row["case"], [f"WRONG, with relative errors {row['errors']}"])
    cells = [(row[key], form) for key, (_, form) in _columns(row["family"]).items()]
    cells += [(row["baselines_us"].get(b), "{:,.1f}") for b in FAMILIES[row["family"]].BASELINES]
    return _line(row["case"], ("-" if x is None else form.format(x) for x, form in cells))


def select(family: str | None, part: str) -> list[tuple[str, str]]:
    """The (family, case) pairs whose case name contains `part`."""
    families = [family] if family else FAMILIES
    return [(f, name) for f in families for name in FAMILIES[f].CASES if part in name]


def run(cases: list[tuple[str, str]], json_path: Path | None) -> bool:
    """Prints a row for each case, keeping `json_path` current. Returns whether none was wrong."""
    card, ceilings = torch.cuda.get_device_name(), measure_ceilings()
    versions = {name: importlib.metadata.version(name) for name in ("torch", "triton")}
    rows: list[dict[str, Any]] = []
    report = {"card": card, **versions, "ceilings": ceilings._asdict(), "cases": rows}
    print(f"{card}: {ceilings.describe()}.\nPeer times are recorded, on {PEER_CARD}.")
    for title, names in itertools.groupby(cases, lambda case: case[0]):
        family, gains = FAMILIES[title], []
        heads = [head for head, _ in _columns(title).values()]
        print("\n" + _line(title, (*heads, *family.BASELINES)))
        for _, name in names:
            try:
                result = _measure(family.CASES[name], ceilings)
            except torch.OutOfMemoryError:
                result = {"skipped": "it does not fit in this card's free memory"}
            except NotImplementedError as error:
                result = {"skipped": str(error)}
            rows.append({"family": title, "case": name, "peer": family.PEER, **result})
            print(format_row(rows[-1]), flush=True)
            if result.get("peer_us") and family.CASES[name].in_mean:
                gains.append(result["peer_us"] / result["us"])
            if json_path:
                json_path.write_text(json.dumps(report, indent=1) + "\n")
        if gains:
            mean = statistics.geometric_mean(gains)
            print(f"{mean:.2f}x {family.PEER}, as the geometric mean of {len(gains)} cases")
    return all(row.get("correct", True) for row in rows)
