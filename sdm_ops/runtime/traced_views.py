"""Keeps `torch.compile` from sending an op's write to the wrong part of an allocation.

Where a graph writes a view, PyTorch rebuilds that view from its base at the offset that it traced,
and does not guard on the offset. A layer that is compiled once then writes every layer's cache into
the first. We add the missing guard where one can be expressed, and otherwise refuse the call.
"""

import itertools
from collections.abc import Mapping

from torch import Tensor

from .checks import is_known
from .sizes import span
from .torch_internals import (
    example_value,
    guard_storage_offset,
    is_of_same_trace,
    share_storage,
    specialize,
    traced_inputs,
)


def _byte_range(x: Tensor) -> range:
    shape, strides = ([example_value(n) for n in sizes] for sizes in (x.shape, x.stride()))
    start = example_value(x.storage_offset())
    return range(start * x.itemsize, (start + span(shape, strides)) * x.itemsize)


def _interleave(a: Tensor, b: Tensor) -> bool:
    of_a, of_b = _byte_range(a), _byte_range(b)
    return a is not b and max(of_a.start, of_b.start) < min(of_a.stop, of_b.stop)


def _is_whole_of(x: Tensor, other: Tensor) -> bool:
    """Whether it is that tensor, or an alias such as `detach` gives."""
    if x is other:
        return True
    ours, theirs = (
        (t.dim(), t.itemsize, t.storage_offset(), *t.shape, *t.stride()) for t in (x, other)
    )
    return all(is_known(a == b) for a, b in zip(ours, theirs, strict=False))


def _can_be_written(x: Tensor, mutated: list[Tensor], inputs: list[Tensor]) -> bool:
    """Adds a guard where that makes it so."""
    sharing = [other for other in inputs if share_storage(x, other)]
    if any(_interleave(*pair) for pair in itertools.combinations(sharing, 2)):
        return False
    if any(_is_whole_of(x, other) for other in sharing):
        return True
    # Any view was made inside the compiled code. A latent cache's V starts where K does, and is
    # never written.
    given = [other for other in mutated if any(other is each for each in sharing)]
    if any(_byte_range(other).start == _byte_range(x).start for other in given):
        return True
    if any(_byte_range(other).start for other in sharing):
        return False
    for other in sharing:
        guard_storage_offset(other)
    return specialize(x.storage_offset())


def check_written_views(op: str, mutated: Mapping[str, Tensor]) -> None:
    """Takes the fake tensors that an op writes, by name."""
    inputs = traced_inputs() if mutated else []
    for name, x in mutated.items():
        if not inputs or not is_of_same_trace(x, inputs[0]):
            continue
        if not _can_be_written(x, list(mutated.values()), inputs):
            advice = "Pass the compiled code one tensor, and give the op that tensor as it is"
            if name.endswith("cache"):
                advice += ": append_kv_joined takes K and V together"
            raise ValueError(
                f"{op}: {name} is a view that shares its allocation with another traced view, so "
                f"torch.compile could write to the wrong place. {advice}."
            )
