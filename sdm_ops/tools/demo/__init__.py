"""`sdm-ops demo`: trains a small byte-level hybrid model, saves it, and generates from it."""

import dataclasses
import shlex
import time
from functools import partial
from pathlib import Path

import torch
from tqdm import tqdm

from ...hybrid.language_model import LanguageModel
from .model import save
from .server import Request, Server
from .train import CPU_RECIPE, GPU_RECIPE, evaluate, random_windows, train

__all__: list[str] = []

MIN_CHARACTERS, MAX_CHARACTERS = 2_000, 100_000_000
_MOST_HELD_OUT = 50_000
_STEPS_PER_REPORT = 10
_REQUESTS, _ROWS, _PROMPT_BYTES, _SAMPLE_BYTES = 12, 8, 64, 500  # the last two at most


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


def _sample(logits: torch.Tensor) -> torch.Tensor:
    return (logits / 0.7).softmax(-1).multinomial(1)[:, 0]


def _generate(model: LanguageModel, text: bytes, captured: bool) -> None:
    """Continues prompts of many lengths from `text`, and shows the longest."""
    requests = []
    for i in range(1, _REQUESTS + 1):
        start = (len(text) - _PROMPT_BYTES) * i // _REQUESTS
        prompt = list(text[start : start + _PROMPT_BYTES * i // _REQUESTS])
        requests.append(Request(prompt, len(prompt) + _SAMPLE_BYTES * i // _REQUESTS))
    new_tokens = sum(request.length - len(request.tokens) for request in requests)
    server = Server(model, _ROWS, requests[-1].length, captured)
    if captured:  # a first round builds the kernels and the graphs
        list(server.serve([Request(r.tokens.copy(), r.length) for r in requests]))
    began = time.perf_counter()
    *_, longest = server.serve(requests, _sample)
    rate = new_tokens / (time.perf_counter() - began)
    how = f"{_REQUESTS} requests, up to {_ROWS} at a time{' from CUDA graphs' * captured}"
    print(f"Served {how}, at {rate:,.0f} tokens per second. The longest:\n")
    shown = bytes(longest.tokens).decode(errors="replace")
    print("".join(c if c.isprintable() or c in "\n\t" else "?" for c in shown))


def run(text: bytes, steps: int | None = None, out: Path | None = None) -> None:
    gpu = torch.cuda.is_available()
    device, recipe = torch.device("cuda" if gpu else "cpu"), GPU_RECIPE if gpu else CPU_RECIPE
    recipe = recipe._replace(steps=steps or recipe.steps)
    data = torch.frombuffer(bytearray(text), dtype=torch.uint8).to(device)
    split = len(data) - min(len(data) // 10, _MOST_HELD_OUT)
    torch.manual_seed(0)
    fp8 = gpu and torch.cuda.get_device_capability() >= (8, 9)
    model = LanguageModel(dataclasses.replace(recipe.architecture, fp8=fp8)).to(device)
    if gpu:
        print(f"On {torch.cuda.get_device_name()}, with {'FP8 layers and ' * fp8}torch.compile.")
        print("The first step compiles, which can take a minute.")
    else:
        print("No GPU found: running a tiny model on the CPU, through the plain PyTorch ops.")
    size = sum(p.numel() for p in model.parameters())
    print(f"Training {size:,} parameters on {split:,} bytes.", flush=True)

    began = time.perf_counter()
    draw = partial(random_windows, data[:split], recipe)
    losses = tqdm(train(model, draw, recipe, compiled=gpu), total=recipe.steps, unit="step")
    for step, loss in enumerate(losses, 1):
        if step % _STEPS_PER_REPORT == 0 or step == recipe.steps:  # reading the loss synchronises
            losses.set_postfix_str(f"loss {float(loss):.3f}", refresh=False)
        if step == 1 < recipe.steps:
            began = time.perf_counter()
    rate = max(recipe.steps - 1, 1) * recipe.batch * recipe.length / (time.perf_counter() - began)
    print(f"Trained at {rate:,.0f} tokens per second.")
    print(f"Held-out loss: {evaluate(model, data[split:], recipe):.3f} nats per byte.")
    if out:
        save(model, out)
    _generate(model.freeze(torch.bfloat16 if gpu else torch.float32), text[split:], gpu)
    if out:
        print(f"\nSaved in {out}. With the extra `vllm` installed, serve it by:")
    else:
        print("\nWith --out FOLDER it is saved, and with the extra `vllm` it can be served by:")
    print(f"    vllm serve {shlex.quote(str(out or 'FOLDER'))}")
