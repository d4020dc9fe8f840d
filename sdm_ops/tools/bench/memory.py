"""The cases for sparse delta memory, all in bfloat16."""

from functools import partial

import torch
from torch import Tensor

from ...memory.inputs import Tokens
from ...memory.ops import memory_scan, memory_step
from ...runtime.backend import reference_ops
from . import memory_layer as layer
from . import memory_topk as topk
from .case import Case, Workload, relative_error
from .memory_inputs import CHECKED_TOKENS, SIZES, Sizes, checked_part, make_banks, make_tokens
from .timing import COLD_BYTES, eagerly

PEER = "sparse-delta-memory 2.0.0"
BASELINES = ("PyTorch",)
COLUMNS = ("us", "ceiling_share", "peak_mib", "kept_mib", "error")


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
            expected = memory_step(pool[:1].double(), rows[:1], *Tokens(*map(checked_part, x)))
        return {"y": relative_error(checked_part(memory_step(pool, rows, *x)), expected)}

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
        first = Tokens(*(checked_part(t[:, :4096]) for t in x))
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
        early[:, CHECKED_TOKENS:] = early[1:] = 0
        y, d_bank, *grads = _train_step(bank, x, early, offsets)
        first = slice(None if is_shared else 1)
        exact = _with_gradients(bank.detach()[first].double(), Tokens(*map(checked_part, x)))
        clipped = None if offsets is None else offsets.clamp(max=CHECKED_TOKENS)
        with reference_ops():
            expected = _train_step(*exact, checked_part(dy), clipped)
        got = (checked_part(y), d_bank[first], *map(checked_part, grads))
        names = ("y", "d_bank", "dk", "dv", "d_beta", "dg", "dq")
        return dict(zip(names, map(relative_error, got, expected), strict=True))

    moved = (*x, *x.floats(), x.v, dy, bank)
    least_bytes = _row_bytes(sizes, x.k_idx, x.q_idx) + sum(t.nbytes for t in moved)
    forward = partial(memory_scan, bank, *x, offsets)
    return Workload(
        [partial(_train_step, bank, x, dy, offsets)], errors, 7e-3, least_bytes, {}, forward
    )


_FOUR_FACTORS = 524288, (15, 16, 16, 15), 64

CASES = {
    "layer train heads16": Case(partial(layer.train, layer.HEADS16, SIZES["heads16"]), 64100),
    "layer forward heads16": Case(partial(layer.forward, layer.HEADS16, SIZES["heads16"]), 28400),
    "layer train heads2": Case(partial(layer.train, layer.HEADS2, SIZES["heads2"]), 32600),
    "layer forward heads2": Case(partial(layer.forward, layer.HEADS2, SIZES["heads2"]), 10100),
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
    "topk four factors": Case(partial(topk.forward, *_FOUR_FACTORS)),
    "topk four factors backward": Case(partial(topk.backward, *_FOUR_FACTORS)),
    "topk three factors": Case(partial(topk.forward, 524288, (36, 40, 40), 64)),
    "topk k64": Case(partial(topk.forward, 65536, (256, 256), 64), 237.2),
    "topk k64 backward": Case(partial(topk.backward, 65536, (256, 256), 64)),
    "topk k128": Case(partial(topk.forward, 65536, (256, 256), 128), 390.9),
    "layer train": Case(partial(layer.train, layer.FLAGSHIP, SIZES["flagship"]), 63520),
    "layer step B1": Case(partial(layer.step, 1), 99.5),
    "layer step B64": Case(partial(layer.step, 64), 150.1),
    "train flagship eager": Case(lambda: _train(Sizes())._replace(timer=eagerly)),
    "train 256 documents": Case(partial(_train, SIZES["flagship"], 256)),
    "train 327680 tokens": Case(partial(_train, Sizes(T=327680))),
    "train 1048576 slots": Case(partial(_train, Sizes(S=2**20, D=256))),
    "train text D128": Case(partial(_train, SIZES["text"]._replace(D=128))),
    "drafts B16": Case(_drafts),
    "prefill 4096": Case(partial(_serve, Sizes(T=4096))),
    "prefill 4096 with 63 steps": Case(_mixed),
}
