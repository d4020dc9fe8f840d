"""The rows of the contract suite: each op's example call, in each distinct way of calling it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from sdm_ops.tools.examples import EXAMPLES, Draw

E4M3, F16, F32 = torch.float8_e4m3fn, torch.float16, torch.float32


class Contract(NamedTuple):
    op: str
    # (size, seed) -> arguments on the CPU. Shapes depend on the size alone, metadata on the seed.
    arguments: Callable[[int, int], dict[str, Any]]
    # Besides a wrong dtype, rank or device, which is tried for every tensor:
    # (the name that the message gives, the arguments to replace).
    bad_arguments: tuple[tuple[str, Callable[[dict], dict]], ...] = ()
    # At size 8 and seed 0: (argument, entry, value, the part of the first result that turns NaN).
    bad_values: tuple[tuple[str, Any, int, Any], ...] = ()
    # The kernels that other sizes may build, beyond those of a small and a large one.
    more_kernels: int = 0
    # Where only some of the first result is specified: a mask of that, from the arguments.
    live: Callable[[dict], torch.Tensor] | None = None
    overwrites: bool = False  # whether the mutated tensors are results, and not state
    any_rank: tuple[str, ...] = ()  # the tensors that take leading dimensions
    int32_only: tuple[str, ...] = ()
    accuracy: torch.dtype | None = None  # of the kernels, where that is not their result's

    # What the mutated tensors stand for, where their bits need not repeat.
    meaning: Callable[[dict], list[torch.Tensor]] | None = None

    def state(self, arguments):
        return self.meaning(arguments) if self.meaning else [arguments[n] for n in self.mutated]

    @property
    def overload(self):
        return getattr(torch.ops.sdm, self.op).default

    @property
    def differentiable(self):
        return EXAMPLES[self.op].differentiable

    @property
    def mutated(self):
        return [a.name for a in self.overload._schema.arguments if a.is_write]


def _example(op, seed, **options):
    return EXAMPLES[op].make(Draw("cpu", seed), **options)


def _normal(seed, *shape):
    return Draw("cpu", seed).normal(F32, *shape)


def _offsets(n, seed):
    return torch.tensor([0, 2 + seed % 3, n + seed % 2, 5 * n - 1 - seed % 4], dtype=torch.int32)


def _topk(n, seed):
    scores = _example("product_key_topk", seed, rows=3 * n, columns=14, dtype=F32)["scores"]
    return dict(scores=scores.view(n, 3, 28).clone(), factors=[12, 16], k=9)


_MEMORY = dict(H=2, S=50, D=16, W=8, R=6, dtype=F32)


def _scan(n, seed):
    return _example("memory_scan", seed, B=3, T=5 * n, **_MEMORY) | dict(return_bank=True)


def _packed(n, seed):
    return _example("memory_scan", seed, T=5 * n, **_MEMORY) | dict(cu_seqlens=_offsets(n, seed))


def _step(B, T, seed):
    """With an odd seed, a request may be padding."""
    arguments = _example("memory_step", seed, B=B, T=T, **_MEMORY)
    arguments["rows"] -= seed % 2
    return arguments


def _ragged(n, seed):
    requests = {name: _step(3, 1, seed)[name] for name in ("pool", "rows")}
    return _step(1, 5 * n, seed) | requests | dict(cu_seqlens=_offsets(n, seed))


def _drafts(n, seed):
    return _step(n, 4, seed) | dict(commit=(torch.arange(n, dtype=torch.int32) + seed) % 5)


def _compact(n, seed):
    return _example("_compact_step", seed, B=3, **_MEMORY) | _without_pool(_ragged(n, seed))


def _without_pool(arguments):
    return {name: x for name, x in arguments.items() if name != "pool"}


def _written_slots(a):
    """Which place a slot gets depends on the order in which blocks run."""
    values = a["heap"][a["places"].clamp(min=0)].where(a["places"][..., None] >= 0, 0)
    return [values, a["free_count"], a["used"], a["status"]]


def _reset(n, seed):
    arguments = _example("_memory_reset", seed, B=n, S=50, D=16, dtype=F32)
    arguments["rows"] -= seed % 2
    return arguments


def _without_reads(make):
    return lambda *given: {n: x for n, x in make(*given).items() if n not in ("q_idx", "q")}


def _copy(n, seed):
    arguments = _example("_memory_copy", seed, B=n, S=50, D=16, dtype=F32)
    arguments["targets"] -= seed % 2
    return arguments


def _append_journal(n, seed):
    arguments = _example("_memory_append", seed, tokens=n, D=16, dtype=F32)
    arguments["slots"][seed % 2 :: 5] = -1
    return arguments | dict(journal=arguments["journal"].view(F32).clone())


def _restore(n, seed):
    arguments = _example("_memory_restore", seed, B=n, pages=2, S=50, D=16, dtype=F32)
    arguments["rows"] -= seed % 2
    arguments["seq_lens"] -= (torch.arange(n) + seed) % 9
    return arguments


_DELTA = dict(Hk=1, Hv=2, K=16, V=32, dtype=F32)


def _delta_scan(n, seed):
    return _example("gated_delta_scan", seed, B=2, T=n, **_DELTA) | dict(return_state=True)


def _delta_packed(n, seed):
    """In 16 bits, so that Hopper takes its own kernels."""
    arguments = _example("gated_delta_scan", seed, T=5 * n, **_DELTA | dict(dtype=F16))
    documents = dict(state=_normal(seed, 3, 2, 16, 32), cu_seqlens=_offsets(n, seed))
    return arguments | documents | dict(return_state=True)


def _served(op, **sizes):
    """A batch of drafts, and a ragged one. With an odd seed, a request may be padding."""

    def batch(B, T, seed):
        arguments = _example(op, seed, B=B, T=T, **sizes)
        return arguments | dict(rows=arguments["rows"] - seed % 2)

    def drafts(n, seed):
        return batch(n, 4, seed) | dict(commit=(torch.arange(n, dtype=torch.int32) + seed) % 5)

    def ragged(n, seed):
        requests = {name: batch(3, 1, seed)[name] for name in ("pool", "rows")}
        return batch(1, 5 * n, seed) | requests | dict(cu_seqlens=_offsets(n, seed))

    return drafts, ragged


_delta_drafts, _delta_ragged = _served("gated_delta_step", **_DELTA | dict(dtype=F16))
_conv_drafts, _conv_ragged = _served("causal_conv1d_step", C=12, dtype=F32)


def _conv(n, seed):
    arguments = _example("causal_conv1d", seed, T=5 * n, C=12, dtype=F32)
    return arguments | dict(cu_seqlens=_offsets(n, seed))


def _attention(n, seed, op="paged_attention", **options):
    arguments = _example(op, seed, B=n, Hq=4, Hkv=2, D=64, length=90, **options)
    arguments["seq_lens"] -= (torch.arange(n) * 7 + seed) % 50
    return arguments


def _ragged_attention(n, seed):
    arguments = _attention(n, seed, queries=3)
    arguments["cu_seqlens_q"][1:] -= seed % 3
    table = arguments["page_table"]
    starts = torch.arange(n + 1, dtype=torch.int32) * table.shape[1]
    arguments |= dict(page_table=table.flatten().clone(), page_indptr=starts)
    return arguments | dict(sinks=_normal(seed, 4), k_scale=_normal(seed, 2), window_left=70)


def _chosen(n, seed):
    sizes = dict(n=40, Hq=4, Hkv=2, D=64, Dv=64, latent=False)
    arguments = _example("topk_attention", seed, tokens=n, **sizes)
    arguments["slots"][:, seed % 2 :: 5] = -1
    return arguments | dict(sinks=_normal(seed, 4), k_scale=_normal(seed, 2))


def _self_attention(n, seed, B=2, **options):
    return _example("varlen_attention", seed, B=B, T=5 * n, Hq=4, Hkv=2, D=16, dtype=F16, **options)


def _packed_attention(n, seed):
    return _self_attention(n, seed, 1, window_left=9) | dict(cu_seqlens=_offsets(n, seed))


def _append(n, seed, op="append_kv"):
    arguments = _example(op, seed, tokens=n, Hkv=2, D=64)
    arguments["slots"][seed % 2 :: 5] = -1
    return arguments


def _gemm(n, seed):
    return _example("fp8_gemm", seed, M=n, N=48, K=144) | dict(bias=_normal(seed, 48))


def _grouped(n, seed):
    arguments = _example("fp8_gemm_grouped", seed, G=3, M=5 * n, N=48, K=32)
    return arguments | dict(offsets=_offsets(n, seed)[1:].clone())


def _grouped_by_row(n, seed):
    arguments = _example("fp8_gemm_grouped", seed, G=3, M=20 * n, N=48, K=32, row_groups=True)
    groups = (arguments["row_groups"] + seed) % 3
    groups[-1 - seed :] = -1
    return arguments | dict(row_groups=groups)


def _masked(n, seed):
    arguments = _example("fp8_gemm_masked", seed, G=3, M=n, N=48, K=32, expected_rows=0)
    return arguments | dict(counts=torch.tensor([n, n - 1 - seed, seed], dtype=torch.int32))


def _wgrad(n, seed):
    offsets = torch.tensor([128 * (seed % 3), 272], dtype=torch.int32)
    return _example("fp8_wgrad", seed, M=n, N=48, K=272, G=2) | dict(offsets=offsets)


def _linear(n, seed, op="fp8_linear"):
    arguments = _example(op, seed, M=3 * n, N=48, K=144)
    return arguments | dict(x=arguments["x"].view(n, 3, 144).clone(), bias=_normal(seed, 48))


def _into(make):
    def arguments(n, seed):
        given = {name: x for name, x in make(n, seed).items() if name != "out_dtype"}
        return {"out": _normal(seed, *given["a"].shape[:-1], 48).bfloat16(), **given}

    return arguments


def _grouped_linear(n, seed):
    arguments = _example("fp8_grouped_linear", seed, G=3, M=5 * n, N=48, K=32)
    return arguments | dict(offsets=_offsets(n, seed)[1:].clone())


def _moe(n, seed):
    arguments = _example("fp8_moe", seed, T=n, E=3, k=2, K=48, width=128)
    arguments["topk_ids"] -= seed % 2
    return arguments


def _fused(**options):
    return lambda n, seed: _example("fused_linear", seed, M=n, N=48, K=144, **options)


def _rotary(n, seed):
    arguments = _example("append_kv_rotary", seed, tokens=n, Hq=3, Hkv=2, D=64, angles=16)
    arguments["slots"][seed % 2 :: 5] = -1
    return arguments


def _sparse(op, sides, block=16, **extra):
    """The seed turns the layout's heads, which keeps its sizes."""
    mask = torch.tensor([[[1, 0, 1], [0, 0, 0]], [[1, 1, 0], [0, 1, 1]]]).bool()

    def arguments(n, seed):
        return (
            _example(op, seed, **sides, block=block, dtype=F16, Z=n, mask=mask.roll(seed, 0))
            | extra
        )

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
_BAD_JOURNAL = (
    ("journal", lambda a: dict(journal=a["journal"][..., :-16])),
    ("journal", lambda a: dict(journal=torch.nn.functional.pad(a["journal"], (0, 1)))),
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
    ("sizes", lambda a: dict(sizes=[3, *a["sizes"][1:]])),
)
_FIRST_ENTRY = 6 * 3 + 5 + 2 * 5  # after the places, the starts and sdd's tasks

