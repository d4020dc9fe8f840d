"""The gated delta rule in plain PyTorch, a token at a time: what CPU tensors run."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..common.requests import Requests, live_lengths
from .inputs import NORM_EPS, Ends, Prepared, Scaling, Tokens

_SEGMENT = 64  # tokens whose states the backward holds at once


class _Walk(NamedTuple):
    """The sequences that have tokens, from the longest. At any step, the first few still run."""

    order: Tensor
    starts: Tensor
    lengths: Tensor

    @classmethod
    def of(cls, tokens: Tensor, requests: Requests[Tensor]) -> "_Walk":
        starts, lengths = live_lengths(tokens, requests)
        order = lengths.argsort(descending=True, stable=True)[: int(lengths.count_nonzero())]
        return cls(order, starts[order], lengths[order])

    def steps(self) -> list[Tensor]:
        """For each step, the places among all B * T of the tokens that it takes."""
        lengths = self.lengths.cpu()
        longest = int(lengths[0]) if len(lengths) else 0
        return [self.starts[: int((lengths > t).sum())] + t for t in range(longest)]


def _norms(x: Tensor, scaling: Scaling) -> Tensor:
    """What each head's vector is multiplied by."""
    if not scaling.normalize:
        return x.new_ones(())
    return (x.square().sum(-1, keepdim=True) + NORM_EPS).rsqrt()


def _widened(x: Tokens[Tensor]) -> Tokens[Tensor]:
    """As one row of B * T tokens, in float32 or wider."""
    wide = torch.promote_types(x.v.dtype, torch.float32)
    return Tokens._make(t.flatten(0, 1).to(wide) for t in x)


def _scaled(x: Tokens[Tensor], scaling: Scaling) -> Tokens[Tensor]:
    """With the query and key that each value head uses."""
    group = x.v.shape[1] // x.k.shape[1]
    q, k = x.q * _norms(x.q, scaling) * scaling.scale, x.k * _norms(x.k, scaling)
    return x._replace(q=q.repeat_interleave(group, 1), k=k.repeat_interleave(group, 1))


def _unscaled_gradient(gradient: Tensor, x: Tensor, scaling: Scaling) -> Tensor:
    """Of `x`, which is `q` or `k`, from that of its normalised copy for each value head."""
    gradient, norms = gradient.unflatten(1, (x.shape[1], -1)).sum(2), _norms(x, scaling)
    if scaling.normalize:
        gradient = gradient - x * norms**2 * (x * gradient).sum(-1, keepdim=True)
    return gradient * norms


def _outer(rows: Tensor, columns: Tensor) -> Tensor:
    return rows[..., None] * columns[..., None, :]


def _read(key: Tensor, state: Tensor) -> Tensor:
    """`key @ state`. Unlike a matmul's, its rounding does not depend on the batch size."""
    return (key[..., None] * state).sum(-2)


def _decay(state: Tensor, token: Tokens[Tensor]) -> tuple[Tensor, Tensor]:
    """The decayed state, and by how much it misses the token's value."""
    decayed = state * token.g.exp()[..., None, None]
    return decayed, token.v - _read(token.k, decayed)


def _advance(state: Tensor, token: Tokens[Tensor]) -> Tensor:
    decayed, miss = _decay(state, token)
    return decayed + _outer(token.k, token.beta[..., None] * miss)


def _at(x: Tokens[Tensor], places: Tensor) -> Tokens[Tensor]:
    return Tokens._make(t[places] for t in x)


def _run(y: Tensor, states: Tensor, x: Tokens[Tensor], walk: _Walk, committed: Tensor) -> Tensor:
    """Fills `y`, and gives each state after its sequence's first `committed` tokens."""
    readings, kept, ends = torch.zeros_like(x.v), states.clone(), set(committed.tolist())
    for t, places in enumerate(walk.steps()):
        token = _at(x, places)
        states = _advance(states[: len(places)], token)
        readings[places] = _read(token.q, states)
        if t + 1 in ends:
            (ending,) = (committed == t + 1).nonzero(as_tuple=True)
            kept[ending] = states[ending]
    y.copy_(readings.view(y.shape))
    return kept


def _states_of(given: Tensor | None, walk: _Walk, x: Tokens[Tensor]) -> Tensor:
    if given is None:
        return x.v.new_zeros(len(walk.order), *x.k.shape[1:], x.v.shape[-1])
    return given[walk.order].to(x.v.dtype)


def _store_states(out: Tensor | None, states: Tensor, walk: _Walk, empty: Tensor | None) -> None:
    """A sequence with no token gets its row of `empty`, or zeros."""
    if out is not None:
        out[:] = 0 if empty is None else empty
        out[walk.order] = states.to(out.dtype)


