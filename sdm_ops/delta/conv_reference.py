"""The short convolution in plain PyTorch: what CPU tensors run."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..common.requests import Requests, live_lengths
from .inputs import Filter


class _Places(NamedTuple):
    """Of each token that is not padding."""

    tokens: Tensor  # among all B * T
    sequences: Tensor
    positions: Tensor  # in its sequence

    @classmethod
    def of(cls, x: Tensor, requests: Requests[Tensor]) -> "_Places":
        starts, lengths = live_lengths(x, requests)
        sequences = torch.repeat_interleave(lengths)
        numbers = torch.arange(len(sequences), device=x.device)
        positions = numbers - (lengths.cumsum(0) - lengths)[sequences]
        return cls(starts[sequences] + positions, sequences, positions)


def _wide_rows(x: Tensor, places: _Places) -> Tensor:
    return x.flatten(0, 1)[places.tokens].to(torch.promote_types(x.dtype, torch.float32))


def _windows(x: Tensor, places: _Places, width: int, history: Tensor | None = None) -> Tensor:
    """`[live tokens, width, C]`. Before a sequence stands its `history`, or else zeros."""
    rows, taps = _wide_rows(x, places), []
    for back in reversed(range(width)):
        tap, is_early = rows.roll(back, 0), places.positions < back
        if history is None:
            tap[is_early] = 0
        else:
            earlier = history[places.sequences[is_early], places.positions[is_early] - back]
            tap[is_early] = earlier.to(tap.dtype)
        taps.append(tap)
    return torch.stack(taps, 1)


def _convolve(windows: Tensor, parameters: Filter[Tensor]) -> Tensor:
    weight, bias = parameters
    sums = windows.new_zeros(()) if bias is None else bias.to(windows.dtype)
    for tap, weights in zip(windows.unbind(1), weight.to(windows.dtype).T, strict=True):
        sums = sums + tap * weights
    return sums


def _sigmoid(x: Tensor) -> Tensor:
    """PyTorch's own rounds an element differently by where it stands in the tensor."""
    return 1 / (1 + (-x).exp())


def _store(out: Tensor, rows: Tensor, places: _Places) -> None:
    out.zero_().flatten(0, 1)[places.tokens] = rows.to(out.dtype)


def forward(
    y: Tensor, x: Tensor, parameters: Filter[Tensor], cu_seqlens: Tensor | None, silu: bool
) -> None:
    places = _Places.of(x, Requests(cu_seqlens))
    sums = _convolve(_windows(x, places, parameters.weight.shape[1]), parameters)
    _store(y, sums * _sigmoid(sums) if silu else sums, places)


def backward(
    dx: Tensor,
    d_parameters: Filter[Tensor],
    dy: Tensor,
    x: Tensor,
    parameters: Filter[Tensor],
    cu_seqlens: Tensor | None,
    silu: bool,
) -> None:
    places, width = _Places.of(x, Requests(cu_seqlens)), parameters.weight.shape[1]
    windows, d_sums = _windows(x, places, width), _wide_rows(dy, places)
    if silu:
        gate = _sigmoid(sums := _convolve(windows, parameters))
        d_sums = d_sums * gate * (1 + sums * (1 - gate))
    d_parameters.weight.copy_((windows * d_sums[:, None]).sum(0).T)
    if d_parameters.bias is not None:
        d_parameters.bias.copy_(d_sums.sum(0))
    d_rows = torch.zeros_like(d_sums)
    for back, weights in enumerate(parameters.weight.T.flip(0)):
        d_rows += (d_sums * weights).where(places.positions[:, None] >= back, 0).roll(-back, 0)
    _store(dx, d_rows, places)


def step(
    y: Tensor,
    pool: Tensor,
    x: Tensor,
    parameters: Filter[Tensor],
    requests: Requests[Tensor],
    silu: bool,
) -> None:
    assert requests.rows is not None
    places, (_, lengths) = _Places.of(x, requests), live_lengths(x, requests)
    rows = requests.rows[places.sequences]
    windows = _windows(x, places._replace(sequences=rows), parameters.weight.shape[1], pool)
    sums = _convolve(windows, parameters)
    _store(y, sums * _sigmoid(sums) if silu else sums, places)
    committed = lengths if requests.commit is None else requests.commit
    is_last = places.positions + 1 == committed[places.sequences]
    pool[rows[is_last]] = windows[is_last, 1:].to(pool.dtype)
