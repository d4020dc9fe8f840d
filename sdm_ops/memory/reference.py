"""The definitions, in plain PyTorch: what CPU tensors run, and what the kernels are held to."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..common.linear import Layers, linear_into
from ..common.requests import Requests, live_lengths
from .inputs import Cotangents, Gradients, Residuals, Tokens, first_columns


@functools.cache
def rank_pairs(k: int) -> list[tuple[int, int]]:
    """The pairs of ranks that can be among the best k sums, those that win ties first."""
    pairs = [(i, j) for i in range(k) for j in range(k // (i + 1))]
    return sorted(pairs, key=lambda pair: (sum(pair), pair[0]), reverse=True)


def _best(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The k largest and their places, ties to the first, with NaN as -inf and -0 below +0."""
    values = values.where(values == values, -math.inf)
    bits = values.view(torch.int64 if values.dtype == torch.float64 else torch.int32)
    ordered = torch.where(bits < 0, bits ^ torch.iinfo(bits.dtype).max, bits)
    at = ordered.argsort(dim=-1, descending=True, stable=True)[..., :k]
    return values.gather(-1, at), at


def topk(out_values: Tensor, out_slots: Tensor, scores: Tensor, factors: Sequence[int]) -> None:
    k = out_slots.shape[-1]
    wide = scores.to(torch.promote_types(scores.dtype, torch.float32))
    ranked = [_best(factor.flip(-1), k) for factor in wide.split(list(factors), -1)]
    values, slots = ranked[0][0], factors[0] - 1 - ranked[0][1]
    for size, (right, flipped) in zip(factors[1:], ranked[1:], strict=True):
        pairs = [(i, j) for i, j in rank_pairs(k) if i < values.shape[-1] and j < right.shape[-1]]
        i, j = torch.tensor(pairs, device=scores.device).T
        values, at = _best(values[..., i] + right[..., j], k)
        values = values.to(scores.dtype).to(wide.dtype)
        slots = slots.gather(-1, i[at]) * size + size - 1 - flipped.gather(-1, j[at])
    slots, at = slots.sort()
    out_values.copy_(values.gather(-1, at))
    out_slots.copy_(slots)


def topk_backward(out: Tensor, d_values: Tensor, slots: Tensor, factors: Sequence[int]) -> None:
    wide = d_values.to(torch.promote_types(d_values.dtype, torch.float32))
    d_scores = wide.new_zeros(*slots.shape[:-1], sum(factors))
    for f, size in enumerate(factors):
        columns = slots.long() // math.prod(factors[f + 1 :]) % size
        d_scores.scatter_add_(-1, sum(factors[:f]) + columns, wide)
    out.copy_(d_scores)


