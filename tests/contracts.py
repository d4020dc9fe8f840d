"""The rows of the contract suite: one for each op, and for each distinct way of calling it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from sdm_ops import BlockLayout

from .attention.oracle import make_batch
from .gemm.oracle import make_operand
from .memory.oracle import FLOATS, make_tokens


class Contract(NamedTuple):
    op: str
    # (size, seed) -> arguments on the CPU. Shapes depend on the size alone, metadata on the seed.
    arguments: Callable[[int, int], dict[str, Any]]
    differentiable: tuple[str, ...] = ()
    mutated: tuple[str, ...] = ()
    # Besides a wrong dtype, rank or device, which is tried for every tensor:
    # (the name that the message gives, the arguments to replace).
    bad_arguments: tuple[tuple[str, Callable[[dict], dict]], ...] = ()
    # At size 8 and seed 0: (argument, entry, value, the part of the first result that turns NaN).
    bad_values: tuple[tuple[str, Any, int, Any], ...] = ()
    # The kernels that other sizes may build, beyond those of a small and a large one.
    more_kernels: int = 0
    # Where only some of the first result is specified: a mask of that, from the arguments.
    live: Callable[[dict], torch.Tensor] | None = None


def _normal(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def _tokens(B, T, seed):
    return make_tokens(B, T, 2, 50, 16, 8, 6, seed=seed, skew=1)


def _offsets(n, seed):
    return torch.tensor([0, 2 + seed % 3, n + seed % 2, 5 * n - 1 - seed % 4], dtype=torch.int32)


def _topk(n, seed):
    return dict(scores=_normal(seed, n, 3, 28), factors=[12, 16], k=9)


def _scan(n, seed):
    return dict(bank=_normal(seed, 2, 50, 16), **_tokens(3, 5 * n, seed), return_bank=True)


def _packed(n, seed):
    tokens = _tokens(1, 5 * n, seed)
    return dict(bank=_normal(seed, 2, 50, 16), **tokens, cu_seqlens=_offsets(n, seed))


def _step(requests, B, T, seed):
    rows = torch.randperm(2 * requests + 1, generator=torch.Generator().manual_seed(seed))
    pool = _normal(seed, len(rows), 2, 50, 16)
    return dict(pool=pool, rows=rows[:requests].int() - seed % 2, **_tokens(B, T, seed))


def _drafts(n, seed):
    return _step(n, n, 4, seed) | dict(commit=(torch.arange(n, dtype=torch.int32) + seed) % 5)


def _reset(n, seed):
    step = _step(n, 1, 1, seed)
    return dict(pool=step["pool"], rows=step["rows"], bank=_normal(seed + 1, 2, 50, 16))


def _attention(n, seed, ragged=False):
    """Every entry of the caches and the table is valid, so that any lengths may go with them."""
    arguments, _ = make_batch([90] * n, [3] * n if ragged else None, flat=ragged, seed=seed)
    for i, name in enumerate(("k_cache", "v_cache")):
        arguments[name].copy_(_normal(seed + i, *arguments[name].shape))
    arguments["seq_lens"] -= (torch.arange(n) * 7 + seed) % 50
    if ragged:
        arguments["cu_seqlens_q"][1:] -= seed % 3
        arguments |= dict(sinks=_normal(seed, 4), k_scale=_normal(seed, 2), window_left=70)
    return arguments


def _attention_out(n, seed):
    return dict(out=torch.zeros(n, 4, 64).bfloat16(), lse=torch.zeros(n, 4), **_attention(n, seed))


def _append(n, seed):
    caches = {name: t for name, t in _attention(n, seed).items() if "cache" in name}
    slots = torch.randperm(5 * n, generator=torch.Generator().manual_seed(seed))[:n].int() - 1
    k, v = _normal(seed, 2, n, 2, 64).bfloat16()
    return dict(**caches, k=k.clone(), v=v.clone(), slots=slots)


def _operands(a, b, seed, b_rows=128):
    tensors = *make_operand(*a, seed=seed), *make_operand(*b, block_rows=b_rows, seed=seed + 1)
    return dict(zip(("a", "a_scale", "b", "b_scale"), tensors, strict=True))


def _gemm(n, seed):
    return _operands((n, 144), (48, 144), seed) | dict(bias=_normal(seed, 48))


def _grouped(n, seed, by_row=False):
    if by_row:
        groups = (torch.arange(20 * n) // 128 + seed) % 3
        groups[-1 - seed :] = -1
        return _operands((20 * n, 32), (3, 48, 32), seed) | dict(row_groups=groups.int())
    return _operands((5 * n, 32), (3, 48, 32), seed) | dict(offsets=_offsets(n, seed)[1:].clone())


def _masked(n, seed):
    counts = torch.tensor([n, n - 1 - seed, seed], dtype=torch.int32)
    return _operands((3, n, 32), (3, 48, 32), seed) | dict(counts=counts)


def _wgrad(n, seed):
    offsets = torch.tensor([128 * (seed % 3), 272], dtype=torch.int32)
    operands = _operands((n, 272), (48, 272), seed, b_rows=1)
    return dict(out=_normal(seed, 2, n, 48), **operands, offsets=offsets)


def _linear(n, seed):
    given = dict(x=_normal(seed, n, 3, 144), weight=_normal(seed + 1, 48, 144))
    return {name: t.bfloat16() for name, t in given.items()} | dict(bias=_normal(seed, 48))


def _sparse(*names, **options):
    """The seed turns the layout's heads, which keeps its sizes."""
    mask = torch.tensor([[[1, 0, 1], [0, 0, 0]], [[1, 1, 0], [0, 1, 1]]]).bool()

    def arguments(n, seed):
        layout = BlockLayout(mask.roll(seed, 0), 16)
        shapes = dict(a=(2, 32, 24), b=(2, 24, 48))
        shapes = (
            dict(a=(2, 24, 32), b=(2, 48, 24), values=(6, 16, 16)) if "values" in names else shapes
        )
        tensors = {name: _normal(seed + i, n, *shapes[name]).half() for i, name in enumerate(names)}
        return tensors | dict(index=layout.index, sizes=layout.sizes, **options)

    return arguments


