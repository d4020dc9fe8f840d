"""`sdm-ops demo`: trains a small byte-level model with memory layers, then generates from it."""

import sys
import time
from pathlib import Path

import torch

from .generate import Decoder
from .model import Model
from .train import CPU_RECIPE, GPU_RECIPE, evaluate, train

__all__: list[str] = []

MIN_CHARACTERS, MAX_CHARACTERS = 2_000, 100_000_000
_MOST_HELD_OUT = 50_000
_PROMPT_BYTES, _SAMPLE_BYTES = 64, 500


def read_text(path: Path | None) -> bytes:
    """The file, or the Python manual, as UTF-8 with plain newlines."""
    if path is None:
        from pydoc_data.topics import topics

        # Some topics quote others whole. Left in, they would put training text among the held out.
        return "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))).encode()
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS + 1)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error.reason}): save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{path} holds NUL bytes, so it is not UTF-8 text: save it as UTF-8")
    if not MIN_CHARACTERS <= len(text) <= MAX_CHARACTERS:
        found = f"{len(text):,}" if len(text) < MIN_CHARACTERS else "more"
        raise ValueError(
            f"expected {MIN_CHARACTERS:,} to {MAX_CHARACTERS:,} characters in {path}, got {found}"
        )
    return text.encode()


def _show_progress(step: int, steps: int, loss: torch.Tensor) -> None:
    """Redraws one line on a terminal, and writes ten lines to a log."""
    redraw = sys.stderr.isatty()
    if step == steps or step % max(1, steps // (100 if redraw else 10)) == 0:
        bar = f"[{'#' * (30 * step // steps):-<30}] step {step}/{steps}, loss {float(loss):.3f}"
        print(bar, end="\r" if redraw and step < steps else "\n", file=sys.stderr, flush=True)


def run(text: bytes, steps: int | None = None) -> None:
    gpu = torch.cuda.is_available()
    device, recipe = torch.device("cuda" if gpu else "cpu"), GPU_RECIPE if gpu else CPU_RECIPE
    recipe = recipe._replace(steps=steps or recipe.steps)
    data = torch.frombuffer(bytearray(text), dtype=torch.uint8).to(device)
    split = len(data) - min(len(data) // 10, _MOST_HELD_OUT)
    torch.manual_seed(0)
    model = Model(recipe.config, recipe.layers).to(device)
    if gpu:
        print(f"On {torch.cuda.get_device_name()}, with torch.compile(fullgraph=True).")
        print("The first step compiles, which can take a minute.")
    else:
        print("No GPU found: running a tiny model on the CPU, through the plain PyTorch ops.")
    size = sum(p.numel() for p in model.parameters())
    print(f"Training {size:,} parameters on {split:,} bytes.", flush=True)

    began = time.perf_counter()
    for step, loss in enumerate(train(model, data[:split], recipe, compiled=gpu), 1):
        _show_progress(step, recipe.steps, loss)
        if step == 1 < recipe.steps:
            began = time.perf_counter()
    rate = max(recipe.steps - 1, 1) * recipe.batch * recipe.length / (time.perf_counter() - began)
    print(f"Trained at {rate:,.0f} tokens per second.")
    print(f"Held-out loss: {evaluate(model, data[split:], recipe):.3f} nats per byte.")

    decoder = Decoder(model, device, temperature=0.7, captured=gpu)
    decoder.start(data[split : split + _PROMPT_BYTES])
    began = time.perf_counter()
    sample = decoder.take(_SAMPLE_BYTES)
    rate = _SAMPLE_BYTES / (time.perf_counter() - began)
    print(f"Generated at {rate:,.0f} tokens per second{' from a CUDA graph' * gpu}:\n")
    shown = (text[split : split + _PROMPT_BYTES] + sample).decode(errors="replace")
    print("".join(c if c.isprintable() or c in "\n\t" else "?" for c in shown))
