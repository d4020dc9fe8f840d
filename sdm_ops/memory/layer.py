"""The sparse delta memory layer. Its parameter names are those of the published checkpoints."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..runtime.checks import Checker
from .inputs import MAX_ENTRIES, Tokens
from .ops import _memory_project, _memory_reset, memory_scan, memory_step, product_key_topk
from .project import starts

# Those of torch.nn's activations that keep their input's shape and need no argument or parameter.
_UNSUITED = {"GLU", "MultiheadAttention", "PReLU", "Softmax2d", "Threshold"}
_ACTIVATIONS = {*nn.modules.activation.__all__, "Identity", "l2_normalize"} - _UNSUITED


@dataclasses.dataclass
class MemoryConfig:
    """The shape and options of a `SparseDeltaMemory`. docs/memory.md describes each field."""

    dim: int
    num_heads: int = 1
    slots_per_head: int = 10000
    num_writes: int = 64
    num_reads: int = 64
    product_key_factor_dims: Sequence[int] | None = None
    read_act: str = "Softmax"
    write_act: str = "Softmax"
    read_act_scale: float = 1.0
    write_act_scale: float = 1.0
    normalize_readings: bool = False
    norm_eps: float = 1e-6
    output_gate: bool = False
    backprop_on_memory: bool = True
    query_batchnorm: bool = False
    key_weighted_decay: bool = False
    A_init_range: tuple[float, float] = (0.0, 16.0)

    def __post_init__(self) -> None:
        most, factors = min(MAX_ENTRIES, self.slots_per_head), self.product_key_factor_dims
        rules = {
            "num_heads": (self.num_heads > 0, "to be positive"),
            "dim": (
                self.dim > 0 and self.dim % max(self.num_heads, 1) == 0,
                f"to be a positive multiple of num_heads={self.num_heads}",
            ),
            "slots_per_head": (
                most > 0
                and min(self.factors) > 0
                and math.prod(self.factors) == self.slots_per_head,
                f"to be the product of product_key_factor_dims={factors}"
                if factors
                else "to be a square, unless product_key_factor_dims is given",
            ),
            "num_writes": (0 < self.num_writes <= most, f"from 1 to {most}"),
            "num_reads": (0 < self.num_reads <= most, f"from 1 to {most}"),
            "read_act": (self.read_act in _ACTIVATIONS, f"among {sorted(_ACTIVATIONS)}"),
            "write_act": (self.write_act in _ACTIVATIONS, f"among {sorted(_ACTIVATIONS)}"),
            "A_init_range": (0 <= self.A_init_range[0] <= self.A_init_range[1], "to rise from 0"),
        }
        for name, (holds, expected) in rules.items():
            if not holds:
                got = getattr(self, name)
                raise ValueError(f"MemoryConfig: expected {name} {expected}, got {got!r}")

    @property
    def factors(self) -> list[int]:
        """The sizes of the product key's factors."""
        return list(self.product_key_factor_dims or [math.isqrt(self.slots_per_head)] * 2)


def _init_normal(weight: Tensor, dim: int) -> None:
    std = dim**-0.5
    nn.init.trunc_normal_(weight, std=std, a=-3 * std, b=3 * std)


class _Projection(nn.Linear):
    """Initialises itself, so that resetting the modules of a model in any order gives the same."""

    def reset_parameters(self) -> None:
        _init_normal(self.weight, self.in_features)
        nn.init.zeros_(self.bias)


def _side_by_side(x: Tensor, layers: Sequence[nn.Module]) -> Tensor | None:
    """The layers' results from one launch, unless something has wrapped, hooked or cast them."""
    weights, biases = [], []
    for layer in layers:
        if type(layer) is not _Projection or layer._forward_hooks or layer._forward_pre_hooks:
            return None
        weights.append(layer.weight)
        biases.append(layer.bias)
    plain = (type(t) is nn.Parameter and t.dtype == x.dtype for t in (*weights, *biases))
    if not all(plain) or any(t.device != x.device for t in weights) or x.is_meta:
        return None
    if (
        torch.is_autocast_enabled(x.device.type)
        and torch.get_autocast_dtype(x.device.type) != x.dtype
    ):
        return None
    return _memory_project(x.flatten(0, 1), weights, biases).unflatten(0, x.shape[:2])


