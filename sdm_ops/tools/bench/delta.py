"""The cases for the gated delta rule and its convolution."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...delta.conv_ops import causal_conv1d
from ...delta.inputs import Tokens
from ...delta.layer import GatedDeltaNet
from ...delta.ops import gated_delta_scan, gated_delta_step
from ...runtime.backend import reference_ops
from .case import Case, Workload, normal, relative_error
from .timing import COLD_BYTES, eagerly

PEER = "FlashQLA 0.1.3"
BASELINES = ()
COLUMNS = ("us", "ceiling_share", "peak_mib", "error")
_CHECKED_TOKENS = 200
_TOLERANCE = 7e-3


class Sizes(NamedTuple):
    B: int
    T: int
    head: int = 128  # K and V. There are as many heads as make 2,048 for keys and 4,096 for values.
    documents: int = 0
    normalize: bool = False


def _tokens(sizes: Sizes) -> Tokens[Tensor]:
    """Queries and keys have unit length."""
    (B, T, head, *_), heads = sizes, 4096 // sizes.head
    q, k = (F.normalize(normal(B, T, heads // 2, head), dim=-1) for _ in range(2))
    g, beta = torch.rand(2, B, T, heads, device="cuda")
    return Tokens(q, k, normal(B, T, heads, head), -0.1 * g, beta.clone())


def _offsets(sizes: Sizes) -> Tensor | None:
    if not sizes.documents:
        return None
    cuts = torch.randperm(sizes.T - 1, device="cuda")[: sizes.documents - 1].sort().values + 1
    return F.pad(F.pad(cuts, (1, 0)), (0, 1), value=sizes.T)


def _results(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], dy: Tensor | None
) -> list[Tensor]:
    """The function's result, and with `dy` its gradients too."""
    y = function(*inputs)
    return [y] if dy is None else [y, *torch.autograd.grad(y, inputs, dy)]


def _start_of(x: Tensor) -> Tensor:
    return x[:1, :_CHECKED_TOKENS] if x.dim() > 2 else x


def _workload(
    function: Callable[..., Tensor], inputs: dict[str, Tensor], dy: Tensor, trains: bool,
    offsets: Tensor | None = None,
) -> Workload:  # fmt: skip
    """Checks the first tokens of the first row, on which nothing later has any effect."""
    leaves = [x.requires_grad_(trains) for x in inputs.values()]
    run = partial(_results, partial(function, cu_seqlens=offsets), leaves)

    def errors() -> dict[str, float]:
        _start_of(early := torch.zeros_like(dy)).copy_(_start_of(dy))
        got = map(_start_of, run(early if trains else None))
        exact = [_start_of(x).detach().double().requires_grad_() for x in leaves]
        clipped = None if offsets is None else offsets.clamp(max=_CHECKED_TOKENS)
        exact_dy = _start_of(dy).double() if trains else None
        with reference_ops():
            expected = _results(partial(function, cu_seqlens=clipped), exact, exact_dy)
        found = (relative_error(a, b) for a, b in zip(got, expected, strict=True))
        return dict(zip(["y", *(f"d_{name}" for name in inputs)], found, strict=False))

    # The backward reads the inputs again, and dy, and writes the inputs' gradients.
    size = sum(x.nbytes for x in leaves)
    least_bytes = 3 * size + 2 * dy.nbytes if trains else size + dy.nbytes
    return Workload([partial(run, dy if trains else None)], errors, _TOLERANCE, least_bytes)


def _scan(sizes: Sizes, trains: bool) -> Workload:
    def scan(*x: Tensor, cu_seqlens: Tensor | None) -> Tensor:
        return gated_delta_scan(*Tokens(*x), None, cu_seqlens, normalize_qk=sizes.normalize)[0]

    x = _tokens(sizes)
    return _workload(scan, x._asdict(), torch.randn_like(x.v), trains, _offsets(sizes))


def _conv(trains: bool) -> Workload:
    inputs = dict(x=normal(1, 32768, 8192), weight=normal(8192, 4) / 2)
    return _workload(partial(causal_conv1d, silu=True), inputs, normal(1, 32768, 8192), trains)


def _step(B: int, T: int = 1, transposed: bool = False, batch_invariant: bool = False) -> Workload:
    x, state = _tokens(Sizes(B, T)), (32, 128, 128)
    sets = COLD_BYTES // (B * torch.Size(state).numel() * 4) + 1 if T == 1 else 1
    pool = torch.randn(sets * B, *state, device="cuda") / 10
    pool, rows = (
        pool.mT if transposed else pool,
        torch.randperm(len(pool), device="cuda").view(-1, B),
    )
    step = partial(gated_delta_step, normalize_qk=True, batch_invariant=batch_invariant)

    def errors() -> dict[str, float]:
        first, exact = rows[0, :1], Tokens(*(_start_of(t).double() for t in x))
        with reference_ops():
            expected = step(pool[first].double(), 0 * first, *exact)
        return {"y": relative_error(_start_of(step(pool, rows[0], *x)), expected)}

    least_bytes = 2 * pool[:B].nbytes + sum(t.nbytes for t in (*x, x.v))
    return Workload(
        [partial(step, pool, each, *x) for each in rows], errors, _TOLERANCE, least_bytes
    )


def _layer_step(B: int) -> Workload:
    """Qwen3-Next's layer. Each call has its own weights and pool."""
    with torch.device("cuda"):
        layers = [GatedDeltaNet(2048).bfloat16().requires_grad_(False) for _ in range(4)]
        x, rows = normal(B, 1, 2048), torch.arange(B)
    pools = [layer.new_pool(B) for layer in layers]
    calls = [partial(layer.step, x, pool, rows) for layer, pool in zip(layers, pools, strict=True)]

    def errors() -> dict[str, float]:
        with reference_ops():
            expected = layers[0](x)
        return {"y": relative_error(calls[0](), expected)}

    size = sum(t.nbytes for t in (*layers[0].parameters(), *pools[0], *pools[0]))
    return Workload(calls, errors, _TOLERANCE, size)


# With the peer's times for the forward and for training.
_SCANS: dict[str, tuple[Sizes, float | None, float | None]] = {
    "B1 T8192": (Sizes(1, 8192), 295, 836),
    "B1 T32768": (Sizes(1, 32768), 689, 2954),
    "B8 T4096": (Sizes(8, 4096), 641, 2806),
    "B8 T4096 normalised": (Sizes(8, 4096, normalize=True), None, None),
    "B8 T4096 D64": (Sizes(8, 4096, 64), None, None),
    "B8 T4096 D256": (Sizes(8, 4096, 256), None, None),
    "128 documents": (Sizes(1, 32768, documents=128), None, None),
}
CASES = {
    **{
        f"{call} {name}": Case(partial(_scan, sizes, call == "train"), peer)
        for name, (sizes, *peers) in _SCANS.items()
        for call, peer in zip(("forward", "train"), peers, strict=True)
    },
    "eager train B1 T8192": Case(
        lambda: _scan(Sizes(1, 8192), True)._replace(timer=eagerly), 2405, in_mean=False
    ),
    **{f"step B{B}": Case(partial(_step, B)) for B in (1, 64, 256)},
    "step B64 transposed": Case(partial(_step, 64, transposed=True)),
    "step T8192": Case(partial(_step, 1, 8192)),
    "step T8192 invariant": Case(partial(_step, 1, 8192, batch_invariant=True)),
    **{f"layer step B{B}": Case(partial(_layer_step, B)) for B in (1, 64)},
    "conv forward": Case(partial(_conv, False)),
    "conv train": Case(partial(_conv, True)),
}
