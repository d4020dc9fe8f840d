"""The cases for sparse delta memory, all in bfloat16."""

import gzip
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ...memory.config import MemoryConfig
from ...memory.inputs import Tokens
from ...memory.layer import SparseDeltaMemory
from ...memory.ops import _product_key_topk_backward, memory_scan, memory_step, product_key_topk
from ...runtime.backend import reference_ops
from .case import Case, Workload, cold_sets, normal, relative_error
from .timing import COLD_BYTES, eagerly

PEER = "sparse-delta-memory 2.0.0"
BASELINES = ("PyTorch",)
COLUMNS = ("us", "ceiling_share", "peak_mib", "kept_mib", "error")
FLAGSHIP_LAYER = MemoryConfig(2048, 2, 65536, output_gate=True, normalize_readings=True)
_CHECKED_TOKENS = 4200  # of the first sequence: into a third chunk, and seconds for the token loop


class Sizes(NamedTuple):
    B: int = 1
    H: int = 2
    T: int = 32768
    D: int = 1024
    S: int = 65536
    W: int = 64
    slots: str = "uniform"
    shared_bank: bool = False  # in training, by all the rows of the batch


# The two shapes of the memory in the paper's 1.5B model.
_HEADS16 = Sizes(B=4, H=16, T=8192, D=120, S=57600, slots="heads16", shared_bank=True)
_HEADS2 = _HEADS16._replace(H=2, D=960, slots="heads2")

SIZES = {
    "heads16": _HEADS16,
    "heads2": _HEADS2,
    "uniform16": _HEADS16._replace(slots="uniform"),
    "text": Sizes(slots="text"),
    "flagship": Sizes(),
    "batch": Sizes(B=4, T=8192),
    "wide": Sizes(B=2, T=8192, W=128),
    "skewed": Sizes(slots="skewed"),
    "repeated": Sizes(slots="repeated"),
    "small": Sizes(4, 8, 4096, 128, 4096, 32),
}


