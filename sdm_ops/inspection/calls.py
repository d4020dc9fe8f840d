"""A call of each op on meta tensors. A function's parameters are its options on the command line.

A differentiable op is followed by its backward.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..attention import ops as attention
from ..blocksparse import layout as sparse
from ..gemm import ops as gemm
from ..memory import ops as memory
from ..memory.inputs import Tokens
from ..runtime.checks import E4M3
from ..runtime.sizes import ceil_div

CALLS: dict[str, Callable[..., Any]] = {}
BF16 = torch.bfloat16
MAX_MASK = 2**22  # blocks, stored or not, since the layout is really built


def _listed(call: Callable[..., Any]) -> Callable[..., Any]:
    CALLS[call.__name__] = call
    return call


def _empty(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _ints(*shape: int) -> Tensor:
    return _empty(torch.int32, *shape)


def _trained(dtype: torch.dtype, *shape: int) -> Tensor:
    return _empty(dtype, *shape).requires_grad_()


def _backward(y: Tensor) -> None:
    y.backward(torch.empty_like(y))


def _tokens(dtype: torch.dtype, lead: tuple[int, int, int], D: int, W: int, R: int) -> Tokens:
    beta, g = (_empty(torch.float32, *lead) for _ in range(2))
    k, v, q = (_empty(dtype, *lead, n) for n in (W, D, R))
    return Tokens(_ints(*lead, W), k, v, beta, g, _ints(*lead, R), q)


@_listed
def product_key_topk(
    rows: int = 65536, factors: int = 2, columns: int = 256, k: int = 64, dtype: torch.dtype = BF16
) -> None:
    scores = _trained(dtype, rows, factors * columns)
    _backward(memory.product_key_topk(scores, [columns] * factors, k)[0])


@_listed
def memory_scan(
    B: int = 1, T: int = 4096, H: int = 2, S: int = 65536, D: int = 1024, W: int = 64, R: int = 64,
    packed: bool = False, dtype: torch.dtype = BF16,
) -> None:  # fmt: skip
    bank, x = _trained(dtype, H, S, D), _tokens(dtype, (B, T, H), D, W, R)
    _backward(memory.memory_scan(bank, *x, _ints(2) if packed else None)[0])


@_listed
def memory_step(
    B: int = 16, T: int = 1, H: int = 2, S: int = 65536, D: int = 1024, W: int = 64, R: int = 64,
    ragged: bool = False, commit: bool = False, dtype: torch.dtype = BF16,
) -> None:  # fmt: skip
    x = _tokens(dtype, (1, B * T, H) if ragged else (B, T, H), D, W, R)
    requests = (_ints(B + 1) if ragged else None, _ints(B) if commit else None)
    memory.memory_step(_empty(dtype, B, H, S, D), _ints(B), *x, *requests)


def _caches(dtype: torch.dtype, page_size: int, Hkv: int, D: int, Dv: int, latent: bool) -> Any:
    # Every meta tensor starts at address 0, where V would be taken for a view of K.
    k_cache, apart = _empty(dtype, 2, page_size, Hkv, D), _empty(dtype, 3, page_size, Hkv, Dv)[1:]
    if latent and Dv > D:
        raise ValueError(f"expected Dv of at most D={D} in a latent cache, got {Dv}")
    return k_cache, k_cache[..., :Dv] if latent else apart


@_listed
def paged_attention(
    B: int = 64, queries: int = 1, Hq: int = 32, Hkv: int = 8, D: int = 128, Dv: int | None = None,
    page_size: int = 16, latent: bool = False, fp8: bool = False, batch_invariant: bool = False,
    dtype: torch.dtype = BF16,
) -> None:  # fmt: skip
    k_cache, v_cache = _caches(E4M3 if fp8 else dtype, page_size, Hkv, D, Dv or D, latent)
    attention.paged_attention(
        _empty(dtype, B * queries, Hq, D), k_cache, v_cache, _ints(B, 2), _ints(B), None,
        _ints(B + 1) if queries > 1 else None, queries, batch_invariant=batch_invariant,
    )  # fmt: skip


CALLS["paged_attention_out"] = paged_attention  # the same launches


@_listed
def append_kv(
    tokens: int = 64, Hkv: int = 8, D: int = 128, fp8: bool = False, dtype: torch.dtype = BF16
) -> None:
    k_cache, v_cache = _caches(E4M3 if fp8 else dtype, 16, Hkv, D, D, latent=False)
    k = _empty(dtype, tokens, Hkv, D)
    attention.append_kv(k_cache, v_cache, k, k, _ints(tokens))


@_listed
def merge_attention(
    parts: int = 2, tokens: int = 64, Hq: int = 32, Dv: int = 128, dtype: torch.dtype = BF16
) -> None:
    lses = _empty(torch.float32, parts, tokens, Hq)
    attention.merge_attention(_empty(dtype, parts, tokens, Hq, Dv), lses)


def _fp8(block_rows: int, *shape: int) -> tuple[Tensor, Tensor]:
    """Data and scales, laid out as `fp8_quantize` leaves them."""
    return _empty(E4M3, *shape), gemm.quantized_like(_empty(BF16, *shape), block_rows)[1]


@_listed
def fp8_quantize(
    M: int = 4096, K: int = 7168, block_rows: int = 1, transposed: bool = False,
    dtype: torch.dtype = BF16,
) -> None:  # fmt: skip
    gemm.fp8_quantize(_empty(dtype, K, M).T if transposed else _empty(dtype, M, K), block_rows)


@_listed
def fp8_gemm(M: int = 4096, N: int = 4096, K: int = 7168, dtype: torch.dtype = BF16) -> None:
    gemm.fp8_gemm(*_fp8(1, M, K), *_fp8(128, N, K), out_dtype=dtype)


@_listed
def fp8_gemm_grouped(
    G: int = 8, M: int = 32768, N: int = 4096, K: int = 7168, row_groups: bool = False
) -> None:
    grouping = {"row_groups": _ints(M)} if row_groups else {"offsets": _ints(G)}
    gemm.fp8_gemm_grouped(*_fp8(1, M, K), *_fp8(128, G, N, K), **grouping)


@_listed
def fp8_gemm_masked(
    G: int = 32, M: int = 1024, N: int = 4096, K: int = 7168, expected_rows: int = 32
) -> None:
    gemm.fp8_gemm_masked(*_fp8(1, G, M, K), *_fp8(128, G, N, K), _ints(G), expected_rows)


@_listed
def fp8_wgrad(M: int = 4096, N: int = 7168, K: int = 4096, G: int | None = None) -> None:
    out = _empty(torch.float32, *([G] if G else []), M, N)
    gemm.fp8_wgrad(out, *_fp8(1, M, K), *_fp8(1, N, K), offsets=_ints(G) if G else None)


@_listed
def fp8_linear(M: int = 4096, N: int = 7168, K: int = 4096, dtype: torch.dtype = BF16) -> None:
    _backward(gemm.fp8_linear(_trained(dtype, M, K), _trained(dtype, N, K)))


def _layout(rows: int, columns: int, block: int, percent: int) -> sparse.BlockLayout:
    """A random one, with `percent` of its blocks stored."""
    shape = ceil_div(rows, block), ceil_div(columns, block)
    if rows % block or columns % block or shape[0] * shape[1] > MAX_MASK:
        expected = f"up to {MAX_MASK:,} whole blocks of {block}"
        raise ValueError(f"expected a sparse matrix of {expected}, got {rows} x {columns}")
    draws = torch.rand(1, *shape, generator=torch.Generator().manual_seed(0))
    return sparse.BlockLayout(draws < percent / 100, block).to("meta")


def _values(dtype: torch.dtype, layout: sparse.BlockLayout) -> Tensor:
    return _trained(dtype, 1, layout.nnz, layout.block, layout.block)


@_listed
def blocksparse_sdd(
    M: int = 4096, N: int = 4096, K: int = 4096, block: int = 64, percent: int = 10,
    dtype: torch.dtype = BF16,
) -> None:  # fmt: skip
    a, b = _trained(dtype, 1, 1, M, K), _trained(dtype, 1, 1, K, N)
    _backward(sparse.blocksparse_sdd(a, b, _layout(M, N, block, percent)))


@_listed
def blocksparse_dsd(
    M: int = 4096, N: int = 4096, K: int = 4096, block: int = 64, percent: int = 10,
    dtype: torch.dtype = BF16,
) -> None:  # fmt: skip
    layout = _layout(M, K, block, percent)
    _backward(sparse.blocksparse_dsd(_values(dtype, layout), _trained(dtype, 1, 1, K, N), layout))


@_listed
def blocksparse_dds(
    M: int = 4096, N: int = 4096, K: int = 4096, block: int = 64, percent: int = 10,
    dtype: torch.dtype = BF16,
) -> None:  # fmt: skip
    layout = _layout(K, N, block, percent)
    _backward(sparse.blocksparse_dds(_trained(dtype, 1, 1, M, K), _values(dtype, layout), layout))


@_listed
def blocksparse_softmax(
    M: int = 4096, N: int = 4096, block: int = 64, percent: int = 10, dtype: torch.dtype = BF16
) -> None:
    layout = _layout(M, N, block, percent)
    _backward(sparse.blocksparse_softmax(_values(dtype, layout), layout))