CONTRACTS = {
    "topk": Contract(
        "product_key_topk",
        _topk,
        any_rank=("scores",),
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
        bad_arguments=(("return_bank", lambda a: dict(return_bank=True)),),
        bad_values=_BAD_OFFSETS,
    ),
    "decode": Contract(
        "memory_step",
        lambda n, seed: _step(n, 1, seed),
        bad_arguments=_BAD_STEP,
        bad_values=(*_BAD_SLOTS, ("rows", (1,), 17, 1)),
    ),
    "ragged prefill": Contract(
        "memory_step",
        _ragged,
        bad_arguments=(*_BAD_STEP, ("max_seqlen", lambda a: dict(max_seqlen=-1))),
        bad_values=(*_BAD_SLOTS, *_BAD_OFFSETS, ("rows", (1,), 7, (0, slice(2, 8)))),
    ),
    "drafts": Contract(
        "memory_step",
        _drafts,
        bad_values=(("commit", (2,), 5, 2), ("commit", (2,), -1, 2)),
    ),
    "write": Contract(
        "memory_write", _without_reads(_ragged), bad_arguments=(*_BAD_TOKENS[:1], *_BAD_POOL)
    ),
    "short write": Contract("memory_write", _without_reads(_drafts)),
    "compact": Contract(
        "_compact_step",
        _compact,
        meaning=_written_slots,
        int32_only=("places", "free_places", "free_count", "used", "status"),
    ),
    "delta scan": Contract(
        "gated_delta_scan",
        _delta_scan,
        bad_arguments=(
            ("k", lambda a: dict(k=a["k"].half())),
            ("K", lambda a: dict(q=a["q"][..., :8], k=a["k"][..., :8])),
            ("V", lambda a: dict(v=a["v"][..., :24])),
            ("Hv", lambda a: {name: a[name].expand(-1, -1, 3, -1) for name in "qk"}),
            ("g", lambda a: dict(g=a["g"][..., None].expand(-1, -1, -1, 16))),
            ("state", lambda a: dict(state=a["state"].mT)),
        ),
        more_kernels=3,
    ),
    "packed delta scan": Contract(
        "gated_delta_scan", _delta_packed, bad_values=_BAD_OFFSETS, accuracy=F16
    ),
    "delta drafts": Contract(
        "gated_delta_step",
        _delta_drafts,
        bad_arguments=(
            _BAD_POOL[0],
            ("pool", lambda a: dict(pool=a["pool"].repeat_interleave(2, -1)[..., ::2])),
        ),
        bad_values=(("rows", (1,), 17, 1), ("commit", (2,), 5, 2)),
    ),
    "delta prefill": Contract(
        "gated_delta_step",
        _delta_ragged,
        bad_values=(*_BAD_OFFSETS, ("rows", (2,), 7, (0, slice(8, 39)))),
        accuracy=F16,
    ),
    "delta states after each draft": Contract(
        "_gated_delta_drafts", lambda n, seed: _example("_gated_delta_drafts", seed, B=n, **_DELTA)
    ),
    "delta gates": Contract(
        "_delta_gates", lambda n, seed: _example("_delta_gates", seed, tokens=n, heads=3, dtype=F32)
    ),
    "delta norm": Contract(
        "_gated_norm",
        lambda n, seed: _example("_gated_norm", seed, tokens=n, heads=3, V=48, dtype=F32),
    ),
    "conv": Contract(
        "causal_conv1d",
        _conv,
        bad_arguments=(("width", lambda a: dict(weight=a["weight"][:, :1])),),
        bad_values=_BAD_OFFSETS,
    ),
    "conv drafts": Contract(
        "causal_conv1d_step",
        _conv_drafts,
        bad_arguments=(_BAD_POOL[0], ("pool", lambda a: dict(pool=a["pool"][:, 1:]))),
        bad_values=(("rows", (1,), 17, 1), ("commit", (2,), 5, 2)),
    ),
    "conv prefill": Contract(
        "causal_conv1d_step",
        _conv_ragged,
        bad_values=(*_BAD_OFFSETS, ("rows", (2,), 7, (0, slice(8, 39)))),
    ),
    "copy": Contract("_memory_copy", _copy, bad_arguments=_BAD_POOL),
    "append journal": Contract("_memory_append", _append_journal, bad_arguments=_BAD_JOURNAL),
    "restore": Contract(
        "_memory_restore",
        _restore,
        bad_arguments=(*_BAD_POOL, *_BAD_JOURNAL, ("max_tokens", lambda a: dict(max_tokens=2**25))),
    ),
    "reset": Contract("_memory_reset", _reset, bad_arguments=_BAD_POOL),
    "attention": Contract(
        "paged_attention", _attention, bad_arguments=_BAD_ATTENTION, bad_values=_BAD_REQUESTS
    ),
    "ragged attention": Contract(
        "paged_attention",
        _ragged_attention,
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
        lambda n, seed: _attention(n, seed, "paged_attention_out"),
        overwrites=True,
        bad_arguments=(("out", lambda a: dict(out=a["out"][:1].expand_as(a["out"]))),),
        bad_values=_BAD_REQUESTS[:1],
    ),
    "chosen keys": Contract(
        "topk_attention",
        _chosen,
        bad_arguments=(*_BAD_CACHES, ("slots", lambda a: dict(slots=a["slots"][1:]))),
        bad_values=(("slots", (2, 1), 80, 2),),
    ),
    "self-attention": Contract(
        "varlen_attention",
        _self_attention,
        bad_arguments=(
            ("q", lambda a: dict(q=a["q"][:, :, :3], sinks=None)),
            ("v", lambda a: dict(v=a["v"][..., :12])),
            ("k", lambda a: dict(k=a["k"][:, 1:])),
            *_BAD_ATTENTION[-3:],
        ),
        accuracy=F16,
    ),
    "packed self-attention": Contract(
        "varlen_attention", _packed_attention, bad_values=_BAD_OFFSETS, accuracy=F16
    ),
    "append": Contract(
        "append_kv",
        _append,
        bad_arguments=_BAD_CACHES,
        bad_values=(("slots", (2,), 49 * 16, slice(0)),),
    ),
    "append joined": Contract(
        "append_kv_joined",
        lambda n, seed: _append(n, seed, "append_kv_joined"),
        bad_arguments=(
            ("kv_cache", lambda a: dict(kv_cache=a["kv_cache"][:, :, :1])),
            ("kv_cache", lambda a: dict(kv_cache=a["kv_cache"][:, :, :1].expand_as(a["kv_cache"]))),
            ("v", lambda a: dict(v=a["v"][..., :32])),
        ),
        bad_values=(("slots", (2,), 49 * 16, slice(0)),),
    ),
    "append rotary": Contract(
        "append_kv_rotary",
        _rotary,
        bad_arguments=(("cos", lambda a: dict(cos=a["cos"][:, :4], sin=a["sin"][:, :4])),),
    ),
    "merge": Contract(
        "merge_attention",
        lambda n, seed: _example(
            "merge_attention", seed, parts=3, tokens=n, Hq=4, Dv=64, dtype=F32
        ),
    ),
    "quantize": Contract(
        "fp8_quantize",
        lambda n, seed: _example("fp8_quantize", seed, M=n, K=144, dtype=F32),
        any_rank=("x",),
        bad_arguments=(
            ("block_rows", lambda a: dict(block_rows=64)),
            ("min_amax", lambda a: dict(min_amax=-1.0)),
            ("min_amax", lambda a: dict(min_amax=float("nan"))),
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
        _grouped_by_row,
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
        overwrites=True,
        accuracy=F16,  # FP8 tensor cores sum in fewer bits than float32 has
        bad_arguments=(*_BAD_OPERANDS, ("out", lambda a: dict(out=a["out"].mT.contiguous().mT))),
        bad_values=(("offsets", (1,), 200, 1), ("offsets", (0,), -128, ...)),
        more_kernels=6,
    ),
    "linear": Contract(
        "fp8_linear",
        _linear,
        any_rank=("x",),
        bad_arguments=(("weight", lambda a: dict(weight=a["weight"][:40])),),
        more_kernels=12,
    ),
    "frozen linear": Contract(
        "_quantize_fp8_gemm",
        lambda n, seed: _linear(n, seed, "_quantize_fp8_gemm"),
        any_rank=("x",),
        more_kernels=12,
    ),
    "gemm out": Contract(
        "fp8_gemm_out",
        _into(_gemm),
        overwrites=True,
        bad_arguments=(
            ("out", lambda a: dict(out=a["out"].mT.contiguous().mT)),
            ("max_sms", lambda a: dict(max_sms=-1)),
        ),
        more_kernels=6,
    ),
    "grouped out": Contract(
        "fp8_gemm_grouped_out",
        _into(_grouped),
        overwrites=True,
        bad_values=(("offsets", (1,), 1, ...),),
        more_kernels=6,
    ),
    "masked out": Contract("fp8_gemm_masked_out", _into(_masked), overwrites=True, more_kernels=6),
    "grouped linear": Contract(
        "fp8_grouped_linear",
        _grouped_linear,
        bad_arguments=(("weight", lambda a: dict(weight=a["weight"][:, :40])),),
        bad_values=(("offsets", (1,), 1, ...), ("offsets", (2,), 41, ...)),
        more_kernels=12,
    ),
    "moe": Contract(
        "fp8_moe",
        _moe,
        accuracy=E4M3,  # the hidden values are rounded to it, some of them the other way
        bad_arguments=(
            ("w13", lambda a: dict(w13=a["w13"][:, :128])),
            ("topk_weights", lambda a: dict(topk_weights=a["topk_weights"][:, :1])),
            ("w2_scale", lambda a: dict(w2_scale=a["w2_scale"][:2])),
        ),
        bad_values=(("topk_ids", (2, 1), 3, 2),),
        more_kernels=6,
    ),
    "norm and linear": Contract(
        "fused_linear",
        _fused(fp8=False),
        any_rank=("x",),
        bad_arguments=(("up", lambda a: dict(up=a["x"])), ("eps", lambda a: dict(eps=-1.0))),
        more_kernels=1,
    ),
    "swiglu and linear": Contract(
        "fused_linear", _fused(swiglu=True), any_rank=("x",), more_kernels=6
    ),
    "sdd": Contract(
        "blocksparse_sdd",
        _sparse("blocksparse_sdd", dict(M=32, N=48, K=24)),
        int32_only=("index",),
        bad_arguments=_BAD_LAYOUTS,
        bad_values=(("index", (_FIRST_ENTRY,), 3, (slice(None), slice(2))),),
        more_kernels=3,
    ),
    "dsd": Contract(
        "blocksparse_dsd",
        _sparse("blocksparse_dsd", dict(M=32, N=24, K=48)),
        int32_only=("index",),
        bad_arguments=(*_BAD_LAYOUTS, ("b", lambda a: dict(transpose=True))),
        bad_values=(("index", (_FIRST_ENTRY + 1,), 6, (slice(None), 0)),),
        more_kernels=3,
    ),
    "dds": Contract(
        "blocksparse_dds",
        _sparse("blocksparse_dds", dict(M=24, N=48, K=32)),
        int32_only=("index",),
        more_kernels=3,
    ),
    "sparse attention": Contract(
        "blocksparse_attention",
        _sparse("blocksparse_attention", dict(Hq=2, Hkv=1, M=70, N=137, D=16), 64, causal=False),
        int32_only=("index",),
        bad_arguments=(
            *_BAD_LAYOUTS,
            ("q", lambda a: dict(q=a["q"][:, :, :64])),
            ("k", lambda a: dict(k=a["k"][:, :, :128], v=a["v"][:, :, :128])),
            ("q", lambda a: {name: a[name][..., :12] for name in "qkv"}),
            ("the layout", lambda a: dict(q=a["q"].repeat(1, 2, 1, 1))),
            ("scale", lambda a: dict(scale=float("nan"))),
        ),
        bad_values=(("index", (_FIRST_ENTRY,), 3, (slice(None), 0)),),
    ),
    "index": Contract(
        "_blocksparse_index",
        lambda n, seed: (
            _example("_blocksparse_index", seed, H=n, rows=3, columns=9, percent=50)
            | dict(capacity=40000)
        ),
        bad_arguments=(
            ("block", lambda a: dict(block=8)),
            ("capacity", lambda a: dict(capacity=-1)),
        ),
    ),
    "softmax": Contract(
        "blocksparse_softmax",
        _sparse("blocksparse_softmax", dict(M=32, N=48), scale=0.5, causal=True),
        int32_only=("index",),
        bad_arguments=(("scale", lambda a: dict(scale=float("inf"))),),
    ),
}
