"""The attention ops. docs/attention.md is their reference."""

import torch
from torch import Tensor

from ..runtime.call import Call
from ..runtime.op import op
from . import inputs, reference
from .cache import plan_append, plan_append_joined
from .inputs import Append, Attention
from .merge import plan_merge
from .prefill import plan_attention
from .topk import plan_topk

_CACHES = ("k_cache", "v_cache")


@op(may_alias=_CACHES)
def paged_attention(
    call: Call,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    page_indptr: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int = 1,
    scale: float | None = None,
    causal: bool = True,
    window_left: int = -1,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """Softmax attention over a paged KV cache, with GQA or MLA. It has no gradient.

    It serves prefill, decoding and batches that mix them.

    Args:
        q: `[tokens, Hq, D]`, bfloat16 or float16. `Hq` is a multiple of `Hkv`.
        k_cache: `[pages, page_size, Hkv, D]`, in `q`'s dtype or e4m3. `D` is a multiple of 8, up
            to 576. Its last stride is 1, and its rows start at multiples of 8 elements.
        v_cache: The same with `Dv`, up to 512. For MLA, pass `k_cache[..., :Dv]`.
        page_table: `[B, max_pages]`, or flat with `page_indptr`. Indices are int32 or int64.
        seq_lens: `[B]`: each request's keys, its queries' own included. 0 is padding.
        page_indptr: `[B + 1]`: where each request starts in a flat table.
        cu_seqlens_q: `[B + 1]`, for ragged queries. Without it each request has one token.
        max_seqlen_q: The most query tokens of a request. It picks the kernel, so keep it tight.
        scale: Multiplies the scores. The default is `D ** -0.5`.
        causal: Query `i` of `n` is at position `length - n + i`, and sees keys up to there.
        window_left: If at least 0, a query sees only this many keys before its own.
        softcap: If positive, a scaled score `s` becomes `softcap * tanh(s / softcap)`.
        sinks: `[Hq]`: one more logit, with no value, in each denominator.
        k_scale: float32 that broadcasts to `[B, Hkv]`, and multiplies `k_cache`.
        v_scale: The same for `v_cache`.
        batch_invariant: Makes a token's bits depend on its own request alone. It costs
            little in decoding, and more on a long prompt.

    Returns:
        `out [tokens, Hq, Dv]`, and the float32 log-sum-exp `lse [tokens, Hq]`. A row that sees no
        key gives zeros and `-inf`.

    Raises:
        ValueError: For a wrong shape, stride or device, and on the CPU for a bad index value. On a
            GPU a bad index value makes its rows NaN.
        TypeError: For a wrong dtype.

    Example:
        >>> cache = torch.ones(4, 16, 2, 64, dtype=torch.bfloat16)
        >>> q = torch.ones(1, 8, 64, dtype=torch.bfloat16)
        >>> out, lse = paged_attention(q, cache, cache, torch.tensor([[3, 0]]), torch.tensor([20]))
        >>> out.shape
        torch.Size([1, 8, 64])
    """
    x = Attention(
        q, k_cache, v_cache, page_table, seq_lens, page_indptr, cu_seqlens_q, max_seqlen_q, scale,
        causal, window_left, softcap, sinks, k_scale, v_scale, batch_invariant,
    )  # fmt: skip
    inputs.check_attention(call.check, x)
    call.check_values(inputs.check_attention_values, x)
    tokens, heads, _ = q.shape
    out = call.empty((tokens, heads, v_cache.shape[-1]), q.dtype)
    lse = call.empty((tokens, heads), torch.float32)
    call.fill(reference.attention, plan_attention, out, lse, x)
    return out, lse


@op(mutates=["out", "lse"], may_alias=_CACHES)
def paged_attention_out(
    call: Call,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    page_indptr: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int = 1,
    scale: float | None = None,
    causal: bool = True,
    window_left: int = -1,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    batch_invariant: bool = False,
) -> None:
    """`paged_attention`, into the caller's buffers. It takes and raises all that that op does.

    Args:
        out: `[tokens, Hq, Dv]`, in `q`'s dtype, with a last stride of 1. It may be `q` itself.
        lse: `[tokens, Hq]`, float32.

    Example:
        >>> cache = torch.ones(4, 16, 2, 64, dtype=torch.bfloat16)
        >>> q = torch.ones(1, 8, 64, dtype=torch.bfloat16)
        >>> out, lse = torch.empty_like(q), torch.empty(1, 8)
        >>> paged_attention_out(out, lse, q, cache, cache, torch.tensor([[3]]), torch.tensor([9]))
        >>> out.unique().tolist()
        [1.0]
    """
    x = Attention(
        q, k_cache, v_cache, page_table, seq_lens, page_indptr, cu_seqlens_q, max_seqlen_q, scale,
        causal, window_left, softcap, sinks, k_scale, v_scale, batch_invariant,
    )  # fmt: skip
    inputs.check_attention(call.check, x)
    inputs.check_results(call.check, out, lse, q.dtype)
    call.check_values(inputs.check_attention_values, x)
    call.fill(reference.attention, plan_attention, out, lse, x)


@op(may_alias=_CACHES)
def topk_attention(
    call: Call,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    scale: float | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Attention of each query over the keys that it lists. It has no gradient.

    It serves models that choose their keys, as DeepSeek-V3.2 does. The arguments that are not
    described here, the results and the errors are those of `paged_attention`.

    Args:
        slots: `[tokens, n]`: `page * page_size + offset` for each key, in any order. A negative
            entry may stand anywhere, and names no key. A key that is listed twice counts twice.
        k_scale: float32 that broadcasts to `[tokens, Hkv]`, and multiplies `k_cache`.
        v_scale: The same for `v_cache`.

    Example:
        >>> cache = torch.arange(8.0).view(2, 4, 1, 1).repeat(1, 1, 1, 8)
        >>> out, _ = topk_attention(torch.zeros(1, 2, 8), cache, cache, torch.tensor([[7, -1, 2]]))
        >>> out[0, 0, 0].item()
        4.5
    """
    x = inputs.Chosen(q, k_cache, v_cache, slots, scale, sinks, k_scale, v_scale)
    inputs.check_chosen(call.check, x)
    call.check_values(inputs.check_slots, k_cache, slots)
    out = call.empty((*q.shape[:2], v_cache.shape[-1]), q.dtype)
    lse = call.empty(q.shape[:2], torch.float32)
    call.fill(reference.topk, plan_topk, out, lse, x)
    return out, lse


@op(mutates=_CACHES, may_alias=_CACHES)
def append_kv(
    call: Call,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    slots: Tensor,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    """Stores new keys and values in a paged cache, in place. It has no gradient.

    Under `torch.compile`, use `append_kv_joined` for caches that share an allocation.

    Args:
        k_cache: `[pages, page_size, Hkv, D]`, as for `paged_attention`.
        v_cache: `[pages, page_size, Hkv, Dv]`. If it is `k_cache[..., :Dv]`, only `k` is stored.
        k: `[tokens, Hkv, D]`, bfloat16 or float16. An e4m3 cache clamps it to ±448.
        v: `[tokens, Hkv, Dv]`.
        slots: `[tokens]`: `page * page_size + offset` for each token. A negative one is skipped.
        k_scale: float32 that broadcasts to `[tokens, Hkv]`. The cache gets `k / k_scale`.
        v_scale: The same for `v`.

    Raises:
        ValueError: For a wrong shape, stride or device, and on the CPU for a slot past the cache.
            A GPU skips such a slot.
        TypeError: For a wrong dtype.

    Example:
        >>> k_cache, v_cache = torch.zeros(4, 16, 2, 64), torch.zeros(4, 16, 2, 64)
        >>> k = v = torch.ones(1, 2, 64)
        >>> append_kv(k_cache, v_cache, k, v, torch.tensor([3 * 16 + 5]))
        >>> k_cache[3, 5, 0, 0].item()
        1.0
    """
    x = Append(k, v, slots, k_scale, v_scale)
    inputs.check_append(call.check, k_cache, v_cache, x)
    call.check_values(inputs.check_slots, k_cache, slots)
    call.fill(reference.append, plan_append, k_cache, v_cache, x)


@op(mutates=_CACHES, may_alias=_CACHES)
def append_kv_rotary(
    call: Call,
    k_cache: Tensor,
    v_cache: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slots: Tensor,
    cos: Tensor,
    sin: Tensor,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> Tensor:
    """`append_kv` after rotary position embedding (RoPE) of `q` and `k`, in one kernel.

    As in Llama, column `i` of a head turns with column `i + angles`. Those from `2 * angles` on
    stay as they are. The other arguments, and the errors, are those of `append_kv`.

    Args:
        q: `[tokens, Hq, D]`, in `k`'s dtype.
        cos: `[tokens, angles]`, float32. `angles` is a multiple of 8, up to `D / 2`.
        sin: The same.

    Returns:
        The rotated `q`.

    Example:
        >>> k_cache, v_cache = torch.zeros(1, 4, 1, 16), torch.zeros(1, 4, 1, 16)
        >>> x, quarter_turn = torch.ones(1, 1, 16), (torch.zeros(1, 8), torch.ones(1, 8))
        >>> q = append_kv_rotary(k_cache, v_cache, x, x, x, torch.tensor([2]), *quarter_turn)
        >>> q[0, 0, 7:9].tolist(), k_cache[0, 2, 0, 7:9].tolist()
        ([-1.0, 1.0], [-1.0, 1.0])
    """
    x, rotary = Append(k, v, slots, k_scale, v_scale), inputs.Rotary(q, cos, sin)
    inputs.check_append(call.check, k_cache, v_cache, x)
    inputs.check_rotary(call.check, k, rotary)
    call.check_values(inputs.check_slots, k_cache, slots)
    rotated_q = call.empty(q.shape, q.dtype)
    call.run(reference.append_rotary, plan_append, k_cache, v_cache, x, rotary, rotated_q)
    return rotated_q


@op(mutates=["kv_cache"])
def append_kv_joined(
    call: Call,
    kv_cache: Tensor,
    k: Tensor,
    v: Tensor,
    slots: Tensor,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    """`append_kv`, into one tensor that holds both caches. It takes and raises what that op does.

    Use it under `torch.compile` wherever K and V share an allocation.

    Args:
        kv_cache: `[pages, page_size, 2, Hkv, D]`, with K before V. Its leading strides are free,
            so a view of any other order of those dimensions serves.

    Example:
        >>> kv_cache, k = torch.zeros(2, 4, 16, 2, 64).movedim(0, 2), torch.ones(1, 2, 64)
        >>> append_kv_joined(kv_cache, k, 2 * k, torch.tensor([3 * 16 + 5]))
        >>> kv_cache[3, 5, :, 0, 0].tolist()
        [1.0, 2.0]
    """
    x = Append(k, v, slots, k_scale, v_scale)
    inputs.check_append_joined(call.check, kv_cache, x)
    call.check_values(inputs.check_slots, kv_cache, slots)
    call.fill(reference.append_joined, plan_append_joined, kv_cache, x)


@op()
def merge_attention(call: Call, outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """Merges attention over disjoint sets of keys into attention over them all.

    It serves shared prefixes and context parallelism, and has no gradient.

    Args:
        outs: `[parts, tokens, Hq, Dv]`, bfloat16, float16 or float32, with `Dv` up to 512.
        lses: `[parts, tokens, Hq]`, float32. A part with `-inf` is left out, whatever it holds.

    Returns:
        `out [tokens, Hq, Dv]` and `lse [tokens, Hq]`.

    Raises:
        ValueError: For a wrong shape or device.
        TypeError: For a wrong dtype.

    Example:
        >>> outs = torch.tensor([1.0, 3.0]).view(2, 1, 1, 1)
        >>> merge_attention(outs, torch.zeros(2, 1, 1))[0].item()
        2.0
    """
    inputs.check_merge(call.check, outs, lses)
    out = call.empty(outs.shape[1:], outs.dtype)
    lse = call.empty(lses.shape[1:], lses.dtype)
    call.fill(reference.merge, plan_merge, out, lse, outs, lses)
    return out, lse
