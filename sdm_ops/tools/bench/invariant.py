"""The cases for what `batch_invariant` costs, with 32 query heads and 8 KV heads."""

from collections.abc import Callable, Sequence
from functools import partial

from .attention import SKEWED, decode
from .case import Case, Workload

PEER = None
BASELINES = ("our default",)
COLUMNS = ("us", "ceiling_share", "peak_mib", "error")


def _workload(lengths: list[int], queries: int = 1) -> Workload:
    work = decode((32, 8), lengths, queries, batch_invariant=True)
    calls: Sequence[Callable[..., object]] = work.calls
    default = [partial(call, batch_invariant=False) for call in calls]
    return work._replace(baselines={"our default": default})


CASES = {
    "B1 L2048": Case(partial(_workload, [2048])),
    "B64 L4096": Case(partial(_workload, [4096] * 64)),
    "B64 skewed": Case(partial(_workload, SKEWED)),
    "B1 Q512 L16384": Case(partial(_workload, [16384], 512)),
    "prefill": Case(partial(_workload, [8192], 8192)),
}