def _text_slots(T: int, H: int) -> list[Tensor]:
    """`k_idx` and `q_idx` as one head of a trained model chose them: see docs/performance.md."""
    recorded = torch.load(Path(__file__).with_name("text_slots.pt"))
    length = len(recorded["k_idx"])
    rows = (torch.arange(T)[:, None] + length // 2 * torch.arange(H)) % length
    return [recorded[name].int()[rows][None].cuda() for name in ("k_idx", "q_idx")]


def _subword_slots(name: str, B: int, T: int, H: int) -> list[Tensor]:
    """The same for a layer of a subword model. The file holds each slot's step from the last."""
    with gzip.open(Path(__file__).with_name("subword_slots.pt.gz")) as file:
        recorded = torch.load(file)
    heads, length, _ = recorded[f"{name}_k"].shape
    streams = torch.arange(B * H, device="cuda").view(B, 1, H)
    rows = (torch.arange(T, device="cuda")[:, None] + 512 * streams) % length
    slots = (recorded[f"{name}_{kind}"].int().cuda().cumsum(-1).int() for kind in "kq")
    return [x[streams % heads, rows] for x in slots]


def make_tokens(sizes: Sizes) -> Tokens[Tensor]:
    B, H, T, D, S, W, slots, _ = sizes
    side = math.isqrt(S)

    def select() -> tuple[Tensor, Tensor]:
        scores = normal(B, T, H, 2 * side)
        if slots == "skewed":
            scores += normal(B, 1, H, 2 * side)
        values, chosen = product_key_topk(scores, (side, side), W)
        return chosen, values.softmax(-1)

    (k_idx, k), (q_idx, q) = select(), select()
    if slots == "repeated":
        k_idx = q_idx = k_idx[:, :1].repeat(1, T, 1, 1)
    if slots == "text":
        k_idx, q_idx = _text_slots(T, H)
    if slots in ("heads16", "heads2"):
        k_idx, q_idx = _subword_slots(slots, B, T, H)
    beta, g = torch.rand(2, B, T, H, device="cuda")
    return Tokens(k_idx, k, normal(B, T, H, D), beta, -0.1 * g, q_idx, q)


def make_banks(sizes: Sizes) -> Tensor:
    return normal(sizes.B, sizes.H, sizes.S, sizes.D).mul_(0.02)


def _checked_part(x: Tensor) -> Tensor:
    x = x.detach()[:1, :_CHECKED_TOKENS]
    return x.double() if x.is_floating_point() else x


def _row_bytes(sizes: Sizes, *slots: Tensor) -> int:
    """Of the distinct rows that these slots name."""
    streams = torch.arange(sizes.B * sizes.H, device="cuda").view(sizes.B, 1, sizes.H, 1)
    return (streams * sizes.S + torch.cat(slots, -1)).unique().numel() * sizes.D * 2


def _step_bytes(sizes: Sizes, x: Tokens[Tensor]) -> int:
    rows = _row_bytes(sizes, x.k_idx, x.q_idx) + _row_bytes(sizes, x.k_idx)
    return rows + sum(t.nbytes for t in (*x, x.v))


def _torch_decode(pool: Tensor, rows: Tensor, x: Tokens[Tensor]) -> Tensor:
    at = rows[:, None, None, None], torch.arange(pool.shape[1], device="cuda")[:, None]
    written = pool[*at, x.k_idx] * x.g.exp()[..., None, None]
    delta = x.beta[..., None] * (x.v - (x.k[..., None] * written).sum(-2))
    pool[*at, x.k_idx] = (written + x.k[..., None] * delta[..., None, :]).to(pool.dtype)
    return (x.q[..., None] * pool[*at, x.q_idx]).sum(-2)


def _serve(sizes: Sizes) -> Workload:
    pool, rows, x = make_banks(sizes), torch.arange(sizes.B, device="cuda"), make_tokens(sizes)
    least_bytes = _step_bytes(sizes, x)
    sets = [x, *(make_tokens(sizes) for _ in range(COLD_BYTES // least_bytes))]

    def errors() -> dict[str, float]:
        with reference_ops():
            expected = memory_step(pool[:1].double(), rows[:1], *Tokens(*map(_checked_part, x)))
        return {"y": relative_error(_checked_part(memory_step(pool, rows, *x)), expected)}

    calls = [partial(memory_step, pool, rows, *tokens) for tokens in sets]
    baseline = [partial(_torch_decode, pool, rows, tokens) for tokens in sets if sizes.T == 1]
    return Workload(calls, errors, 7e-3, least_bytes, {"PyTorch": baseline} if baseline else {})


def _in_pool(sizes: Sizes, requests: int, *steps: dict[str, Tensor]) -> Workload:
    """One call of memory_step for each of `steps`, which give the options, on the same tokens."""
    pool, rows = make_banks(sizes._replace(B=requests)), torch.arange(requests, device="cuda")
    x = make_tokens(sizes)
    least_bytes = _step_bytes(sizes, x)
    sets = [x, *(make_tokens(sizes) for _ in range(COLD_BYTES // least_bytes))]

    def run(x: Tokens[Tensor]) -> Tensor:
        return [memory_step(pool, rows, *x, **options) for options in steps][-1]  # type: ignore[arg-type]

    def errors() -> dict[str, float]:
        first = Tokens(*(_checked_part(t[:, :4096]) for t in x))
        with reference_ops():
            expected = memory_step(pool[:1].double(), rows[:1], *first)
        return {"y": relative_error(run(x)[:1, :4096], expected)}

    return Workload([partial(run, tokens) for tokens in sets], errors, 7e-3, least_bytes)


def _drafts() -> Workload:
    """Verifies four tokens, and then commits two."""
    counts = torch.zeros(16, dtype=torch.int32, device="cuda")
    return _in_pool(Sizes(B=16, T=4), 16, {"commit": counts}, {"commit": counts + 2})


def _mixed() -> Workload:
    """One prefill of 4096 tokens and 63 decodes."""
    offsets = torch.tensor([0, *range(4096, 4160)], device="cuda")
    return _in_pool(Sizes(T=4159), 64, {"cu_seqlens": offsets})


def _train_step(
    bank: Tensor, x: Tokens[Tensor], dy: Tensor, offsets: Tensor | None = None
) -> tuple[Tensor, ...]:
    y, _ = memory_scan(bank, *x, offsets)
    return y, *torch.autograd.grad(y, (bank, *x.floats()), dy)


def _with_gradients(bank: Tensor, x: Tokens[Tensor]) -> tuple[Tensor, Tokens[Tensor]]:
    for leaf in (bank, *x.floats()):
        leaf.requires_grad_()
    return bank, x


def _train(sizes: Sizes, documents: int = 0) -> Workload:
    is_shared, offsets = sizes.shared_bank or documents > 0, None
    bank = make_banks(sizes._replace(B=1))[0] if is_shared else make_banks(sizes)
    if documents:
        cuts = torch.randperm(sizes.T - 1, device="cuda")[: documents - 1].sort().values + 1
        offsets = torch.cat([cuts.new_zeros(1), cuts, cuts.new_full((1,), sizes.T)])
    bank, x = _with_gradients(bank, make_tokens(sizes))
    dy = torch.randn_like(x.v)

    def errors() -> dict[str, float]:
        early = dy.clone()
        early[:, _CHECKED_TOKENS:] = early[1:] = 0
        y, d_bank, *grads = _train_step(bank, x, early, offsets)
        first = slice(None if is_shared else 1)
        exact = _with_gradients(bank.detach()[first].double(), Tokens(*map(_checked_part, x)))
        clipped = None if offsets is None else offsets.clamp(max=_CHECKED_TOKENS)
        with reference_ops():
            expected = _train_step(*exact, _checked_part(dy), clipped)
        got = (_checked_part(y), d_bank[first], *map(_checked_part, grads))
        names = ("y", "d_bank", "dk", "dv", "d_beta", "dg", "dq")
        return dict(zip(names, map(relative_error, got, expected), strict=True))

    moved = (*x, *x.floats(), x.v, dy, bank)
    least_bytes = _row_bytes(sizes, x.k_idx, x.q_idx) + sum(t.nbytes for t in moved)
    forward = partial(memory_scan, bank, *x, offsets)
    return Workload(
        [partial(_train_step, bank, x, dy, offsets)], errors, 7e-3, least_bytes, {}, forward
    )


def _torch_topk(scores: Tensor, factors: Sequence[int], k: int) -> tuple[Tensor, Tensor]:
    ranked = [part.topk(min(k, part.shape[1])) for part in scores.split(list(factors), 1)]
    values, slots = ranked[0]
    for size, (best, columns) in zip(factors[1:], ranked[1:], strict=True):
        values, at = (values[:, :, None] + best[:, None]).flatten(1).topk(k)
        slots = slots.gather(1, at // best.shape[1]) * size + columns.gather(1, at % best.shape[1])
    return values, slots


def _topk(rows: int, factors: Sequence[int], k: int) -> Workload:
    sets = [normal(rows, sum(factors)) for _ in range(4)]

    def errors() -> dict[str, float]:
        got = product_key_topk(sets[0], factors, k)
        with reference_ops():
            expected = product_key_topk(sets[0], factors, k)
        return dict(zip(("values", "slots"), map(relative_error, got, expected), strict=True))

    calls = [partial(product_key_topk, scores, factors, k) for scores in sets]
    baseline = [partial(_torch_topk, scores, factors, k) for scores in sets]
    return Workload(calls, errors, 0.0, sets[0].nbytes + rows * k * 6, {"PyTorch": baseline})


def _topk_backward(rows: int, factors: Sequence[int], k: int) -> Workload:
    scores = normal(rows, sum(factors))
    sets = cold_sets(lambda: (normal(rows, k), product_key_topk(scores, factors, k)[1]))
    calls = [partial(_product_key_topk_backward, *given, factors) for given in sets]

    def errors() -> dict[str, float]:
        with reference_ops():
            expected = _product_key_topk_backward(sets[0][0].double(), sets[0][1], factors)
        return {"d_scores": relative_error(calls[0](), expected)}

    return Workload(calls, errors, 4e-3, scores.nbytes + rows * k * 6)


def flagship_layer() -> SparseDeltaMemory:
    with torch.device("cuda"):
        return SparseDeltaMemory(FLAGSHIP_LAYER).bfloat16()


def _layer_train() -> Workload:
    layer, x, dy = flagship_layer(), normal(1, 32768, 2048), normal(1, 32768, 2048)
    compiled, leaves = torch.compile(layer, fullgraph=True), [x, *layer.parameters()]
    x.requires_grad_()

    def errors() -> dict[str, float]:
        with torch.no_grad(), reference_ops():
            expected = layer(x[:, :_CHECKED_TOKENS])
        return {"y": relative_error(_checked_part(compiled(x)), expected)}

    calls = [lambda: torch.autograd.grad(compiled(x), leaves, dy)]
    least_bytes = 2 * sum(t.nbytes for t in (*leaves, dy))
    return Workload(calls, errors, 2e-2, least_bytes, {}, partial(compiled, x))


def _layer_step(B: int) -> Workload:
    layer, rows = flagship_layer(), torch.arange(B, device="cuda")
    pool, step = layer.new_pool(B), torch.compile(layer.step, fullgraph=True, dynamic=False)
    row_bytes = B * 3 * 64 * 2048 * 2
    sets = [normal(B, 1, 2048) for _ in range(COLD_BYTES // row_bytes + 1)]

    def errors() -> dict[str, float]:
        with torch.no_grad(), reference_ops():
            expected = layer(sets[0])
        return {"y": relative_error(step(sets[0], pool, rows), expected)}

    return Workload([partial(step, x, pool, rows) for x in sets], errors, 2e-2, row_bytes)


_FOUR_FACTORS = 524288, (15, 16, 16, 15), 64

CASES = {
    "prefill heads16": Case(partial(_serve, SIZES["heads16"])),
    "train heads16": Case(partial(_train, SIZES["heads16"])),
    "prefill heads2": Case(partial(_serve, SIZES["heads2"])),
    "train heads2": Case(partial(_train, SIZES["heads2"])),
    "prefill uniform16": Case(partial(_serve, SIZES["uniform16"])),
    "train uniform16": Case(partial(_train, SIZES["uniform16"])),
    "prefill text": Case(partial(_serve, SIZES["text"]), 8348),
    "train text": Case(partial(_train, SIZES["text"]), 32416),
    "prefill flagship": Case(partial(_serve, SIZES["flagship"]), 15590),
    "train flagship": Case(partial(_train, SIZES["flagship"]), 55680),
    "prefill batch": Case(partial(_serve, SIZES["batch"]), 14150),
    "train batch": Case(partial(_train, SIZES["batch"]), 53320),
    "prefill wide": Case(partial(_serve, SIZES["wide"]), 13500),
    "train wide": Case(partial(_train, SIZES["wide"]), 48250),
    "prefill skewed": Case(partial(_serve, SIZES["skewed"]), 9120),
    "train skewed": Case(partial(_train, SIZES["skewed"]), 35880),
    "prefill repeated": Case(partial(_serve, SIZES["repeated"]), 8300),
    "prefill small": Case(partial(_serve, SIZES["small"]), 2550),
    "train small": Case(partial(_train, SIZES["small"]), 8030),
    "step B1": Case(partial(_serve, Sizes(B=1, T=1)), 3.9),
    "step B16": Case(partial(_serve, Sizes(B=16, T=1)), 10.8),
    "step B64": Case(partial(_serve, Sizes(B=64, T=1)), 33.4),
    "topk four factors": Case(partial(_topk, *_FOUR_FACTORS)),
    "topk four factors backward": Case(partial(_topk_backward, *_FOUR_FACTORS)),
    "topk three factors": Case(partial(_topk, 524288, (36, 40, 40), 64)),
    "topk k64": Case(partial(_topk, 65536, (256, 256), 64), 237.2),
    "topk k64 backward": Case(partial(_topk_backward, 65536, (256, 256), 64)),
    "topk k128": Case(partial(_topk, 65536, (256, 256), 128), 390.9),
    "layer train": Case(_layer_train, 63520),
    "layer step B1": Case(partial(_layer_step, 1), 99.5),
    "layer step B64": Case(partial(_layer_step, 64), 150.1),
    "train flagship eager": Case(lambda: _train(Sizes())._replace(timer=eagerly)),
    "train 256 documents": Case(partial(_train, SIZES["flagship"], 256)),
    "train 327680 tokens": Case(partial(_train, Sizes(T=327680))),
    "train 1048576 slots": Case(partial(_train, Sizes(S=2**20, D=256))),
    "train text D128": Case(partial(_train, SIZES["text"]._replace(D=128))),
    "drafts B16": Case(_drafts),
    "prefill 4096": Case(partial(_serve, Sizes(T=4096))),
    "prefill 4096 with 63 steps": Case(_mixed),
}
