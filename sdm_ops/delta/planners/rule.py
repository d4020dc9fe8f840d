"""Plans the gated delta rule: a few tokens go through the recurrence, and more through chunks."""

from torch import Tensor

from ...common.requests import Requests
from ...common.sequences import MAX_DECODE_TOKENS, RequestArguments, are_short
from ...runtime.builder import PlanBuilder
from ...runtime.cuda_kernel import cuda_kernel
from ...runtime.dtypes import HALVES
from ...runtime.spec import TensorSpec
from ..inputs import Ends, Prepared, Scaling, Tokens
from .hopper import HopperStages
from .portable import PortableStages
from .spans import list_spans
from .stages import Stages, Trail

_WARP_COLUMNS, _SQUARE = 16, 4  # as in csrc/delta/recurrent.cu


def _aligned(plan: PlanBuilder, x: Tokens[TensorSpec]) -> Tokens[TensorSpec]:
    q, k, v = map(plan.aligned_rows, x[:3])
    return x._replace(q=q, k=k, v=v)


def _kind(plan: PlanBuilder, x: Tokens[TensorSpec]) -> type[Stages]:
    return HopperStages if plan.card.is_hopper and x.v.dtype in HALVES else PortableStages


def _scan_stages(
    plan: PlanBuilder,
    kept: Prepared[TensorSpec],
    x: Tokens[TensorSpec],
    cu_seqlens: TensorSpec | None,
    scaling: Scaling,
    writes_states: bool,
) -> Stages:
    """An empty document matters only if it must pass a state on."""
    kind, min_length = _kind(plan, x), 0 if writes_states else 1
    lists = list_spans(plan, x.v, Requests(cu_seqlens), kind.CHUNK, min_length)
    return kind(plan, _aligned(plan, x), kept, lists, scaling, cu_seqlens is not None)


def _pass_on(plan: PlanBuilder, out: TensorSpec | None, given: TensorSpec | None) -> None:
    """What becomes of states in a call with no tokens."""
    if out is not None and given is not None:
        plan.copy(out, given)
    elif out is not None:
        plan.call(Tensor.zero_, out)


def plan_scan(
    plan: PlanBuilder,
    y: TensorSpec,
    ends: Ends[TensorSpec],
    kept: Prepared[TensorSpec],
    x: Tokens[TensorSpec],
    cu_seqlens: TensorSpec | None,
    scaling: Scaling,
) -> None:
    if 0 in y.shape:
        _pass_on(plan, ends.final, ends.initial)
        return
    stages = _scan_stages(plan, kept, x, cu_seqlens, scaling, ends.final is not None)
    stages.prepare_and_sweep(ends, y)


def _new_trail(stages: Stages, values: TensorSpec, outer: TensorSpec | None) -> Trail:
    plan, slots = stages.plan, stages.T // stages.CHUNK + 1
    shape = stages.stored(values.as_strided((1, stages.Hv, stages.K, stages.V), (0,) * 4)).shape[1:]
    if outer is not None:
        outer = plan.copy(plan.empty((outer.shape[0], *shape), values.dtype), stages.stored(outer))
    return Trail(values, plan.empty((stages.B, slots, *shape), values.dtype), outer)


def plan_scan_backward(
    plan: PlanBuilder,
    out: Tokens[TensorSpec],
    d_ends: Ends[TensorSpec],
    dy: TensorSpec,
    state: TensorSpec | None,
    kept: Prepared[TensorSpec],
    x: Tokens[TensorSpec],
    cu_seqlens: TensorSpec | None,
    scaling: Scaling,
) -> None:
    """The forward has kept no states, so this sweeps forward again first."""
    if 0 in dy.shape:
        _pass_on(plan, d_ends.initial, d_ends.final)
        return
    kept, dy = Prepared._make(map(plan.contiguous, kept)), plan.aligned_rows(dy)
    stages = _scan_stages(plan, kept, x, cu_seqlens, scaling, state is not None)
    forward = _new_trail(stages, plan.empty(dy.shape, dy.dtype), state)
    backward = _new_trail(stages, out.v, d_ends.final)
    stages.leave_trails(forward, backward, state, d_ends, dy)
    stages.gradients(out, dy, forward, backward)


def _plan_recurrence(
    plan: PlanBuilder,
    y: TensorSpec,
    pool: TensorSpec,
    x: Tokens[TensorSpec],
    requests: Requests[TensorSpec],
    scaling: Scaling,
    max_length: int,
    targets: TensorSpec | None = None,
) -> None:
    """Leaves out requests of over `max_length` tokens."""
    given, (_, Hv, K, V) = RequestArguments.of(y, requests, pool.shape[0]), pool.shape
    is_transposed = pool.strides[3] != 1
    alignment = (pool.mT if is_transposed else pool).alignment()
    kernel = cuda_kernel(
        "delta/recurrent.cu", "gated_delta_recurrence",
        Element=y.dtype, Gate=x.g.dtype, Beta=x.beta.dtype, State=pool.dtype, K=K,
        TRANSPOSED=is_transposed, ALIGNED=alignment >= _SQUARE * pool.itemsize,
        EACH_TOKEN=targets is not None, **given.types(),
    )  # fmt: skip
    spans = given.count + (requests.cu_seqlens is not None)
    sizes = dict(heads=Hv, group=Hv // x.k.shape[2], slabs=V // _WARP_COLUMNS)
    arguments = dict(y=y, pool=pool, x=x, requests=given, scaling=scaling, max_length=max_length)
    arguments |= dict(targets=targets, target_count=0 if targets is None else targets.shape[1])
    plan.launch(kernel.over_warps(spans * Hv * V // _WARP_COLUMNS, **arguments, **sizes))


def plan_step(
    plan: PlanBuilder,
    y: TensorSpec,
    pool: TensorSpec,
    x: Tokens[TensorSpec],
    requests: Requests[TensorSpec],
    scaling: Scaling,
    batch_invariant: bool,
) -> None:
    """In a ragged batch, each request's own length chooses its path.

    A long request with drafts goes through twice: for its readings, and then for its state.
    """
    x, T, P = _aligned(plan, x), y.shape[1], pool.shape[0]
    if batch_invariant or are_short(T, requests):
        _plan_recurrence(plan, y, pool, x, requests, scaling, T)
        return
    if requests.cu_seqlens is not None:
        _plan_recurrence(plan, y, pool, x, requests, scaling, MAX_DECODE_TOKENS)
    kind, prepared = _kind(plan, x), Prepared.empty(plan.empty, x.v, T)
    for only_committed in (False,) if requests.commit is None else (False, True):
        lists = list_spans(plan, y, requests, kind.CHUNK, MAX_DECODE_TOKENS + 1, P, only_committed)
        stages = kind(plan, x, prepared, lists, scaling, requests.cu_seqlens is not None)
        stages.prepare_and_sweep(Ends(pool, pool), None if only_committed else y)


def plan_drafts(
    plan: PlanBuilder,
    y: TensorSpec,
    pool: TensorSpec,
    targets: TensorSpec,
    x: Tokens[TensorSpec],
    requests: Requests[TensorSpec],
    scaling: Scaling,
) -> None:
    _plan_recurrence(plan, y, pool, _aligned(plan, x), requests, scaling, y.shape[1], targets)