def scan(
    y: Tensor,
    ends: Ends[Tensor],
    kept: Prepared[Tensor],
    x: Tokens[Tensor],
    cu_seqlens: Tensor | None,
    scaling: Scaling,
) -> None:
    walk, x = _Walk.of(x.v, Requests(cu_seqlens)), _scaled(_widened(x), scaling)
    final = _run(y, _states_of(ends.initial, walk, x), x, walk, walk.lengths)
    _store_states(ends.final, final, walk, ends.initial)


def step(
    y: Tensor,
    pool: Tensor,
    x: Tokens[Tensor],
    requests: Requests[Tensor],
    scaling: Scaling,
    batch_invariant: bool,
) -> None:
    assert requests.rows is not None
    walk, x = _Walk.of(x.v, requests), _scaled(_widened(x), scaling)
    rows = requests.rows[walk.order]
    committed = walk.lengths if requests.commit is None else requests.commit[walk.order]
    states = _run(y, pool[rows].to(x.v.dtype).contiguous(), x, walk, committed)
    pool[rows[committed > 0]] = states[committed > 0].to(pool.dtype)


def drafts(
    y: Tensor,
    pool: Tensor,
    targets: Tensor,
    x: Tokens[Tensor],
    requests: Requests[Tensor],
    scaling: Scaling,
) -> None:
    assert requests.rows is not None
    walk, x = _Walk.of(x.v, requests), _scaled(_widened(x), scaling)
    states = pool[requests.rows[walk.order]].to(x.v.dtype).contiguous()
    for t, rows in enumerate(targets[walk.order].T):
        after = _run(y, states, x, walk, walk.lengths.clamp(max=t + 1))
        is_kept = (t < walk.lengths) & (rows >= 0) & (rows != requests.pad_row)
        pool[rows[is_kept]] = after[is_kept].to(pool.dtype)


def _step_back(
    before: Tensor, token: Tokens[Tensor], dy: Tensor, d_state: Tensor
) -> tuple[Tokens[Tensor], Tensor]:
    """A token's gradients and that of the state before it, from those of its results."""
    decayed, miss = _decay(before, token)
    written = token.beta[..., None] * miss
    d_state = d_state + _outer(token.q, dy)
    d_written = _read(token.k, d_state)
    dv = token.beta[..., None] * d_written
    d_decayed = d_state - _outer(token.k, dv)
    gradients = Tokens(
        q=_read(dy, (decayed + _outer(token.k, written)).mT),
        k=_read(written, d_state.mT) - _read(dv, decayed.mT),
        v=dv,
        g=(d_decayed * decayed).sum((-2, -1)),
        beta=(d_written * miss).sum(-1),
    )
    return gradients, d_decayed * token.g.exp()[..., None, None]


def _states_before(
    state: Tensor, x: Tokens[Tensor], steps: list[Tensor], every: int
) -> list[Tensor]:
    """Those before the first of these steps, and before each that is a multiple of `every` on."""
    states = []
    for t, places in enumerate(steps):
        state = state[: len(places)]
        if t % every == 0:
            states.append(state)
        state = _advance(state, _at(x, places))
    return states


def scan_backward(
    out: Tokens[Tensor],
    d_ends: Ends[Tensor],
    dy: Tensor,
    state: Tensor | None,
    kept: Prepared[Tensor],
    x: Tokens[Tensor],
    cu_seqlens: Tensor | None,
    scaling: Scaling,
) -> None:
    """It reads `d_ends.final`, and writes `d_ends.initial`."""
    walk, wide = _Walk.of(x.v, Requests(cu_seqlens)), _widened(x)
    x, steps = _scaled(wide, scaling), walk.steps()
    dy, d_states = dy.flatten(0, 1).to(x.v.dtype), _states_of(d_ends.final, walk, x)
    sums: Tokens[Tensor] = Tokens._make(torch.zeros_like(t) for t in x)
    checkpoints = _states_before(_states_of(state, walk, x), x, steps, _SEGMENT)
    for i, checkpoint in reversed(list(enumerate(checkpoints))):
        segment = steps[i * _SEGMENT : (i + 1) * _SEGMENT]
        states = _states_before(checkpoint, x, segment, 1)
        for places, before in zip(reversed(segment), reversed(states), strict=True):
            running = slice(len(places))
            gradients, d_states[running] = _step_back(
                before, _at(x, places), dy[places], d_states[running]
            )
            for total, gradient in zip(sums, gradients, strict=True):
                total[places] = gradient

    live = slice(int(walk.lengths.sum()))  # padding comes last
    dq = _unscaled_gradient(sums.q[live] * scaling.scale, wide.q[live], scaling)
    dk = _unscaled_gradient(sums.k[live], wide.k[live], scaling)
    for result, gradient in zip(out, sums._replace(q=dq, k=dk), strict=True):
        result.zero_().flatten(0, 1)[: len(gradient)] = gradient
    _store_states(d_ends.initial, d_states, walk, d_ends.final)
