"""The sparse delta memory layer. Its parameter names are those of the published layer."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import stored
from ..common.decays import initial_decays
from ..runtime.checks import error_message
from .batch_norm import ScoreBatchNorm, batch_norm
from .config import MemoryConfig
from .inputs import PROJECTION_ALIGNMENT, Tokens, first_columns
from .ops import memory_scan, product_key_topk
from .pools.state import Pool, RequestState
from .projections import Projection, fused, init_normal
from .scores import Activation, widened
from .statistics import MemoryStatistics, measure

__getattr__ = stored.names_that_left(__name__)


class _Projected(NamedTuple):
    """The results of the input projections, each `[B, T, .]`."""

    write_scores: Tensor
    read_scores: Tensor
    v: Tensor
    decay_logits: Tensor
    beta_logits: Tensor
    gate_logits: Tensor | None = None


class _Selected(NamedTuple):
    """The chosen slots, and their weights."""

    slots: Tensor
    weights: Tensor


class SparseDeltaMemory(RequestState):
    """A sequence mixer on `[B, T, dim]` whose state is a large bank of slots, sparsely addressed.

    Train with `layer(x)`. Serve with `layer.step(x, pool, rows)` on a pool from `layer.new_pool`.
    It follows autocast, and reads the format of its authors' checkpoints.

    Args:
        config: The shape and options.

    Attributes:
        track_statistics: While this is set, `forward` leaves its `MemoryStatistics` in
            `statistics`, with no synchronisation.

    Example:
        >>> layer = SparseDeltaMemory(MemoryConfig(64, 2, 256, num_writes=8, num_reads=8))
        >>> x, pool = torch.randn(1, 5, 64), layer.new_pool(1)
        >>> torch.allclose(layer.step(x, pool, torch.tensor([0])), layer(x), atol=1e-5)
        True
    """

    track_statistics = False
    statistics: MemoryStatistics | None = None
    shards = 1  # where tensor parallelism has divided the heads, and `config` describes one share

    def __init__(self, config: MemoryConfig) -> None:
        super().__init__()
        self.config, self._factors = config, config.factors
        dim, H, S = config.dim, config.num_heads, config.slots_per_head
        scores = H * sum(self._factors)
        self.A_log, self.dt_bias = nn.Parameter(torch.empty(H)), nn.Parameter(torch.empty(H))
        learned = config.backprop_on_memory
        self.memory = nn.Parameter(torch.empty(H * S, dim // H)) if learned else None
        self.Wq_read, self.Wk_write = Projection(dim, scores), Projection(dim, scores)
        self.Wv_write = Projection(dim, dim)
        self.a_proj, self.b_proj = Projection(dim, H), Projection(dim, H)
        self.Wo = Projection(dim, dim)
        self.Wog = Projection(dim, dim) if config.output_gate else None
        normalize = config.normalize_readings
        self.readings_norm = nn.LayerNorm(dim // H, eps=config.norm_eps) if normalize else None
        self.query_bn = ScoreBatchNorm(scores) if config.query_batchnorm else None
        self.key_bn = ScoreBatchNorm(scores) if config.query_batchnorm else None
        self._read_act = Activation(config.read_act, config.read_act_scale)
        self._write_act = Activation(config.write_act, config.write_act_scale)
        self._reset_own_parameters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        stored.upgrade_batch_norms(self, ScoreBatchNorm)

    def reset_parameters(self) -> None:
        """Initialises every parameter and buffer: call it after `to_empty` from the meta device."""
        self._reset_own_parameters()
        for child in self.children():
            if isinstance(child, nn.Linear | nn.LayerNorm | nn.BatchNorm1d):
                child.reset_parameters()

    @torch.no_grad()
    def _reset_own_parameters(self) -> None:
        A_log, dt_bias = initial_decays(self.A_log, self.config.A_init_range)
        self.A_log.copy_(A_log)
        self.dt_bias.copy_(dt_bias)
        if self.memory is not None:
            init_normal(self.memory, self.config.dim)

    def no_weight_decay(self) -> set[str]:
        """The names of the parameters that an optimiser should not decay."""
        return {"A_log", "dt_bias"}

    def forward(
        self,
        x: Tensor,
        cu_seqlens: Tensor | None = None,
        bank: Tensor | None = None,
        return_bank: bool = False,
        on_tokens: Callable[[Tokens[Tensor]], None] | None = None,
    ) -> Any:
        """For training: each row of `x`, or each document, starts from the initial bank.

        Args:
            x: `[B, T, dim]`.
            cu_seqlens: `[N + 1]`: packs documents into one row. Later tokens are padding.
            bank: `[B, H, S, D]` or `[H, S, D]`, to start from in place of the initial bank.
            return_bank: Whether to return the final banks too. It does not go with `cu_seqlens`.
            on_tokens: Is called with what `project_in` would return first, to fill a cache.

        Returns:
            `y [B, T, dim]`, with zeros for padding, or `(y, bank)`. Gradients flow through a bank
            from one call to the last, unless it is detached.

        Raises:
            ValueError: For a wrong shape, and as `memory_scan` does.

        Example:
            >>> layer, x = SparseDeltaMemory(MemoryConfig(64, 2, 256)), torch.randn(1, 9, 64)
            >>> _, bank = layer(x[:, :5], return_bank=True)
            >>> torch.allclose(layer(x[:, 5:], bank=bank), layer(x)[:, 5:], atol=1e-5)
            True
        """
        self._check(x)
        live = None
        if cu_seqlens is not None:
            live = (cu_seqlens.new_ones(x.shape[1]).cumsum(0) <= cu_seqlens[-1:])[None, :, None]
            x = x.where(live, 0)
        tokens, gate = self._project(x, live, serving=False)
        if on_tokens is not None:
            on_tokens(tokens)
        if self.track_statistics:
            self.statistics = measure(tokens, live, self.config.slots_per_head)
        bank = self._bank().to(tokens.v.dtype) if bank is None else bank
        y, final_bank = memory_scan(bank, *tokens, cu_seqlens, return_bank)
        y = self._output(y, gate, live, serving=False)
        return (y, final_bank) if return_bank else y

    @torch.no_grad()
    def step(
        self,
        x: Tensor,
        pool: Pool,
        rows: Tensor,
        cu_seqlens: Tensor | None = None,
        commit: Tensor | None = None,
        max_seqlen: int | None = None,
        journal: Tensor | None = None,
        slots: Tensor | None = None,
    ) -> Tensor:
        """For serving, with no gradient: continues each request from its bank, in place.

        Args:
            x: `[B, T, dim]`.
            pool: From `new_pool`: `[P, H, S, D]`, or a `CompactPool`.
            rows: `[N]`: each request's row of the pool. A negative one is padding.
            cu_seqlens: `[N + 1]`: makes one row of tokens into ragged requests.
            commit: `[N]`: only a request's first `commit[i]` tokens reach the pool.
            max_seqlen: With `cu_seqlens`, the most tokens of any request, as for `memory_step`.
            journal: From `new_journal`: keeps the tokens' writes, drafts too, for `restore_rows`.
            slots: With `journal`, each token's place in it, as for `append_journal`.

        Returns:
            `[B, T, dim]`, with zeros for padding.

        Raises:
            ValueError: For a wrong shape, and as `memory_step` does. On the CPU, also for writes
                that do not fit in a `CompactPool`. On a GPU, such a request gets NaN.
        """
        self._check(x)
        if (journal is None) != (slots is None):
            raise ValueError(error_message("step", "journal and slots", "together", "only one"))
        tokens, gate = self._project(x, None, serving=True)
        if journal is not None and slots is not None:
            self.append_journal(journal, slots, tokens)
        y = self.step_rows(pool, rows, tokens, cu_seqlens, commit, max_seqlen)
        if cu_seqlens is None:
            return self._output(y, gate, rows[:, None, None] >= 0, serving=True)
        positions = torch.arange(x.shape[1], device=x.device, dtype=cu_seqlens.dtype)
        request = torch.searchsorted(cu_seqlens.contiguous(), positions, right=True)
        live = F.pad(rows, (1, 1), value=-1)[request][None, :, None] >= 0
        return self._output(y, gate, live, serving=True)

    def project_in(
        self, x: Tensor, serving: bool = True, norm: nn.RMSNorm | None = None
    ) -> tuple[Tokens[Tensor], Tensor | None]:
        """The half of the layer before the op, for callers that run the op themselves.

        Args:
            x: `[B, T, dim]`.
            serving: Whether to compute as `step` does, with no gradient, or as `forward` does.
            norm: Is applied to `x` first: in the projections' launch, when serving a few tokens.

        Returns:
            `tokens`, a named tuple of the ops' arguments from `k_idx` to `q`, and what
            `project_out` needs of `x`.

        Example:
            >>> layer = SparseDeltaMemory(MemoryConfig(64, 2, 256, output_gate=True))
            >>> x, pool, rows = torch.randn(1, 5, 64), layer.new_pool(2), torch.tensor([0])
            >>> tokens, gate = layer.project_in(x)
            >>> y = layer.project_out(layer.step_rows(pool, rows, tokens), gate)
            >>> torch.equal(y, layer.step(x, pool, rows + 1))
            True
        """
        self._check(x)
        with torch.set_grad_enabled(torch.is_grad_enabled() and not serving):
            return self._project(x, None, serving, norm)

    def project_out(
        self, y: Tensor, gate: Tensor | None, serving: bool = True, residual: Tensor | None = None
    ) -> Tensor:
        """The half after the op: from its `y [B, T, H, D]` to `[B, T, dim]`, padding included.

        A `residual` of that shape is added to the result.
        """
        if residual is not None and residual.shape != (shape := (*y.shape[:2], self._width)):
            expected, got = f"of shape {list(shape)}", list(residual.shape)
            raise ValueError(error_message("project_out", "residual", expected, got))
        with torch.set_grad_enabled(torch.is_grad_enabled() and not serving):
            return self._output(y, gate, None, serving, residual)

    @property
    def _width(self) -> int:
        """Of the layer's input and output."""
        return self.config.dim * self.shards

    def _check(self, x: Tensor) -> None:
        if x.dim() != 3 or x.shape[-1] != self._width:
            expected = f"of shape [B, T, dim={self._width}]"
            raise ValueError(error_message("SparseDeltaMemory", "x", expected, list(x.shape)))

    def _bank(self) -> Tensor:
        H, S = self.config.num_heads, self.config.slots_per_head
        if self.memory is None:
            zeros = self.A_log.new_zeros(self.config.dim // H, dtype=self.Wo.bias.dtype)
            return zeros.expand(H, S, -1)
        return self.memory.view(H, S, -1)

    def _input_projections(
        self, x: Tensor, serving: bool, norm: nn.RMSNorm | None
    ) -> tuple[_Projected, Tensor | None]:
        """Also returns the write and read scores as one tensor, if they lie side by side."""
        layers = [self.Wk_write, self.Wq_read, self.Wv_write, self.a_proj, self.b_proj]
        if self.Wog is not None:
            layers.append(self.Wog)
        joined = fused(x, layers, norm) if serving else None
        if joined is None and norm is not None:
            return self._input_projections(norm(x), serving, None)
        if joined is None:
            return _Projected(*[layer(x) for layer in layers]), None
        widths = [layer.out_features for layer in layers]
        parts = zip(first_columns(widths), widths, strict=False)
        projected = _Projected(*[joined.narrow(-1, first, width) for first, width in parts])
        adjacent = widths[0] % PROJECTION_ALIGNMENT == 0
        return projected, joined.narrow(-1, 0, 2 * widths[0]) if adjacent else None

    def _select(self, scores: Tensor, count: int, activation: Activation) -> _Selected:
        columns = sum(self._factors)
        by_head = scores.view(*scores.shape[:-1], scores.shape[-1] // columns, columns)
        values, slots = product_key_topk(by_head, self._factors, count)
        return _Selected(slots, activation(values))

    def _selects_alike(self) -> bool:
        config = self.config
        reads = (config.num_reads, config.read_act, config.read_act_scale)
        writes = (config.num_writes, config.write_act, config.write_act_scale)
        return reads == writes and not config.query_batchnorm

    def _project(
        self, x: Tensor, live: Tensor | None, serving: bool, norm: nn.RMSNorm | None = None
    ) -> tuple[Tokens[Tensor], Tensor | None]:
        """The op's arguments, and the output gate's logits."""
        config, H = self.config, self.config.num_heads
        projected, both_scores = self._input_projections(x, serving, norm)
        if both_scores is not None and self._selects_alike():  # one top-k then serves for both
            both = self._select(both_scores, config.num_writes, self._write_act)
            k_idx, q_idx = both.slots.chunk(2, -2)
            k, q = both.weights.chunk(2, -2)
        else:
            write_scores, read_scores = projected.write_scores, projected.read_scores
            if self.key_bn is not None and self.query_bn is not None:
                write_scores = batch_norm(self.key_bn, write_scores, live, serving)
                read_scores = batch_norm(self.query_bn, read_scores, live, serving)
            k_idx, k = self._select(write_scores, config.num_writes, self._write_act)
            q_idx, q = self._select(read_scores, config.num_reads, self._read_act)

        g = -widened(self.A_log).exp() * F.softplus(widened(projected.decay_logits) + self.dt_bias)
        if config.key_weighted_decay:
            g = g[..., None] * k
        v = projected.v.view(*x.shape[:2], H, projected.v.shape[-1] // H)
        beta = widened(projected.beta_logits).sigmoid()
        return Tokens(k_idx, k, v, beta, g, q_idx, q), projected.gate_logits

    def _join_heads(self, y: Tensor) -> Tensor:
        if self.readings_norm is not None:
            # In four dimensions, its backward cannot be traced with a size that depends on data.
            y = self.readings_norm(y.flatten(0, 1)).view_as(y)
        return y.flatten(-2)

    def _output(
        self,
        y: Tensor,
        gate: Tensor | None,
        live: Tensor | None,
        serving: bool,
        residual: Tensor | None = None,
    ) -> Tensor:
        y = self._join_heads(y)
        if gate is not None:
            y = y * gate.sigmoid()
        joined = fused(y, [self.Wo], residual=residual) if serving else None
        if joined is not None:
            y = joined[..., : self._width]
        else:
            y = self.Wo(y) if residual is None else residual + self.Wo(y)
        return y if live is None else y.where(live, 0)