def normalized(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return x if weight is None else torch.rms_norm(x, x.shape[-1:], weight, eps)


def add_residual(out: Tensor, residual: Tensor | None) -> None:
    if residual is not None:
        out[:, : residual.shape[1]] += residual


def project(out: Tensor, x: Tensor, layers: Layers[Tensor]) -> None:
    x = normalized(x, layers.norm_weight, layers.eps)
    starts = first_columns([len(weight) for weight in layers.weights])
    for first, end, weight, bias in zip(starts, starts[1:], *layers[:2], strict=False):
        if first + len(weight) < end:
            out[:, first + len(weight) : end] = 0
        linear_into(out[:, first : first + len(weight)], x, weight, bias)
    add_residual(out, layers.residual)


def _mix(weights: Tensor, rows: Tensor) -> Tensor:
    return (weights[..., None] * rows).sum(-2)


def _dots(rows: Tensor, vector: Tensor) -> Tensor:
    return (rows * vector[..., None, :]).sum(-1)


class _TokenLoop:
    """The token loop, over all sequences side by side.

    Each sequence works on its own copy, in float32 or wider, of just the rows that it touches.
    """

    def __init__(
        self,
        banks: Tensor,
        x: Tokens[Tensor],
        requests: Requests[Tensor],
        lengths: Tensor | None = None,
    ):
        starts, whole = live_lengths(x.v, requests)
        lengths = whole if lengths is None else whole.minimum(lengths)
        H, S = banks.shape[1:3]
        sequence = torch.repeat_interleave(lengths)
        position = torch.arange(len(sequence), device=starts.device)
        position, order = (position - (lengths.cumsum(0) - lengths)[sequence]).sort(stable=True)
        sequence = sequence[order]
        self.like, self.tokens = x, starts[sequence] + position

        stream = sequence[:, None, None] * H + torch.arange(H, device=starts.device)[:, None]
        slots = torch.cat([self.take(x.k_idx), self.take(x.q_idx)], -1)
        touched, at = (stream * S + slots).unique(return_inverse=True)
        home = touched // (H * S)
        if requests.rows is not None:
            home = requests.rows[home].long()
        elif requests.cu_seqlens is not None:
            home = torch.zeros_like(home)
        self.origin = (home, touched // S % H, touched % S)

        dtypes = [t.dtype for t in (banks, *x.floats())]
        dtype = functools.reduce(torch.promote_types, dtypes, torch.float32)
        self.table = banks[self.origin].to(dtype)
        k, v, beta, g, q = (self.take(t).to(dtype) for t in x._replace(g=x.g_per_write()).floats())
        k_at, q_at = at.split([k.shape[-1], q.shape[-1]], -1)
        self.counts = position.bincount().tolist()
        columns = (self.split(t) for t in (k_at, k, v, beta, g, q_at, q))
        self.steps = [Tokens(*step) for step in zip(*columns, strict=True)]

    def take(self, per_token: Tensor) -> Tensor:
        return per_token.flatten(0, 1)[self.tokens]

    def split(self, taken: Tensor) -> Sequence[Tensor]:
        return taken.split(self.counts) if self.counts else ()

    def put(self, steps: Sequence[Tensor], like: Tensor) -> Tensor:
        """The inverse of `take` and `split`, with zeros for padding."""
        out = like.new_zeros(like.shape)
        if steps:
            out.flatten(0, 1)[self.tokens] = torch.cat(list(steps)).to(like.dtype)
        return out

    def write(self, x: Tokens[Tensor]) -> tuple[Tensor, Tensor]:
        """One token's writes. Returns the rows as they were, and the residual."""
        old = self.table[x.k_idx]
        rows = old * x.g.exp()[..., None]
        u = x.v - _mix(x.k, rows)
        self.table[x.k_idx] = rows.addcmul_((x.k * x.beta[..., None])[..., None], u[..., None, :])
        return old, u

    def forward(self) -> Tensor:
        ys = []
        for x in self.steps:
            self.write(x)
            ys.append(_mix(x.q, self.table[x.q_idx]))
        return self.put(ys, self.like.v)

    def backward(self, dy: Tensor, d_table: Tensor) -> list[Tensor]:
        """Takes `d_table` back to the start, and returns the gradients of k, v, beta, g and q."""
        history = [self.write(x) for x in self.steps]
        dys = list(self.split(self.take(dy).to(d_table.dtype)))
        grads = []
        for x in reversed(self.steps):
            (old, u), dy = history.pop(), dys.pop()
            dq = _dots(self.table[x.q_idx], dy)
            d_table.index_add_(
                0, x.q_idx.flatten(), (x.q[..., None] * dy[..., None, :]).flatten(0, 2)
            )
            decay = x.g.exp()[..., None]
            rows, d_rows = old * decay, d_table[x.k_idx]
            d_delta = _mix(x.k, d_rows)
            dv = x.beta[..., None] * d_delta
            dk = x.beta[..., None] * _dots(d_rows, u) - _dots(rows, dv)
            d_rows.addcmul_(x.k[..., None], dv[..., None, :], value=-1)
            dg = (d_rows * rows).sum(-1)
            self.table[x.k_idx], d_table[x.k_idx] = old, d_rows * decay
            d_beta = (d_delta * u).sum(-1)
            grads.append((dk, dv, d_beta, dg if self.like.g.dim() == 4 else dg.sum(-1), dq))
        return [
            self.put([step[i] for step in reversed(grads)], like)
            for i, like in enumerate(self.like.floats())
        ]

    def store(self, banks: Tensor) -> None:
        banks[self.origin] = self.table.to(banks.dtype)


def scan(
    y: Tensor,
    final: Tensor | None,
    _: Residuals[Tensor],
    bank: Tensor,
    x: Tokens[Tensor],
    cu_seqlens: Tensor | None,
) -> None:
    banks = bank.expand(len(x.v), -1, -1, -1) if final is None else final.copy_(bank)
    loop = _TokenLoop(banks, x, Requests(cu_seqlens))
    y.copy_(loop.forward())
    if final is not None:
        loop.store(final)


def scan_backward(
    out: Gradients[Tensor],
    bank: Tensor,
    x: Tokens[Tensor],
    cu_seqlens: Tensor | None,
    _: Residuals[Tensor],
    given: Cotangents[Tensor],
) -> None:
    dy, d_final = given
    banks = bank.expand(len(x.v), -1, -1, -1)
    loop = _TokenLoop(banks, x, Requests(cu_seqlens))
    d_banks = loop.table.new_zeros(banks.shape)
    if d_final is not None:
        d_banks.copy_(d_final)
    d_table = d_banks[loop.origin]
    for gradient, found in zip(out[1:], loop.backward(dy, d_table), strict=True):
        gradient.copy_(found)
    d_banks[loop.origin] = 0
    d_banks.index_put_(loop.origin, d_table, accumulate=True)
    out.bank.copy_(d_banks if bank.dim() == 4 else d_banks.sum(0))


def step(y: Tensor | None, pool: Tensor, x: Tokens[Tensor], requests: Requests[Tensor]) -> None:
    """Without `y`, this is `memory_write`."""
    commit = requests.commit
    if y is not None and commit is not None:
        y.copy_(_TokenLoop(pool, x, requests).forward())
    loop = _TokenLoop(pool, x, requests, None if commit is None else commit.clamp(min=0))
    readings = loop.forward()
    if y is not None and commit is None:
        y.copy_(readings)
    loop.store(pool)


def copy(pool: Tensor, sources: Tensor, targets: Tensor) -> None:
    live = (sources >= 0) & (targets >= 0)
    pool[targets[live]] = pool[sources[live]]


def reset(pool: Tensor, rows: Tensor, bank: Tensor) -> None:
    pool[rows[rows >= 0]] = bank.to(pool.dtype)