def _too_many_reads(a):
    return {name: a[name][..., :1].expand(-1, -1, -1, 257) for name in ("q_idx", "q")}


_BAD_TOKENS = (
    ("k", lambda a: dict(k=a["k"][..., 1:])),
    ("g", lambda a: dict(g=a["q"])),
    ("R", _too_many_reads),
)
_BAD_POOL = (
    ("pool", lambda a: dict(pool=a["pool"][:1].expand_as(a["pool"]))),
    ("pool", lambda a: dict(pool=a["pool"].mT.contiguous().mT)),
)
_BAD_STEP = (*_BAD_TOKENS, *_BAD_POOL, ("rows", lambda a: dict(rows=a["rows"][1:])))
_BAD_SLOTS = (
    ("k_idx", (0, 0, 1, 3), 50, (0, 0, 1)),
    ("k_idx", (0, 0, 0, 0), -1, (0, 0, 0)),
    ("q_idx", (0, 0, 1, 5), 2**31 - 1, (0, 0, 1)),
)
_BAD_OFFSETS = tuple(("cu_seqlens", (i,), value, ...) for i, value in ((0, 1), (2, 1), (3, 41)))
_BAD_CACHES = (
    ("k_cache", lambda a: dict(k_cache=a["k_cache"].mT.contiguous().mT)),
    ("v_cache", lambda a: dict(v_cache=a["v_cache"][..., :12])),
    ("v_cache", lambda a: dict(v_cache=a["v_cache"][..., 4:12])),
    ("v_cache", lambda a: dict(v_cache=a["v_cache"].half())),
    ("k_scale", lambda a: dict(k_scale=a["k_cache"].new_ones(3).float())),
)
_BAD_ATTENTION = (
    *_BAD_CACHES,
    ("q", lambda a: dict(q=a["q"][:, :3], sinks=None)),
    ("window_left", lambda a: dict(window_left=5, causal=False)),
    ("softcap", lambda a: dict(softcap=-1.0)),
    ("scale", lambda a: dict(scale=float("nan"))),
)
_BAD_REQUESTS = (
    ("page_table", (1, 2), 49, 1),
    ("page_table", (2, 0), -1, 2),
    ("seq_lens", (3,), -1, 3),
    ("seq_lens", (3,), 7 * 16 + 1, 3),
)
_BAD_OPERANDS = (
    ("a", lambda a: dict(a=a["a"][..., :24], b=a["b"][..., :24])),
    ("b", lambda a: dict(b=a["b"][..., :40, :])),
    ("a_scale", lambda a: dict(a_scale=a["a_scale"][..., :1, :])),
    ("b_scale", lambda a: dict(b_scale=a["b_scale"].repeat_interleave(2, -2))),
)
_BAD_LAYOUTS = (
    ("index", lambda a: dict(index=a["index"][1:])),
    ("sizes", lambda a: dict(sizes=[2, *a["sizes"][1:]])),
)
_FIRST_ENTRY = 6 * 3 + 5 + 2 * 5  # after the places, the starts and sdd's tasks

