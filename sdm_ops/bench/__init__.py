"""`sdm-ops bench`: checks each case against its reference, then times it."""

import importlib.metadata
import json
from pathlib import Path
from typing import Any

import torch

from . import memory, timing
from .case import PEER_CARD, Case

__all__: list[str] = []

FAMILIES = {"memory": memory}
_COLUMNS = {
    "us": ("time, us", "{:,.1f}"),
    "ceiling_share": ("of ceiling", "{:.0%}"),
    "peak_mib": ("peak, MiB", "{:,.0f}"),
    "kept_mib": ("kept, MiB", "{:,.0f}"),
    "error": ("error", "{:.1e}"),
    "torch_us": ("PyTorch, us", "{:,.1f}"),
    "peer_us": ("peer, us", "{:,.1f}"),
}


def _measure(case: Case, ceiling: float) -> dict[str, Any]:
    """A wrong result is reported, and not timed."""
    torch.manual_seed(0)
    work = case.build()
    errors = work.errors()
    if not all(error <= work.tolerance for error in errors.values()):
        return {"correct": False, "errors": errors}
    us = timing.microseconds(work.calls)
    return {
        "correct": True,
        "errors": errors,
        "error": max(errors.values()),
        "us": us,
        "ceiling_share": work.least_bytes / us / ceiling,
        "peak_mib": timing.memory_bytes(work.calls[0])[0] / 2**20,
        "kept_mib": timing.memory_bytes(work.forward)[1] / 2**20 if work.forward else None,
        "torch_us": timing.microseconds(work.baseline) if work.baseline else None,
        "peer_us": case.peer_us if torch.cuda.get_device_name() == PEER_CARD else None,
    }


def format_row(row: dict[str, Any]) -> str:
    if "skipped" in row:
        return f"{row['case']:24}skipped: {row['skipped']}"
    if not row["correct"]:
        return f"{row['case']:24}WRONG, with relative errors {row['errors']}"
    cells = (
        "-" if row[key] is None else form.format(row[key]) for key, (_, form) in _COLUMNS.items()
    )
    return f"{row['case']:24}" + "".join(f"{cell:>13}" for cell in cells)


def select(family: str | None, part: str) -> list[tuple[str, str]]:
    """The (family, case) pairs whose case name contains `part`."""
    families = [family] if family else FAMILIES
    return [(f, name) for f in families for name in FAMILIES[f].CASES if part in name]


def run(cases: list[tuple[str, str]], json_path: Path | None) -> bool:
    """Prints a row for each case, keeping `json_path` current. Returns whether none was wrong."""
    card, ceiling = torch.cuda.get_device_name(), timing.copy_ceiling()
    versions = {name: importlib.metadata.version(name) for name in ("torch", "triton")}
    rows: list[dict[str, Any]] = []
    report = {"card": card, **versions, "copy_gb_per_s": ceiling / 1e3, "cases": rows}
    print(f"{card}, copying at {ceiling / 1e3:,.0f} GB/s. Peer times are recorded, on {PEER_CARD}.")
    print(f"{'case':24}" + "".join(f"{title:>13}" for title, _ in _COLUMNS.values()))
    for family, name in cases:
        try:
            result = _measure(FAMILIES[family].CASES[name], ceiling)
        except torch.OutOfMemoryError:
            result = {"skipped": "it does not fit in this card's free memory"}
        rows.append({"family": family, "case": name, "peer": FAMILIES[family].PEER, **result})
        print(format_row(rows[-1]), flush=True)
        if json_path:
            json_path.write_text(json.dumps(report, indent=1) + "\n")
    return all(row.get("correct", True) for row in rows)
