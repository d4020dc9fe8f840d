"""`sdm-ops bench`: checks each case against its reference, then times it beside PyTorch."""

import importlib.metadata
import itertools
import json
import statistics
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from . import (
    attention,
    blocksparse,
    compact,
    delta,
    gemm,
    host,
    invariant,
    journal,
    memory,
    mlp,
    model,
    moe,
    prefill,
    product,
    sparse_attention,
    sweep,
    timing,
    topk,
    varlen,
)
from .case import PEER_CARD, Case
from .ceilings import Ceilings, measure_ceilings

__all__: list[str] = []

Row = dict[str, Any]

FAMILIES: dict[str, Any] = {
    "host": host,
    "memory": memory,
    "journal": journal,
    "compact": compact,
    "delta": delta,
    "attention": attention,
    "invariant": invariant,
    "prefill": prefill,
    "sweep": sweep,
    "varlen": varlen,
    "topk": topk,
    "gemm": gemm,
    "product": product,
    "moe": moe,
    "mlp": mlp,
    "blocksparse": blocksparse,
    "sparse_attention": sparse_attention,
    "model": model,
}
_COLUMNS = {
    "us": ("time, us", "{:,.1f}"),
    "ceiling_share": ("of ceiling", "{:.0%}"),
    "peak_mib": ("peak, MiB", "{:,.0f}"),
    "kept_mib": ("kept, MiB", "{:,.0f}"),
    "error": ("error", "{:.1e}"),
    "tokens_per_s": ("tokens/s", "{:,.0f}"),
}


def _measure(case: Case, ceilings: Ceilings, sustained: bool = False) -> Row:
    """A wrong result is reported, and not timed."""
    torch.manual_seed(0)
    work = case.build()
    errors = work.errors()
    if not all(error <= work.tolerance for error in errors.values()):
        return {"correct": False, "errors": errors}
    us = work.timer(work.calls, sustained)
    baselines_us = {name: work.timer(calls, sustained) for name, calls in work.baselines.items()}
    # Peers were recorded in bursts, on one type of card, and mean nothing elsewhere.
    peer_applies = torch.cuda.get_device_name() == PEER_CARD and not sustained
    return {
        "correct": True,
        "errors": errors,
        "error": max(errors.values()),
        "us": us,
        "ceiling_share": ceilings.least_us(work) / us,
        "tokens_per_s": work.tokens and work.tokens / us * 1e6,
        "peak_mib": timing.memory_bytes(work.calls[0])[0] / 2**20,
        "kept_mib": timing.memory_bytes(work.forward)[1] / 2**20 if work.forward else None,
        "baselines_us": baselines_us,
        "baselines_peak_mib": {
            name: timing.memory_bytes(calls[0])[0] / 2**20 for name, calls in work.baselines.items()
        },
        "speed_up": min(baselines_us.values()) / us if baselines_us else None,
        "peer_us": case.peer_us if peer_applies else None,
    }


def _row(title: str, name: str, ceilings: Ceilings, sustained: bool) -> Row:
    try:
        result = _measure(FAMILIES[title].CASES[name], ceilings, sustained)
    except torch.OutOfMemoryError:
        result = {"skipped": "it does not fit in this card's free memory"}
    except NotImplementedError as error:
        result = {"skipped": str(error)}
    return {"family": title, "case": name, "peer": FAMILIES[title].PEER, **result}


def _line(name: str, cells: Iterable[str]) -> str:
    return f"{name:32}" + "".join(f"{cell:>14}" for cell in cells)


def _heading(title: str, with_peer: bool) -> str:
    family = FAMILIES[title]
    heads = [_COLUMNS[key][0] for key in family.COLUMNS]
    if family.BASELINES:
        heads += [*family.BASELINES, "speed-up"]
    return _line(title, [*heads, "recorded peer"] if with_peer else heads)


def format_row(row: Row, with_peer: bool = False) -> str:
    if "skipped" in row:
        return _line(row["case"], [f"skipped: {row['skipped']}"])
    if not row["correct"]:
        return _line(row["case"], [f"WRONG, with relative errors {row['errors']}"])
    family = FAMILIES[row["family"]]
    cells = [(row[key], _COLUMNS[key][1]) for key in family.COLUMNS]
    if family.BASELINES:
        cells += [(row["baselines_us"].get(name), "{:,.1f}") for name in family.BASELINES]
        cells.append((row["speed_up"], "{:.2f}x"))
    if with_peer:
        cells.append((row["peer_us"], "{:,.1f}"))
    return _line(row["case"], ("-" if x is None else form.format(x) for x, form in cells))


def _against_peer(title: str, rows: list[Row]) -> str | None:
    family = FAMILIES[title]
    counted = (row for row in rows if row["family"] == title and family.CASES[row["case"]].in_mean)
    gains = [row["peer_us"] / row["us"] for row in counted if row.get("peer_us")]
    if not gains:
        return None
    mean = f"the geometric mean of {len(gains)} cases"
    return f"{statistics.geometric_mean(gains):.2f}x the recorded times of {family.PEER}, as {mean}"


def _show(text: str) -> None:
    tqdm.write(text)
    sys.stdout.flush()


def select(family: str | None, part: str) -> list[tuple[str, str]]:
    """The (family, case) pairs whose case name contains `part`."""
    families = [family] if family else FAMILIES
    return [(f, name) for f in families for name in FAMILIES[f].CASES if part in name]


def run(cases: list[tuple[str, str]], json_path: Path | None, sustained: bool = False) -> bool:
    """Prints a row for each case, keeping `json_path` current. Returns whether none was wrong."""
    card, ceilings = torch.cuda.get_device_name(), measure_ceilings(sustained)
    versions = {name: importlib.metadata.version(name) for name in ("torch", "triton")}
    rows: list[Row] = []
    report = {"card": card, **versions, "sustained": sustained, "ceilings": ceilings._asdict()}
    peers_apply = card == PEER_CARD and not sustained
    _show(f"{card}{', under sustained load' * sustained}: {ceilings.describe()}.")
    _show("Baselines are timed in this run, in us, and the speed-up is over the quickest.")
    if peers_apply:
        _show("A recorded peer was not: its time is from another card of this type.")

    with tqdm(total=len(cases), unit="case", leave=False, disable=None) as progress:
        for title, group in itertools.groupby(cases, lambda case: case[0]):
            with_peer = peers_apply and FAMILIES[title].PEER is not None
            _show("\n" + _heading(title, with_peer))
            for _, name in group:
                rows.append(_row(title, name, ceilings, sustained))
                _show(format_row(rows[-1], with_peer))
                progress.update()
                if json_path:
                    json_path.write_text(json.dumps(report | {"cases": rows}, indent=1) + "\n")
            if summary := _against_peer(title, rows):
                _show(summary)
    return all(row.get("correct", True) for row in rows)
