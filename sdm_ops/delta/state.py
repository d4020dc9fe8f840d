"""What a gated delta net keeps of the past."""

from typing import NamedTuple

from torch import Tensor


class DeltaState(NamedTuple):
    """A `GatedDeltaNet`'s states for `N` sequences. For serving it is a pool of `N` rows.

    Attributes:
        matrices: `[N, Hv, K, V]`: the rule's states.
        inputs: `[N, width - 1, C]`: the convolution's last inputs.

    Example:
        >>> [list(x.shape) for x in GatedDeltaNet(64, 1, 2, 16, 32).new_pool(5)]
        [[5, 2, 16, 32], [5, 3, 96]]
    """

    matrices: Tensor
    inputs: Tensor