class _Activation(nn.Module):
    """Turns the selected scores into weights."""

    def __init__(self, name: str, scale: float) -> None:
        super().__init__()
        self.scale = scale if name == "Softmax" else 1.0
        self.function: Callable[[Tensor], Tensor] | None = None
        if name in ("Softmax", "Softmin", "LogSoftmax"):
            self.function = getattr(nn, name)(dim=-1)
        elif name != "l2_normalize":
            self.function = getattr(nn, name)()

    def forward(self, x: Tensor) -> Tensor:
        x = _widened(x)
        if self.function is None:
            return x / (torch.linalg.vector_norm(x, dim=-1, keepdim=True) + 1e-12)
        return self.function(x if self.scale == 1.0 else x * self.scale)


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _batch_norm(norm: nn.BatchNorm1d, x: Tensor, live: Tensor | None, serving: bool) -> Tensor:
    """`norm` over the tokens, leaving padding out. Serving uses the running statistics."""
    rows = x.flatten(0, 1)
    if not serving and (live is None or not norm.training):
        return norm(rows).view_as(x)
    mean, variance, seen = norm.running_mean, norm.running_var, norm.num_batches_tracked
    assert mean is not None and variance is not None and seen is not None
    if live is None or serving:
        return F.batch_norm(rows, mean, variance, norm.weight, norm.bias, eps=norm.eps).view_as(x)
    live = live.flatten(0, 1)
    count = live.sum().clamp(min=1)
    batch_mean = (_widened(rows) * live).sum(0) / count
    squares = ((rows - batch_mean).square() * live).sum(0)
    with torch.no_grad():
        seen += 1
        rate = (count > 1) * (1 / seen if norm.momentum is None else norm.momentum)
        mean += rate * (batch_mean - mean)
        variance += rate * (squares / (count - 1).clamp(min=1) - variance)
    scale = norm.weight * (squares / count + norm.eps).rsqrt()
    return ((x - batch_mean) * scale + norm.bias).to(x.dtype)


