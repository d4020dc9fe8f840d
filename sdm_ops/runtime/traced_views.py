"""Warns of writes that `torch.compile` would send to the wrong place.

Where a graph writes one of several views of an allocation, PyTorch rebuilds the views from their
base, at the offsets of the call that it traced. It does not guard on those, so a layer that is
compiled once writes every layer's cache into the first. PyTorch's own in-place ops suffer the same.
"""

import itertools
import warnings
from collections.abc import Mapping

from torch import Tensor

from .sizes import span
from .torch_internals import example_value, share_storage, traced_inputs


def _byte_range(x: Tensor) -> range:
    shape, strides = ([example_value(n) for n in sizes] for sizes in (x.shape, x.stride()))
    start = example_value(x.storage_offset())
    return range(start * x.itemsize, (start + span(shape, strides)) * x.itemsize)


def _interleave(a: Tensor, b: Tensor) -> bool:
    of_a, of_b = _byte_range(a), _byte_range(b)
    return a is not b and max(of_a.start, of_b.start) < min(of_a.stop, of_b.stop)


def _is_unsafe(x: Tensor, mutated: list[Tensor]) -> bool:
    inputs = [other for other in traced_inputs() if share_storage(x, other)]
    if any(_interleave(*pair) for pair in itertools.combinations(inputs, 2)):
        return True
    # A view that is made inside, and starts where the other one does, is MLA's unwritten V.
    made_inside = inputs and not any(x is other for other in inputs)
    starts = {_byte_range(other).start for other in mutated if share_storage(x, other)}
    return bool(made_inside) and len(starts) > 1


def warn_of_shared_allocation(op: str, mutated: Mapping[str, Tensor]) -> None:
    """Takes an op's fake tensors, by name."""
    for name, x in mutated.items():
        if _is_unsafe(x, list(mutated.values())):
            advice = "Pass the compiled code one tensor, and give the op that tensor as it is"
            if name.endswith("cache"):
                advice += ": append_kv_joined takes K and V together"
            warnings.warn(
                f"{op}: {name} shares its allocation with another traced view. If torch.compile "
                f"reuses this graph for views at other offsets, such as the next layer's, it will "
                f"write to the wrong place. {advice}.",
                stacklevel=2,
            )
            return