CONTRACTS = {
    "topk": Contract(
        "product_key_topk",
        _topk,
        differentiable=("scores",),
        bad_arguments=(
            ("scores", lambda a: dict(factors=[12, 15])),
            ("factors", lambda a: dict(factors=[28, 0])),
            ("k", lambda a: dict(k=0)),
            ("k", lambda a: dict(k=193)),
        ),
    ),
    "scan": Contract(
        "memory_scan",
        _scan,
        differentiable=("bank", *FLOATS),
        bad_arguments=(
            *_BAD_TOKENS,
            ("bank", lambda a: dict(bank=a["bank"].bfloat16())),
            ("bank", lambda a: dict(bank=a["bank"].expand(2, -1, -1, -1))),
            ("B", lambda a: dict(cu_seqlens=a["k_idx"].new_zeros(2), return_bank=False)),
        ),
        bad_values=_BAD_SLOTS,
    ),
    "packed scan": Contract(
        "memory_scan",
        _packed,
        differentiable=("bank", *FLOATS),
        bad_arguments=(("return_bank", lambda a: dict(return_bank=True)),),
        bad_values=_BAD_OFFSETS,
    ),
    "decode": Contract(
        "memory_step",
        lambda n, seed: _step(n, n, 1, seed),
        mutated=("pool",),
        bad_arguments=_BAD_STEP,
        bad_values=(*_BAD_SLOTS, ("rows", (1,), 17, 1)),
    ),
    "ragged prefill": Contract(
        "memory_step",
        lambda n, seed: _step(3, 1, 5 * n, seed) | dict(cu_seqlens=_offsets(n, seed)),
        mutated=("pool",),
        bad_arguments=_BAD_STEP,
        bad_values=(*_BAD_SLOTS, *_BAD_OFFSETS, ("rows", (1,), 7, (0, slice(2, 8)))),
    ),
    "drafts": Contract(
        "memory_step",
        _drafts,
        mutated=("pool",),
        bad_values=(("commit", (2,), 5, 2), ("commit", (2,), -1, 2)),
    ),
    "reset": Contract("_memory_reset", _reset, mutated=("pool",), bad_arguments=_BAD_POOL),
    "attention": Contract(
        "paged_attention", _attention, bad_arguments=_BAD_ATTENTION, bad_values=_BAD_REQUESTS
    ),
    "ragged attention": Contract(
        "paged_attention",
        lambda n, seed: _attention(n, seed, ragged=True),
        bad_arguments=_BAD_ATTENTION,
        bad_values=(
            ("cu_seqlens_q", (2,), 1, ...),
            ("cu_seqlens_q", (8,), 25, ...),
            ("cu_seqlens_q", (1,), 4, slice(0, 4)),
            ("page_indptr", (8,), 49, slice(21, 24)),
        ),
    ),
    "attention out": Contract(
        "paged_attention_out",
        _attention_out,
        mutated=("out", "lse"),
        bad_arguments=(("out", lambda a: dict(out=a["out"][:1].expand_as(a["out"]))),),
        bad_values=_BAD_REQUESTS[:1],
    ),
    "append": Contract(
        "append_kv",
        _append,
        mutated=("k_cache", "v_cache"),
        bad_arguments=_BAD_CACHES,
        bad_values=(("slots", (2,), 49 * 16, slice(0)),),
    ),
    "merge": Contract(
        "merge_attention",
        lambda n, seed: dict(outs=_normal(seed, 3, n, 4, 64), lses=_normal(seed + 1, 3, n, 4)),
    ),
    "quantize": Contract(
        "fp8_quantize",
        lambda n, seed: dict(x=_normal(seed, n, 144)),
        bad_arguments=(
            ("block_rows", lambda a: dict(block_rows=64)),
            ("x", lambda a: dict(x=a["x"][:, :24])),
        ),
    ),
    "gemm": Contract(
        "fp8_gemm",
        _gemm,
        bad_arguments=(*_BAD_OPERANDS, ("out_dtype", lambda a: dict(out_dtype=torch.int8))),
        more_kernels=6,
    ),
    "grouped by offsets": Contract(
        "fp8_gemm_grouped",
        _grouped,
        bad_arguments=(*_BAD_OPERANDS, ("offsets", lambda a: dict(offsets=None))),
        bad_values=(("offsets", (1,), 1, ...), ("offsets", (2,), 41, ...)),
        more_kernels=6,
    ),
    "grouped by row": Contract(
        "fp8_gemm_grouped",
        lambda n, seed: _grouped(n, seed, by_row=True),
        bad_values=(("row_groups", (5,), 1, 5), ("row_groups", (128,), 3, slice(128, 159))),
        more_kernels=6,
    ),
    "masked": Contract(
        "fp8_gemm_masked",
        _masked,
        bad_arguments=_BAD_OPERANDS,
        bad_values=(("counts", (0,), 9, 0),),
        more_kernels=6,
        live=lambda a: (torch.arange(a["a"].shape[1], device=a["a"].device) < a["counts"][:, None])[
            ..., None
        ],
    ),
    "wgrad": Contract(
        "fp8_wgrad",
        _wgrad,
        mutated=("out",),
        bad_arguments=(*_BAD_OPERANDS, ("out", lambda a: dict(out=a["out"].mT.contiguous().mT))),
        bad_values=(("offsets", (1,), 200, 1), ("offsets", (0,), -128, ...)),
        more_kernels=6,
    ),
    "linear": Contract(
        "fp8_linear",
        _linear,
        differentiable=("x", "weight", "bias"),
        bad_arguments=(("weight", lambda a: dict(weight=a["weight"][:40])),),
        more_kernels=12,
    ),
    "sdd": Contract(
        "blocksparse_sdd",
        _sparse("a", "b"),
        differentiable=("a", "b"),
        bad_arguments=_BAD_LAYOUTS,
        bad_values=(("index", (_FIRST_ENTRY,), 3, (slice(None), slice(2))),),
        more_kernels=3,
    ),
    "dsd": Contract(
        "blocksparse_dsd",
        _sparse("values", "b"),
        differentiable=("values", "b"),
        bad_arguments=(*_BAD_LAYOUTS, ("b", lambda a: dict(transpose=True))),
        bad_values=(("index", (_FIRST_ENTRY + 1,), 6, (slice(None), 0)),),
        more_kernels=3,
    ),
    "dds": Contract(
        "blocksparse_dds", _sparse("a", "values"), differentiable=("a", "values"), more_kernels=3
    ),
    "softmax": Contract(
        "blocksparse_softmax",
        _sparse("values", scale=0.5, causal=True),
        differentiable=("values",),
        bad_arguments=(("scale", lambda a: dict(scale=float("inf"))),),
    ),
}
