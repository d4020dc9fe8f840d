"""Attention in float64, one query at a time, and caches laid out as servers keep them."""

import torch

E4M3 = torch.float8_e4m3fn
CACHES = ["token-major", "head-major", "interleaved", "stacked"]


def make_caches(pages, page_size, Hkv, D, Dv, dtype, layout, device="cpu"):
    """K and V, full of NaN. "interleaved" is vLLM's layout."""

    def nans(*shape):
        return torch.full(shape, torch.nan, device=device).to(dtype)

    if layout == "latent":
        k = nans(pages, page_size, Hkv, D)
        return k, k[..., :Dv]
    if layout == "interleaved":
        return nans(pages, Hkv, page_size, D + Dv).transpose(1, 2).split([D, Dv], -1)
    if layout == "stacked":
        both = nans(pages, 2, page_size, Hkv, max(D, Dv))
        return both[:, 0, ..., :D], both[:, 1, ..., :Dv]
    if layout == "head-major":
        return tuple(nans(pages, Hkv, page_size, d).transpose(1, 2) for d in (D, Dv))
    return tuple(nans(pages, page_size, Hkv, d) for d in (D, Dv))


def make_batch(
    lengths,
    queries=None,
    *,
    heads=(4, 2),
    sizes=(64, 64),
    page_size=16,
    dtype=torch.bfloat16,
    fp8=False,
    layout="token-major",
    flat=False,
    index=torch.int32,
    padding=0,
    window_left=-1,
    device="cpu",
    seed=0,
):
    """Returns the op's arguments, and each request's (keys, values).

    All that no query sees is NaN, and the table entries of such pages are far out of range.
    """
    generator = torch.Generator().manual_seed(seed)
    (Hq, Hkv), (D, Dv), counts = heads, sizes, queries or [1] * len(lengths)
    needs = [-(-length // page_size) for length in lengths]
    free = torch.randperm(sum(needs) + 1, generator=generator).split([*needs, 1])
    stored = E4M3 if fp8 else dtype
    caches = make_caches(sum(needs) + 1, page_size, Hkv, D, Dv, stored, layout, device)
    table, requests = torch.full((len(lengths), max([0, *needs]) + 1), 2**30), []
    for b, (length, count) in enumerate(zip(lengths, counts, strict=True)):
        k, v = (torch.randn(length, Hkv, d, generator=generator).to(stored) for d in sizes)
        v = k[..., :Dv] if layout == "latent" else v
        first = max(0, length - count - window_left) if window_left >= 0 else 0
        seen = torch.arange(first, length)
        table[b, first // page_size : needs[b]] = free[b][first // page_size :]
        for cache, rows in zip(caches, (k, v), strict=True):
            cache[table[b, seen // page_size], seen % page_size] = rows[first:].to(device)
        requests.append((k, v))

    def offsets(sizes):
        return torch.tensor([0, *sizes]).cumsum(0).to(device, index)

    q = torch.randn(sum(counts) + padding, Hq, D, generator=generator).to(dtype)
    q[sum(counts) :] = torch.nan
    arguments = dict(
        q=q.to(device),
        k_cache=caches[0],
        v_cache=caches[1],
        page_table=table.to(device, index),
        seq_lens=torch.tensor(lengths, dtype=index, device=device),
        window_left=window_left,
    )
    if flat:
        used = torch.arange(table.shape[1]) < torch.tensor(needs)[:, None]
        arguments |= dict(page_table=table[used].to(device, index), page_indptr=offsets(needs))
    if queries:
        arguments |= dict(cu_seqlens_q=offsets(queries), max_seqlen_q=max(queries))
    return arguments, requests


def attention(requests, q, cu_seqlens_q=None, **options):
    get, (tokens, Hq, D), q = options.get, q.shape, q.double().cpu()
    offsets = range(tokens + 1) if cu_seqlens_q is None else cu_seqlens_q.tolist()
    sinks = get("sinks", torch.full((Hq,), -torch.inf)).double().cpu()
    out, lse = q.new_zeros(tokens, Hq, get("v_cache").shape[-1]), sinks.repeat(tokens, 1)
    for b, (k, v) in enumerate(requests):
        Hkv = k.shape[1]
        k, v = (
            x.double() * get(name, torch.ones(())).cpu().expand(len(requests), Hkv)[b, :, None]
            for x, name in ((k, "k_scale"), (v, "v_scale"))
        )
        for token in range(offsets[b], offsets[b + 1]):
            end = max(0, len(k) + token + 1 - offsets[b + 1]) if get("causal", True) else len(k)
            begin = max(0, end - 1 - get("window_left")) if get("window_left") >= 0 else 0
            if begin == end:
                continue
            scores = (q[token].view(Hkv, -1, D) @ k[begin:end].permute(1, 2, 0)).view(Hq, -1)
            scores *= get("scale") or D**-0.5
            if get("softcap"):
                scores = get("softcap") * (scores / get("softcap")).tanh()
            scores = torch.cat([scores, sinks[:, None]], 1)
            weights = scores.softmax(1)[:, :-1].view(Hkv, -1, end - begin)
            out[token] = (weights @ v[begin:end].transpose(0, 1)).view(Hq, -1)
            lse[token] = scores.logsumexp(1)
    return out, lse