class SparseDeltaMemory(nn.Module):
    """A sequence mixer on `[B, T, dim]` whose state is a large bank of slots, sparsely addressed.

    Train with `layer(x)`. Serve with `layer.step(x, pool, rows)` on a pool from `layer.new_pool`.
    """

    def __init__(self, config: MemoryConfig) -> None:
        super().__init__()
        self.config, self._factors = config, config.factors
        dim, H, S = config.dim, config.num_heads, config.slots_per_head
        scores = H * sum(self._factors)
        self.A_log, self.dt_bias = nn.Parameter(torch.empty(H)), nn.Parameter(torch.empty(H))
        learned = config.backprop_on_memory
        self.memory = nn.Parameter(torch.empty(H * S, dim // H)) if learned else None
        self.Wq_read, self.Wk_write = _Projection(dim, scores), _Projection(dim, scores)
        self.Wv_write = _Projection(dim, dim)
        self.a_proj, self.b_proj = _Projection(dim, H), _Projection(dim, H)
        self.Wo = _Projection(dim, dim)
        self.Wog = _Projection(dim, dim) if config.output_gate else None
        normalize = config.normalize_readings
        self.readings_norm = nn.LayerNorm(dim // H, eps=config.norm_eps) if normalize else None
        self.query_bn = nn.BatchNorm1d(scores) if config.query_batchnorm else None
        self.key_bn = nn.BatchNorm1d(scores) if config.query_batchnorm else None
        self._read_act = _Activation(config.read_act, config.read_act_scale)
        self._write_act = _Activation(config.write_act, config.write_act_scale)
        self._reset_own_parameters()

    def reset_parameters(self) -> None:
        """Initialises every parameter and buffer: call it after `to_empty` from the meta device."""
        self._reset_own_parameters()
        for child in self.children():
            if isinstance(child, nn.Linear | nn.LayerNorm | nn.BatchNorm1d):
                child.reset_parameters()

    @torch.no_grad()
    def _reset_own_parameters(self) -> None:
        rate = torch.empty_like(self.A_log, dtype=torch.float32).uniform_(*self.config.A_init_range)
        self.A_log.copy_(rate.clamp(min=1e-4).log())
        step = torch.empty_like(rate).uniform_(math.log(0.001), math.log(0.1)).exp()
        self.dt_bias.copy_(step.expm1().log())
        if self.memory is not None:
            _init_normal(self.memory, self.config.dim)

    def no_weight_decay(self) -> set[str]:
        """The names of the parameters that an optimiser should not decay."""
        return {"A_log", "dt_bias"}

    def forward(self, x: Tensor, cu_seqlens: Tensor | None = None) -> Tensor:
        """Each row of `x`, or each document of `cu_seqlens`, starts from the initial bank."""
        self._check(x)
        live = None
        if cu_seqlens is not None:
            live = (torch.arange(x.shape[1], device=x.device) < cu_seqlens[-1:])[None, :, None]
            x = x.where(live, 0)
        tokens, gate = self._project(x, live, serving=False)
        y, _ = memory_scan(self._bank().to(tokens.v.dtype), *tokens, cu_seqlens)
        return self._output(y, gate, live, serving=False)

    @torch.no_grad()
    def step(
        self,
        x: Tensor,
        pool: Tensor,
        rows: Tensor,
        cu_seqlens: Tensor | None = None,
        commit: Tensor | None = None,
    ) -> Tensor:
        """Continues each request from `pool[rows[i]]`, in place, as `memory_step` does."""
        self._check(x)
        tokens, gate = self._project(x, None, serving=True)
        y = memory_step(pool, rows, *tokens, cu_seqlens, commit)
        if cu_seqlens is None:
            return self._output(y, gate, rows[:, None, None] >= 0, serving=True)
        positions = torch.arange(x.shape[1], device=x.device, dtype=cu_seqlens.dtype)
        request = torch.searchsorted(cu_seqlens.contiguous(), positions, right=True)
        live = F.pad(rows, (1, 1), value=-1)[request][None, :, None] >= 0
        return self._output(y, gate, live, serving=True)

    @torch.no_grad()
    def new_pool(self, n: int, dtype: torch.dtype | None = None) -> Tensor:
        """`n` copies of the initial bank, `[n, H, S, D]`, by default in the weights' dtype."""
        bank = self._bank()
        return bank.new_empty(n, *bank.shape, dtype=dtype).copy_(bank)

    @torch.no_grad()
    def reset_rows(self, pool: Tensor, rows: Tensor | Sequence[int]) -> None:
        """Returns `pool[rows]` to the initial bank, for new requests. Skips negative rows."""
        if not isinstance(rows, Tensor):
            rows = torch.tensor(rows, dtype=torch.int64, device=pool.device)
        _memory_reset(pool, rows, self._bank())

    def _check(self, x: Tensor) -> None:
        if x.dim() != 3 or x.shape[-1] != self.config.dim:
            check, expected = Checker("SparseDeltaMemory", x.device), f"dim={self.config.dim}"
            raise ValueError(check.error("x", f"of shape [B, T, {expected}]", list(x.shape)))

    def _bank(self) -> Tensor:
        H, S = self.config.num_heads, self.config.slots_per_head
        if self.memory is None:
            return self.Wo.bias.new_zeros(self.config.dim // H).expand(H, S, -1)
        return self.memory.view(H, S, -1)

    def _project(
        self, x: Tensor, live: Tensor | None, serving: bool
    ) -> tuple[Tokens, Tensor | None]:
        """Also returns the output gate's logits."""
        config, H, gates = (
            self.config,
            self.config.num_heads,
            [] if self.Wog is None else [self.Wog],
        )
        layers = [self.Wk_write, self.Wq_read, self.Wv_write, self.a_proj, self.b_proj, *gates]
        joined = _side_by_side(x, layers) if serving else None
        if joined is None:
            keys, queries, v, a, b, *gate = (layer(x) for layer in layers)
        else:
            spans = zip(starts([layer.weight for layer in layers]), layers, strict=False)
            keys, queries, v, a, b, *gate = (joined.narrow(-1, i, n.out_features) for i, n in spans)

        def select(scores: Tensor, norm: nn.BatchNorm1d | None, count: int) -> tuple[Tensor, ...]:
            if norm is not None:
                scores = _batch_norm(norm, scores, live, serving)
            return product_key_topk(
                scores.unflatten(-1, (-1, sum(self._factors))), self._factors, count
            )

        reads = (config.num_reads, config.read_act, config.read_act_scale, False)
        writes = (
            config.num_writes,
            config.write_act,
            config.write_act_scale,
            config.query_batchnorm,
        )
        if joined is not None and reads == writes and keys.shape[-1] % 32 == 0:  # neighbours
            values, slots = select(joined[..., : 2 * keys.shape[-1]], None, config.num_writes)
            (k, q), (k_idx, q_idx) = self._write_act(values).split(H, -2), slots.split(H, -2)
        else:
            k, k_idx = select(keys, self.key_bn, config.num_writes)
            q, q_idx = select(queries, self.query_bn, config.num_reads)
            k, q = self._write_act(k), self._read_act(q)
        g = -_widened(self.A_log).exp() * F.softplus(_widened(a) + self.dt_bias)
        if config.key_weighted_decay:
            g = g[..., None] * k
        tokens = Tokens(k_idx, k, v.unflatten(-1, (H, -1)), _widened(b).sigmoid(), g, q_idx, q)
        return tokens, gate[0] if gate else None

    def _output(self, y: Tensor, gate: Tensor | None, live: Tensor | None, serving: bool) -> Tensor:
        if self.readings_norm is not None:
            y = self.readings_norm(y)
        y = y.flatten(-2)
        if gate is not None:
            y = y * gate.sigmoid()
        joined = _side_by_side(y, [self.Wo]) if serving else None
        y = self.Wo(y) if joined is None else joined[..., : self.config.dim]
        return y if live is None else y.where(live, 0)
