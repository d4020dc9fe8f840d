"""The gated delta net: a layer made of the short convolution, the rule and a gated norm."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..common.decays import initial_decays
from ..common.requests import MAX_STEP_TOKENS, Requests, check_request_values
from ..runtime.checks import Checker, error_message
from ..runtime.value_checks import check_entries
from .conv_ops import causal_conv1d, causal_conv1d_step
from .gates import _delta_gates, gates
from .inputs import HEAD_MULTIPLE, MAX_HEAD, MAX_WIDTH, MIN_WIDTH, Tokens, check_pool
from .norm import GatedRMSNorm
from .ops import gated_delta_scan, gated_delta_step
from .state import DeltaState

_INITIAL_RATES = 0.01, 16.0
Rows = Tensor | Sequence[int]


class Sizes(NamedTuple):
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv_width: int

    @property
    def channels(self) -> list[int]:
        """Of the queries, the keys and the values, which the convolution takes side by side."""
        keys = self.key_heads * self.key_size
        return [keys, keys, self.value_heads * self.value_size]

    @property
    def projected(self) -> list[int]:
        """The columns of `in_proj`: those channels, the gate, and the logits of g and of beta."""
        return [sum(self.channels), self.channels[2], self.value_heads, self.value_heads]

    def unmet_expectations(self) -> dict[str, str]:
        """By the name of each size that is wrong."""
        if wrong := [name for name, x in self._asdict().items() if type(x) is not int or x < 1]:
            return dict.fromkeys(wrong, "to be a positive integer")
        unmet = {
            name: f"to be a multiple of {HEAD_MULTIPLE}, up to {MAX_HEAD}"
            for name, size in dict(key_size=self.key_size, value_size=self.value_size).items()
            if size % HEAD_MULTIPLE or size > MAX_HEAD
        }
        if self.value_heads % self.key_heads:
            unmet["value_heads"] = f"to be a multiple of the {self.key_heads} key heads"
        if not MIN_WIDTH <= self.conv_width <= MAX_WIDTH:
            unmet["conv_width"] = f"from {MIN_WIDTH} to {MAX_WIDTH}"
        return unmet

    def split(self, mixed: Tensor, g: Tensor, beta: Tensor) -> Tokens[Tensor]:
        """The rule's arguments, from the convolution's result `[B, T, C]`."""
        q, k, v = mixed.split(self.channels, -1)
        q, k = (x.unflatten(-1, (self.key_heads, self.key_size)) for x in (q, k))
        return Tokens(q, k, v.unflatten(-1, (self.value_heads, self.value_size)), g, beta)


class Projected(NamedTuple):
    """All that a token does to a state."""

    inputs: Tensor  # [B, T, C]: of the convolution
    g: Tensor  # [B, T, Hv]
    beta: Tensor  # [B, T, Hv]


class GatedDeltaNet(nn.Module):
    """A sequence mixer on `[B, T, dim]` whose state is one dense matrix for each value head.

    It computes what the layer of Qwen3-Next does. Train with `layer(x)`. Serve with
    `layer.step(x, pool, rows)` on a pool from `layer.new_pool`. It follows autocast.

    Args:
        dim: The width of its input and output.
        key_heads: The heads of the queries and keys.
        value_heads: A multiple of `key_heads`.
        key_size: A multiple of 16, up to 256.
        value_size: The same.
        conv_width: The tokens of the convolution, from 2 to 4.
        norm_eps: Of the gated norm.

    Raises:
        ValueError: For a size that is out of range.

    Example:
        >>> layer, x = GatedDeltaNet(64, 1, 2, 16, 16), torch.randn(1, 5, 64)
        >>> torch.allclose(layer.step(x, layer.new_pool(1), torch.tensor([0])), layer(x), atol=1e-5)
        True
    """

    def __init__(
        self,
        dim: int,
        key_heads: int = 16,
        value_heads: int = 32,
        key_size: int = 128,
        value_size: int = 128,
        conv_width: int = 4,
        norm_eps: float = 1e-6,
    ) -> None:
        super().__init__()
        self.dim = dim
        self.sizes = sizes = Sizes(key_heads, value_heads, key_size, value_size, conv_width)
        for name, expected in sizes.unmet_expectations().items():
            raise ValueError(error_message("GatedDeltaNet", name, expected, getattr(sizes, name)))
        self.in_proj = nn.Linear(dim, sum(sizes.projected), bias=False)
        self.conv_weight = nn.Parameter(torch.empty(sum(sizes.channels), conv_width))
        self.A_log = nn.Parameter(torch.empty(value_heads))
        self.dt_bias = nn.Parameter(torch.empty(value_heads))
        self.norm = GatedRMSNorm(value_size, norm_eps)
        self.out_proj = nn.Linear(value_heads * value_size, dim, bias=False)
        self._reset_own_parameters()

    def initial_values(self) -> dict[str, Tensor]:
        """Draws one for each parameter that is not a submodule's."""
        A_log, dt_bias = initial_decays(self.A_log, _INITIAL_RATES)
        bound = self.sizes.conv_width**-0.5
        conv_weight = torch.empty_like(self.conv_weight).uniform_(-bound, bound)
        return dict(conv_weight=conv_weight, A_log=A_log, dt_bias=dt_bias)

    @torch.no_grad()
    def _reset_own_parameters(self) -> None:
        for name, value in self.initial_values().items():
            getattr(self, name).copy_(value)

    def reset_parameters(self) -> None:
        """Initialises every parameter: call it after `to_empty` from the meta device."""
        self._reset_own_parameters()
        for child in (self.in_proj, self.norm, self.out_proj):
            child.reset_parameters()

    def no_weight_decay(self) -> set[str]:
        """The names of the parameters that an optimiser should not decay."""
        return {"A_log", "dt_bias"}

    def forward(
        self,
        x: Tensor,
        cu_seqlens: Tensor | None = None,
        state: DeltaState | None = None,
        return_state: bool = False,
        on_tokens: Callable[[Projected], None] | None = None,
    ) -> Any:
        """For training: each row of `x`, or each document, starts from zeros.

        Args:
            x: `[B, T, dim]`.
            cu_seqlens: `[N + 1]`: packs documents into one row. Later tokens are padding.
            state: For each row to start from. It does not go with `cu_seqlens`.
            return_state: Whether to return each row's final state too. Nor does this.
            on_tokens: Is called with the projected tokens, to fill a cache.

        Returns:
            `y [B, T, dim]`, with zeros for padding, or `(y, state)`. Gradients flow through a state
            from one call to the last, unless it is detached.

        Raises:
            ValueError: For a wrong shape, and as `gated_delta_scan` does.

        Example:
            >>> layer, x = GatedDeltaNet(64, 1, 2, 16, 16), torch.randn(1, 9, 64)
            >>> _, state = layer(x[:, :5], return_state=True)
            >>> torch.allclose(layer(x[:, 5:], state=state), layer(x)[:, 5:], atol=1e-5)
            True
        """
        self._check(x)
        if cu_seqlens is not None:
            if state is not None or return_state:
                raise ValueError(
                    error_message("GatedDeltaNet", "no state", "with cu_seqlens", "one")
                )
            live = (cu_seqlens.new_ones(x.shape[1]).cumsum(0) <= cu_seqlens[-1:])[None, :, None]
            x = x.where(live, 0)
        tokens, gate = self.split_projection(self.in_proj(x), serving=False)
        if on_tokens is not None:
            on_tokens(tokens)
        if state is None and return_state:
            state = self.new_pool(len(x))
        inputs, matrices = tokens.inputs, None
        if state is not None:
            inputs, matrices = torch.cat([state.inputs.to(inputs.dtype), inputs], 1), state.matrices
        mixed = causal_conv1d(inputs, self.conv_weight, None, cu_seqlens, silu=True)
        arguments = self.sizes.split(mixed[:, inputs.shape[1] - x.shape[1] :], *tokens[1:])
        y, final = gated_delta_scan(
            *arguments, matrices, cu_seqlens, return_state, normalize_qk=True
        )
        y = self.out_proj(self.norm(y, gate).flatten(-2))
        return (y, DeltaState(final, inputs[:, x.shape[1] :].clone())) if return_state else y

    def new_pool(self, n: int, dtype: torch.dtype | None = None) -> DeltaState:
        """`n` rows of zeros. `dtype` is that of the matrices, by default float32 or wider."""
        like, (_, heads, K, V, width) = self.conv_weight, self.sizes
        dtype = dtype or torch.promote_types(like.dtype, torch.float32)
        inputs = like.new_zeros(n, width - 1, sum(self.sizes.channels))
        return DeltaState(like.new_zeros(n, heads, K, V, dtype=dtype), inputs)

    @staticmethod
    def reset_rows(pool: DeltaState, rows: Rows) -> None:
        """Readies these rows for new requests. A negative row is skipped."""
        (rows,), any_is_live = _live_rows(pool, rows=rows)
        for x in pool if len(rows) else ():
            x[rows] = x[:1].where(~any_is_live, 0)

    @staticmethod
    def copy_rows(pool: DeltaState, sources: Rows, targets: Rows) -> None:
        """Forks requests. It reads every source before it writes. A negative pair is skipped."""
        (sources, targets), _ = _live_rows(pool, sources=sources, targets=targets)
        for x in pool:
            x[targets] = x[sources]

    @torch.no_grad()
    def step(
        self,
        x: Tensor,
        pool: DeltaState,
        rows: Tensor,
        cu_seqlens: Tensor | None = None,
        commit: Tensor | None = None,
        max_seqlen: int | None = None,
    ) -> Tensor:
        """For serving, with no gradient: continues each request from its state, in place.

        Args:
            x: `[B, T, dim]`.
            pool: From `new_pool`.
            rows: `[N]`: each request's row of the pool. A negative one is padding.
            cu_seqlens: `[N + 1]`: makes one row of tokens into ragged requests.
            commit: `[N]`: only a request's first `commit[i]` tokens reach the pool.
            max_seqlen: With `cu_seqlens`, the most tokens of any request.

        Returns:
            `[B, T, dim]`, with zeros for padding.

        Raises:
            ValueError: For a wrong shape, and as `gated_delta_step` does.
        """
        self._check(x)
        tokens, gate = self.split_projection(self.in_proj(x), serving=True)
        y = self.step_rows(pool, rows, tokens, cu_seqlens, commit, max_seqlen)
        return self.out_proj(self.norm(y, gate).flatten(-2))

    def split_projection(self, joined: Tensor, serving: bool) -> tuple[Projected, Tensor]:
        """From the result of `in_proj` to the tokens, and the output's gate `[B, T, Hv, V]`."""
        inputs, gate, a, b = joined.split(self.sizes.projected, -1)
        if serving:
            found = _delta_gates(a.flatten(0, 1), b.flatten(0, 1), self.A_log, self.dt_bias)
            g, beta = (x.view(a.shape) for x in found)
        else:
            g, beta = gates(a, b, self.A_log, self.dt_bias)
        return Projected(inputs, g, beta), gate.unflatten(-1, (-1, self.sizes.value_size))

    def step_rows(
        self,
        pool: DeltaState,
        rows: Tensor,
        tokens: Projected,
        cu_seqlens: Tensor | None = None,
        commit: Tensor | None = None,
        max_seqlen: int | None = None,
    ) -> Tensor:
        """The part of `step` that reads and writes the pool. It gives `[B, T, Hv, V]`."""
        if not torch.compiler.is_compiling():  # where tracing checks both ops before either runs
            self._check_for_rule(pool, tokens, Requests(cu_seqlens, commit, -1, rows, max_seqlen))
        mixed = causal_conv1d_step(
            pool.inputs, rows, tokens.inputs, self.conv_weight, None, cu_seqlens, commit, silu=True
        )
        x, ragged = self.sizes.split(mixed, tokens.g, tokens.beta), (cu_seqlens, commit)
        return gated_delta_step(
            pool.matrices, rows, *x, *ragged, max_seqlen=max_seqlen, normalize_qk=True
        )

    def _check_for_rule(
        self, pool: DeltaState, tokens: Projected, requests: Requests[Tensor]
    ) -> None:
        """What the rule would refuse only after the convolution has written."""
        check = Checker("GatedDeltaNet", tokens.g.device)
        check.sizes = dict(
            zip(("P", "Hv", "K", "V"), (pool.inputs.shape[0], *self.sizes[1:4]), strict=True)
        )
        check_pool(check, pool.matrices)
        if requests.max_seqlen is not None:
            check.within("max_seqlen", requests.max_seqlen, 0, MAX_STEP_TOKENS)
            if not check.uses_kernels:
                check_request_values(check.op, None, tokens.g, requests)

    def _check(self, x: Tensor) -> None:
        if x.dim() != 3 or x.shape[-1] != self.dim:
            expected = f"of shape [B, T, dim={self.dim}]"
            raise ValueError(error_message("GatedDeltaNet", "x", expected, list(x.shape)))


def _live_rows(pool: DeltaState, **lists: Rows) -> tuple[Tensor, Tensor]:
    """The lists, with each padded place made a repeat of a live one, and whether any is live.

    If none is, they are all row 0. On a GPU it never synchronises, and a row past the pool's end
    counts as padding.
    """
    device, size = pool.inputs.device, len(pool.inputs)
    rows = torch.stack([torch.as_tensor(x, device=device).long() for x in lists.values()])
    if rows.is_cpu and not torch.compiler.is_compiling():
        for name, given in zip(lists, rows, strict=True):
            check_entries("GatedDeltaNet", name, given, given >= size, f"below {size}")
    is_live = ((rows >= 0) & (rows < size)).all(0)
    if not len(is_live):
        return rows, is_live.any()
    rows = rows.where(is_live, 0)
    return rows.where(is_live, rows[:, is_live.int().argmax()[None]]), is_live.any()
