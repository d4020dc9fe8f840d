"""One example call of each op, for `inspect`, the bench, the contract suite and the compile test.

An example's parameters are its options in `sdm-ops inspect`, but for those that are keyword-only.
It returns valid arguments for `torch.ops.sdm`, by name.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..blocksparse.layout import BlockLayout
from ..gemm.inputs import ScaleRule
from ..memory.inputs import Writes
from ..memory.pools.compact import CompactPool
from ..memory.pools.journal import Record, append
from ..memory.pools.layout import Layout
from ..runtime.dtypes import E4M3
from ..runtime.sizes import ceil_div

Arguments = dict[str, Any]
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
MAX_MASK = 2**22  # blocks, stored or not, since the layout is really built


class Draw:
    """Makes tensors with the same values on any device. On the meta device they cost nothing."""

    def __init__(self, device: torch.device | str, seed: int = 0) -> None:
        self.device = torch.device(device)
        self.generator = torch.Generator().manual_seed(seed)

    def _make(self, dtype: torch.dtype, shape: Sequence[int], fill: Callable[[], Tensor]) -> Tensor:
        if self.device.type == "meta":
            return torch.empty(shape, dtype=dtype, device="meta")
        return fill().to(self.device, dtype).contiguous()

    def normal(self, dtype: torch.dtype, *shape: int, std: float = 1.0) -> Tensor:
        return self._make(dtype, shape, lambda: torch.randn(shape, generator=self.generator) * std)

    def uniform(
        self, dtype: torch.dtype, *shape: int, low: float = 0.0, high: float = 1.0
    ) -> Tensor:
        def fill() -> Tensor:
            return torch.empty(shape).uniform_(low, high, generator=self.generator)

        return self._make(dtype, shape, fill)

    def distinct(self, end: int, *shape: int) -> Tensor:
        """Indices below `end` that differ along the last dimension."""

        def fill() -> Tensor:
            return torch.rand(*shape[:-1], end, generator=self.generator).topk(shape[-1]).indices

        return self._make(torch.int32, shape, fill)

    def steps(self, count: int, first: int, step: int = 0) -> Tensor:
        return self._make(torch.int32, (count,), lambda: first + step * torch.arange(count))


class Example(NamedTuple):
    op: str
    make: Callable[..., Arguments]  # from a Draw and the options
    differentiable: Sequence[str]
    variants: Sequence[dict[str, Any]]  # options that between them reach all the op's kernels
    other_sizes: Sequence[dict[str, Any]]  # that build those kernels in their most demanding forms

    def arguments(self, draw: Draw, **options: Any) -> Arguments:
        arguments = self.make(draw, **options)
        for name in self.differentiable:
            if arguments.get(name) is not None:
                arguments[name].requires_grad_()
        return arguments

    def run(self, draw: Draw, **options: Any) -> None:
        """Calls the op, and then its backward if it has one."""
        result = getattr(torch.ops.sdm, self.op)(**self.arguments(draw, **options))
        if self.differentiable:
            first = result[0] if isinstance(result, tuple) else result
            first.backward(draw.normal(first.dtype, *first.shape))


EXAMPLES: dict[str, Example] = {}
_Make = Callable[..., Arguments]


def _example(
    *variants: dict[str, Any],
    differentiable: Sequence[str] = (),
    other_sizes: Sequence[dict[str, Any]] = (),
) -> Callable[[_Make], _Make]:
    def register(make: _Make) -> _Make:
        op = make.__name__
        EXAMPLES[op] = Example(op, make, differentiable, variants or [{}], other_sizes)
        return make

    return register


# Memory.

# The most entries in float32, and rows that are not aligned.
_OTHER_BANKS = [
    dict(H=1, S=256**2, D=128, W=256, R=256, dtype=F32),
    dict(H=1, S=32**2, D=35, W=8, R=8, dtype=F16),
]
_TWO_CHUNKS = 2100
_NARROW_HEADS = dict(T=_TWO_CHUNKS, H=16, D=120, S=57600)
_SCANS = [dict(T=_TWO_CHUNKS), dict(T=_TWO_CHUNKS, packed=True)]
_MOST_NARROW = [_NARROW_HEADS | dict(B=4, W=256, R=256, dtype=F16)]
_STEPS = [dict(B=1, T=_TWO_CHUNKS), {}, dict(T=4, commit=True)]


def _tokens(
    draw: Draw, lead: tuple[int, int, int], S: int, D: int, W: int, R: int, dtype: torch.dtype
) -> Arguments:
    return {
        "k_idx": draw.distinct(S, *lead, W),
        "k": draw.uniform(dtype, *lead, W, high=2 / W),
        "v": draw.normal(dtype, *lead, D),
        "beta": draw.uniform(F32, *lead),
        "g": draw.uniform(F32, *lead, low=-0.1, high=0.0),
        "q_idx": draw.distinct(S, *lead, R),
        "q": draw.uniform(dtype, *lead, R, high=2 / R),
    }


@_example(
    differentiable=["scores"],
    other_sizes=[dict(k=256, dtype=F32), dict(columns=32, k=8, dtype=F16)],
)
def product_key_topk(
    draw: Draw, rows: int = 65536, factors: int = 2, columns: int = 256, k: int = 64,
    dtype: torch.dtype = BF16,
) -> Arguments:  # fmt: skip
    scores = draw.normal(dtype, rows, factors * columns)
    return {"scores": scores, "factors": [columns] * factors, "k": k}


@_example(
    *_SCANS,
    _NARROW_HEADS | dict(B=4),
    other_sizes=[bank | scan for bank in _OTHER_BANKS for scan in _SCANS] + _MOST_NARROW,
    differentiable=["bank", "k", "v", "beta", "g", "q"],
)
def memory_scan(
    draw: Draw, B: int = 1, T: int = 4096, H: int = 2, S: int = 65536, D: int = 1024, W: int = 64,
    R: int = 64, packed: bool = False, dtype: torch.dtype = BF16,
) -> Arguments:  # fmt: skip
    arguments = {"bank": draw.normal(dtype, H, S, D), **_tokens(draw, (B, T, H), S, D, W, R, dtype)}
    return arguments | ({"cu_seqlens": draw.steps(2, 0, T)} if packed else {})


@_example(
    *_STEPS,
    _NARROW_HEADS | dict(B=4),
    other_sizes=[bank | step for bank in _OTHER_BANKS for step in _STEPS],
)
def memory_step(
    draw: Draw, B: int = 16, T: int = 1, H: int = 2, S: int = 65536, D: int = 1024, W: int = 64,
    R: int = 64, ragged: bool = False, commit: bool = False, dtype: torch.dtype = BF16,
) -> Arguments:  # fmt: skip
    pool_rows = 2 * B + 1
    arguments = {
        "pool": draw.normal(dtype, pool_rows, H, S, D),
        "rows": draw.distinct(pool_rows, B),
    }
    arguments |= _tokens(draw, (1, B * T, H) if ragged else (B, T, H), S, D, W, R, dtype)
    if ragged:
        arguments["cu_seqlens"] = draw.steps(B + 1, 0, T)
    if commit:
        arguments["commit"] = draw.steps(B, T // 2)
    return arguments


@_example(dict(T=_TWO_CHUNKS), dict(T=4, commit=True))
def memory_write(
    draw: Draw, B: int = 1, T: int = 4096, H: int = 2, S: int = 65536, D: int = 1024, W: int = 64,
    ragged: bool = False, commit: bool = False, dtype: torch.dtype = BF16,
) -> Arguments:  # fmt: skip
    arguments = memory_step(draw, B, T, H, S, D, W, 1, ragged, commit, dtype)
    return {name: x for name, x in arguments.items() if name not in ("q_idx", "q")}


@_example()
def _memory_copy(
    draw: Draw, B: int = 1, H: int = 2, S: int = 64, D: int = 64, dtype: torch.dtype = BF16
) -> Arguments:
    pool = draw.normal(dtype, 2 * B + 1, H, S, D)
    return {"pool": pool, **{name: draw.distinct(len(pool), B) for name in ("sources", "targets")}}


_JOURNAL_PAGE = 4


@_example()
def _memory_append(
    draw: Draw, tokens: int = 8, H: int = 2, S: int = 64, D: int = 64, W: int = 8,
    dtype: torch.dtype = BF16,
) -> Arguments:  # fmt: skip
    *writes, _, _ = _tokens(draw, (1, tokens, H), S, D, W, 1, dtype).items()
    shape = tokens + 1, _JOURNAL_PAGE, Record.of(H, D, W, False, dtype).bytes
    journal = torch.zeros(shape, dtype=torch.uint8, device=draw.device)
    return {
        "journal": journal,
        "slots": draw.distinct(tokens * _JOURNAL_PAGE, tokens),
        **dict(writes),
    }


@_example(dict(pages=1))
def _memory_restore(
    draw: Draw, B: int = 1, pages: int = 8, H: int = 2, S: int = 64, D: int = 64, W: int = 8,
    dtype: torch.dtype = BF16,
) -> Arguments:  # fmt: skip
    tokens = B * pages * _JOURNAL_PAGE
    journal, _, *writes = _memory_append(draw, tokens, H, S, D, W, dtype).values()
    if not journal.is_meta:
        append(journal, draw.steps(tokens, 0, 1), Writes._make(writes))
    return _memory_reset(draw, B, H, S, D, dtype) | {
        "journal": journal,
        "page_table": draw.distinct(B * pages, B * pages).view(B, pages).clone(),
        "seq_lens": draw.steps(B, pages * _JOURNAL_PAGE),
        "num_writes": W,
        "decay_per_write": False,
        "max_tokens": None,
    }


@_example()
def _memory_reset(
    draw: Draw, B: int = 1, H: int = 2, S: int = 64, D: int = 64, dtype: torch.dtype = BF16
) -> Arguments:
    pool, bank = draw.normal(dtype, 2 * B + 1, H, S, D), draw.normal(dtype, H, S, D)
    return {"pool": pool, "rows": draw.distinct(len(pool), B), "bank": bank}


def _on_a_compact_pool(draw: Draw, arguments: Arguments, dtype: torch.dtype) -> Arguments:
    """In place of the dense `pool`: one with room for all, whose rows have each written a third."""
    P, H, S, _ = shape = arguments.pop("pool").shape
    heap, *tables = CompactPool.empty(shape, P * H * S, dtype, draw.device).tensors
    pool = Layout(draw.normal(dtype, *heap.shape), *tables)
    if not heap.is_meta:
        written = pool.places[..., ::3]
        written.copy_(pool.free_places[-written.numel() :].view_as(written))
        pool.free_count.sub_(written.numel())
        pool.used.fill_(written[0].numel())
    return pool._asdict() | arguments


@_example(*_STEPS, dict(B=1, T=64, H=16, D=120, S=57600))
def _compact_step(
    draw: Draw, B: int = 16, T: int = 1, H: int = 2, S: int = 65536, D: int = 1024, W: int = 64,
    R: int = 64, ragged: bool = False, commit: bool = False, dtype: torch.dtype = BF16,
    pool_dtype: torch.dtype = F32,
) -> Arguments:  # fmt: skip
    arguments: Arguments = dict.fromkeys(("cu_seqlens", "commit", "max_seqlen"))
    arguments |= memory_step(draw, B, T, H, S, D, W, R, ragged, commit, dtype)
    return _on_a_compact_pool(draw, arguments | {"bank": draw.normal(dtype, H, S, D)}, pool_dtype)


@_example()
def _compact_copy(
    draw: Draw, B: int = 1, H: int = 2, S: int = 64, D: int = 64, dtype: torch.dtype = BF16
) -> Arguments:
    return _on_a_compact_pool(draw, _memory_copy(draw, B, H, S, D, dtype), dtype)


@_example()
def _memory_project(draw: Draw, tokens: int = 64, dim: int = 2048, width: int = 1024) -> Arguments:
    return {
        "x": draw.normal(BF16, tokens, dim),
        "weights": [draw.normal(BF16, width, dim) for _ in range(2)],
        "biases": [draw.normal(BF16, width) for _ in range(2)],
    }


# Attention.


def _caches(
    draw: Draw, dtype: torch.dtype, shape: tuple[int, ...], Dv: int, latent: bool
) -> Arguments:
    k_cache = draw.normal(dtype, *shape)
    if latent:
        if shape[-1] < Dv:
            raise ValueError(f"expected Dv of at most D={shape[-1]} in a latent cache, got {Dv}")
        return {"k_cache": k_cache, "v_cache": k_cache[..., :Dv]}
    # Every meta tensor starts at address 0, where V would be taken for a view of K.
    v_cache = draw.normal(dtype, shape[0] + 1, *shape[1:-1], Dv)[1:]
    return {"k_cache": k_cache, "v_cache": v_cache if v_cache.is_meta else v_cache.clone()}


@_example(
    dict(B=1, fp8=True),
    dict(B=1, D=512),
    dict(B=1, Hq=128, Hkv=1, D=576, Dv=512, latent=True),
    dict(B=1, Hq=16, Hkv=1, D=576, Dv=512),
    dict(B=1, batch_invariant=True, length=4096),
    other_sizes=[
        dict(B=1, queries=512, D=64, fp8=True),
        dict(B=1, queries=512, D=192, Dv=128),
        dict(B=1, queries=512, D=256, length=4096),
    ],
)
def paged_attention(
    draw: Draw, B: int = 64, queries: int = 1, Hq: int = 32, Hkv: int = 8, D: int = 128,
    Dv: int | None = None, page_size: int = 16, latent: bool = False, fp8: bool = False,
    batch_invariant: bool = False, dtype: torch.dtype = BF16, *, length: int = 1,
) -> Arguments:  # fmt: skip
    width = ceil_div(length, page_size)
    pages = B * width + 1
    arguments = {
        "q": draw.normal(dtype, B * queries, Hq, D),
        **_caches(draw, E4M3 if fp8 else dtype, (pages, page_size, Hkv, D), Dv or D, latent),
        "page_table": draw.distinct(pages, B * width).view(B, width).clone(),
        "seq_lens": draw.steps(B, length),
    }
    if queries > 1:
        arguments |= {"cu_seqlens_q": draw.steps(B + 1, 0, queries), "max_seqlen_q": queries}
    return arguments | ({"batch_invariant": True} if batch_invariant else {})


@_example(dict(B=1, queries=17, dtype=F16))
def paged_attention_out(draw: Draw, **options: Any) -> Arguments:
    arguments = paged_attention(draw, **options)
    q, Dv = arguments["q"], arguments["v_cache"].shape[-1]
    return {
        "out": q.new_zeros(*q.shape[:2], Dv),
        "lse": q.new_zeros(q.shape[:2], dtype=F32),
    } | arguments


paged_attention_out.__wrapped__ = paged_attention  # type: ignore[attr-defined]  # for its options


@_example(dict(fp8=True))
def append_kv(
    draw: Draw, tokens: int = 64, Hkv: int = 8, D: int = 128, fp8: bool = False,
    dtype: torch.dtype = BF16,
) -> Arguments:  # fmt: skip
    pages = tokens // 2 + 1
    return {
        **_caches(draw, E4M3 if fp8 else dtype, (pages, 16, Hkv, D), D, latent=False),
        "k": draw.normal(dtype, tokens, Hkv, D),
        "v": draw.normal(dtype, tokens, Hkv, D),
        "slots": draw.distinct(pages * 16, tokens),
    }


@_example()
def append_kv_rotary(
    draw: Draw, tokens: int = 64, Hq: int = 32, Hkv: int = 8, D: int = 128, angles: int = 64
) -> Arguments:
    turns = {name: draw.uniform(F32, tokens, angles) for name in ("cos", "sin")}
    return append_kv(draw, tokens, Hkv, D) | {"q": draw.normal(BF16, tokens, Hq, D), **turns}


@_example()
def append_kv_joined(draw: Draw, **options: Any) -> Arguments:
    arguments = append_kv(draw, **options)
    pages, page_size, Hkv, D = (cache := arguments.pop("k_cache")).shape
    del arguments["v_cache"]
    return {"kv_cache": draw.normal(cache.dtype, pages, page_size, 2, Hkv, D)} | arguments


append_kv_joined.__wrapped__ = append_kv  # type: ignore[attr-defined]  # for its options


@_example()
def merge_attention(
    draw: Draw, parts: int = 2, tokens: int = 64, Hq: int = 32, Dv: int = 128,
    dtype: torch.dtype = BF16,
) -> Arguments:  # fmt: skip
    outs = draw.normal(dtype, parts, tokens, Hq, Dv)
    return {"outs": outs, "lses": draw.normal(F32, parts, tokens, Hq)}


# FP8.


def _operand(draw: Draw, name: str, block_rows: int, *shape: int) -> Arguments:
    scale_shape, _ = ScaleRule(block_rows).scale_layout(shape)
    return {
        name: draw.uniform(E4M3, *shape, low=-200, high=200),
        f"{name}_scale": draw.uniform(F32, *scale_shape, low=0.002, high=0.012),
    }


@_example()
def fp8_quantize(
    draw: Draw, M: int = 4096, K: int = 7168, block_rows: int = 1, transposed: bool = False,
    dtype: torch.dtype = BF16,
) -> Arguments:  # fmt: skip
    x = draw.normal(dtype, K, M).T if transposed else draw.normal(dtype, M, K)
    return {"x": x, "block_rows": block_rows}


@_example(dict(M=3), {})
def fp8_gemm(
    draw: Draw, M: int = 4096, N: int = 4096, K: int = 7168, dtype: torch.dtype = BF16
) -> Arguments:
    return _operand(draw, "a", 1, M, K) | _operand(draw, "b", 128, N, K) | {"out_dtype": dtype}


@_example({}, dict(row_groups=True))
def fp8_gemm_grouped(
    draw: Draw, G: int = 8, M: int = 32768, N: int = 4096, K: int = 7168, row_groups: bool = False
) -> Arguments:
    operands = _operand(draw, "a", 1, M, K) | _operand(draw, "b", 128, G, N, K)
    if row_groups:
        return operands | {"row_groups": draw.steps(M, 0, 1) // 128 % G}
    return operands | {"offsets": draw.steps(G, M // G, M // G)}


@_example()
def fp8_gemm_masked(
    draw: Draw, G: int = 32, M: int = 1024, N: int = 4096, K: int = 7168, expected_rows: int = 32
) -> Arguments:
    operands = _operand(draw, "a", 1, G, M, K) | _operand(draw, "b", 128, G, N, K)
    return operands | {
        "counts": draw.steps(G, min(M, expected_rows)),
        "expected_rows": expected_rows,
    }


@_example()
def fp8_wgrad(
    draw: Draw, M: int = 4096, N: int = 7168, K: int = 4096, G: int | None = None
) -> Arguments:
    operands = _operand(draw, "a", 1, M, K) | _operand(draw, "b", 1, N, K)
    if G is None:
        return {"out": draw.normal(F32, M, N), **operands}
    group_size = K // G // 128 * 128
    offsets = draw.steps(G, group_size, group_size)
    return {"out": draw.normal(F32, G, M, N), **operands, "offsets": offsets}


@_example(differentiable=["x", "weight", "bias"])
def fp8_linear(
    draw: Draw, M: int = 4096, N: int = 7168, K: int = 4096, dtype: torch.dtype = BF16
) -> Arguments:
    return {"x": draw.normal(dtype, M, K), "weight": draw.normal(dtype, N, K)}


@_example(differentiable=["x", "bias"])
def _quantize_fp8_gemm(draw: Draw, M: int = 3, N: int = 4096, K: int = 4096) -> Arguments:
    weight, scale = _operand(draw, "weight", 128, N, K).values()
    return {"x": draw.normal(BF16, M, K), "weight": weight, "weight_scale_inv": scale, "bias": None}


@_example(dict(M=3))
def fp8_gemm_out(draw: Draw, M: int = 4096, N: int = 4096, K: int = 7168) -> Arguments:
    operands = _operand(draw, "a", 1, M, K) | _operand(draw, "b", 128, N, K)
    return {"out": draw.normal(BF16, M, N), **operands}


@_example()
def fp8_gemm_grouped_out(
    draw: Draw, G: int = 8, M: int = 32768, N: int = 4096, K: int = 7168
) -> Arguments:
    return {"out": draw.normal(BF16, M, N), **fp8_gemm_grouped(draw, G, M, N, K)}


@_example()
def fp8_gemm_masked_out(
    draw: Draw, G: int = 32, M: int = 1024, N: int = 4096, K: int = 7168, expected_rows: int = 32
) -> Arguments:
    return {"out": draw.normal(BF16, G, M, N), **fp8_gemm_masked(draw, G, M, N, K, expected_rows)}


@_example(
    {}, dict(M=16, fp8=False, constant_weights=True), dict(swiglu=True, constant_weights=True)
)
def fused_linear(
    draw: Draw, M: int = 1, N: int = 4096, K: int = 4096, fp8: bool = True, swiglu: bool = False,
    constant_weights: bool = False,
) -> Arguments:  # fmt: skip
    """With RMSNorm, unless with SwiGLU."""
    arguments = {"x": draw.normal(BF16, M, K), "weight": draw.normal(BF16, N, K, std=K**-0.5)}
    if fp8:
        arguments |= _quantize_fp8_gemm(draw, M, N, K)
    before = {"up": draw.normal(BF16, M, K)} if swiglu else {"norm_weight": draw.normal(BF16, K)}
    after = {"residual": draw.normal(BF16, M, N)}
    return arguments | before | after | {"constant_weights": constant_weights}


@_example(differentiable=["x", "weight"])
def fp8_grouped_linear(
    draw: Draw, G: int = 8, M: int = 32768, N: int = 4096, K: int = 7168, dtype: torch.dtype = BF16
) -> Arguments:
    return {
        "x": draw.normal(dtype, M, K),
        "weight": draw.normal(dtype, G, N, K),
        "offsets": draw.steps(G, M // G, M // G),
    }


@_example(dict(T=1), {})
def fp8_moe(
    draw: Draw, T: int = 8192, E: int = 64, k: int = 8, K: int = 2048, width: int = 768,
    dtype: torch.dtype = BF16,
) -> Arguments:  # fmt: skip
    return {
        "x": draw.normal(dtype, T, K, std=K**-0.5),
        "topk_ids": draw.distinct(E, T, k),
        "topk_weights": draw.uniform(F32, T, k),
        **_operand(draw, "w13", 128, E, 2 * width, K),
        **_operand(draw, "w2", 128, E, K, width),
    }


# Block-sparse. A `mask` takes the place of a random one with `percent` of its blocks stored.

_FLOAT32_BLOCKS = dict(block=128, dtype=F32)  # which take the most registers
_ONE_FULL_ROW = torch.eye(128, dtype=torch.bool)[None].index_fill(1, torch.tensor(0), True)


def _layout(
    draw: Draw,
    rows: int,
    columns: int,
    block: int,
    percent: int,
    mask: Any,
    capacity: int | None = None,
) -> BlockLayout:
    if mask is None:
        shape = ceil_div(rows, block), ceil_div(columns, block)
        if rows % block or columns % block or shape[0] * shape[1] > MAX_MASK:
            expected = f"up to {MAX_MASK:,} whole blocks of {block}"
            raise ValueError(f"expected a sparse matrix of {expected}, got {rows} x {columns}")
        mask = torch.rand(1, *shape, generator=draw.generator) < percent / 100
    if capacity is None:
        return BlockLayout(mask, block).to(draw.device)
    return BlockLayout(mask.to(draw.device), block, capacity)


def _sparse_call(
    draw: Draw, layout: BlockLayout, Z: int, dtype: torch.dtype, **shapes: tuple[int, int] | None
) -> Arguments:
    """Each operand has a dense shape, or else is sparse."""
    sparse_shape = (layout.nnz, layout.block, layout.block)
    operands = {
        name: draw.normal(dtype, Z, *(sparse_shape if shape is None else (layout.shape[0], *shape)))
        for name, shape in shapes.items()
    }
    return operands | {"index": layout.index, "sizes": layout.sizes}


@_example(_FLOAT32_BLOCKS, differentiable=["a", "b"])
def blocksparse_sdd(
    draw: Draw, M: int = 4096, N: int = 4096, K: int = 4096, block: int = 64, percent: int = 10,
    dtype: torch.dtype = BF16, *, Z: int = 1, mask: Tensor | None = None,
) -> Arguments:  # fmt: skip
    layout = _layout(draw, M, N, block, percent, mask)
    return _sparse_call(draw, layout, Z, dtype, a=(M, K), b=(K, N))


@_example(
    _FLOAT32_BLOCKS,
    dict(M=2048, N=2048, K=2048, block=16, mask=_ONE_FULL_ROW),
    dict(M=256, N=16384, K=2**17, block=128),  # whose sums are taken in stretches
    differentiable=["values", "b"],
)
def blocksparse_dsd(
    draw: Draw, M: int = 4096, N: int = 4096, K: int = 4096, block: int = 64, percent: int = 10,
    dtype: torch.dtype = BF16, *, Z: int = 1, mask: Tensor | None = None,
) -> Arguments:  # fmt: skip
    layout = _layout(draw, M, K, block, percent, mask)
    return _sparse_call(draw, layout, Z, dtype, values=None, b=(K, N))


@_example(_FLOAT32_BLOCKS, differentiable=["a", "values"])
def blocksparse_dds(
    draw: Draw, M: int = 4096, N: int = 4096, K: int = 4096, block: int = 64, percent: int = 10,
    dtype: torch.dtype = BF16, *, Z: int = 1, mask: Tensor | None = None,
) -> Arguments:  # fmt: skip
    layout = _layout(draw, K, N, block, percent, mask)
    return _sparse_call(draw, layout, Z, dtype, a=(M, K), values=None)


@_example({}, dict(capacity=500), differentiable=["values"])
def blocksparse_softmax(
    draw: Draw, M: int = 4096, N: int = 4096, block: int = 64, percent: int = 10,
    capacity: int | None = None, dtype: torch.dtype = BF16,
    *, Z: int = 1, mask: Tensor | None = None,
) -> Arguments:  # fmt: skip
    layout = _layout(draw, M, N, block, percent, mask, capacity)
    return _sparse_call(draw, layout, Z, dtype, values=None)


@_example(
    {},
    dict(Z=1, Hq=2, Hkv=1, block=16),
    differentiable=["q", "k", "v"],
    other_sizes=[dict(block=128, D=64, dtype=F16), dict(D=256), dict(D=256, block=128, dtype=F32)],
)
def blocksparse_attention(
    draw: Draw, Z: int = 2, Hq: int = 16, Hkv: int = 16, M: int = 4096, N: int = 4096, D: int = 128,
    block: int = 64, percent: int = 10, causal: bool = True, dtype: torch.dtype = BF16,
    *, mask: Tensor | None = None,
) -> Arguments:  # fmt: skip
    layout = _layout(draw, M, N, block, percent, mask)
    keys = {name: draw.normal(dtype, Z, Hkv, N, D) for name in "kv"}
    options = {"index": layout.index, "sizes": layout.sizes, "causal": causal}
    return {"q": draw.normal(dtype, Z, Hq, M, D), **keys, **options}


@_example(other_sizes=[dict(block=16)])
def _blocksparse_index(
    draw: Draw, H: int = 16, rows: int = 256, columns: int = 256, block: int = 64, percent: int = 10
) -> Arguments:
    mask = draw.uniform(F32, H, rows, columns) < percent / 200
    return {"mask": mask, "block": block, "capacity": H * rows * columns * percent // 100}
