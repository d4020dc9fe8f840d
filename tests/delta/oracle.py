"""The gated delta rule and its convolution in float64, a sequence at a time, under autograd."""

import itertools

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from ..compare import relayout

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
# Each kernel is compiled for its sizes, so these are few. They are Hk, Hv, K and V.
HEADS = st.sampled_from([(1, 1, 16, 16), (2, 4, 48, 80), (1, 3, 128, 32), (1, 2, 144, 144)])


def make_tokens(B, T, Hk, Hv, K, V, dtype=BF16, unit_keys=True):
    """A `beta` near 2 amplifies rounding, so in 16 bits those have a test of their own."""
    beta = torch.rand(B, T, Hv) * (2 if dtype == F32 else 1)
    q, k = torch.randn(2, B, T, Hk, K)
    x = dict(q=q, k=F.normalize(k, dim=-1) if unit_keys else k, v=torch.randn(B, T, Hv, V))
    x = {name: t.to(dtype) for name, t in x.items()}
    return x | dict(g=-0.2 * torch.rand(B, T, Hv) ** 3, beta=beta.to(dtype))


def spans(tokens, offsets):
    """The index of each sequence in a tensor `[B, T, ...]`."""
    if offsets is None:
        return [(b, slice(0, tokens.shape[1])) for b in range(len(tokens))]
    return [(0, slice(*pair)) for pair in itertools.pairwise(offsets)]


def poisoned(x, live, device, layout):
    """On the device, with NaN outside the live spans."""
    given = torch.full_like(x, torch.nan)
    for span in live:
        given[span] = x[span]
    return relayout(given.to(device), layout)


def indices(values, device):
    return None if values is None else torch.tensor(values, dtype=torch.int32, device=device)


def rule(state, q, k, v, g, beta, scale=None, normalize_qk=False):
    """One sequence's readings, and its state after each count of tokens."""
    if normalize_qk:
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1)[..., None] for x in (q, k))
    states, readings = [state], [v[:0]]
    for query, key, value, gate, rate in zip(q, k, v, g, beta, strict=True):
        state = state * gate.exp()[:, None, None]
        state = state + key * rate[:, None, None] * (value[:, None] - key.mT @ state)
        states.append(state)
        readings.append((query.mT @ state).transpose(0, 1))
    return torch.cat(readings) * (q.shape[2] ** -0.5 if scale is None else scale), states


def scan(x, state, offsets, **options):
    y, finals = x["v"].new_zeros(x["v"].shape), []
    for i, span in enumerate(spans(y, offsets)):
        y[span], states = rule(state[i], **{name: t[span] for name, t in x.items()}, **options)
        finals.append(states[-1])
    return y, torch.stack(finals)


def conv(history, x, weight, bias, silu):
    """One sequence's outputs, and all its inputs with the history before them."""
    inputs = torch.cat([history, x])
    y = sum(inputs[i : i + len(x)] * taps for i, taps in enumerate(weight.T))
    y = y if bias is None else y + bias
    return F.silu(y) if silu else y, inputs


@st.composite
def requests(draw, lengths):
    """The tokens' B and T, and how they divide among some of four rows."""
    counts = draw(st.lists(st.sampled_from(lengths), min_size=1, max_size=3))
    if is_ragged := draw(st.booleans()):
        shape = 1, sum(counts) + draw(st.sampled_from([0, 2, 20]))
    else:
        counts = [counts[0]] * len(counts)
        shape = len(counts), counts[0]
    return shape, dict(
        rows=draw(st.permutations([-1, 0, 1, 2, 3]))[: len(counts)],
        cu_seqlens=[0, *itertools.accumulate(counts)] if is_ragged else None,
        commit=draw(st.none() | st.tuples(*(st.integers(0, n) for n in counts))),
        pad_row=draw(st.sampled_from([-1, 0])),
    )


def live_requests(tokens, rows, cu_seqlens=None, commit=None, pad_row=-1):
    """Each one's row, span and committed length."""
    for i, span in enumerate(spans(tokens, cu_seqlens)):
        if rows[i] not in (-1, pad_row):
            yield rows[i], span, len(tokens[span]) if commit is None else commit[i]


def on_device(requests, device):
    return {name: x if name == "pad_row" else indices(x, device) for name, x in requests.items()}
