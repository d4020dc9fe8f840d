"""The memory layer's configuration. Its field names are those of the published layer."""

import dataclasses
import math
from collections.abc import Sequence

from torch import nn

from .inputs import MAX_ENTRIES

# Those of torch.nn's activations that keep their input's shape and need no argument or parameter.
_UNSUITED = {"GLU", "MultiheadAttention", "PReLU", "Softmax2d", "Threshold"}
_ACTIVATIONS = {*nn.modules.activation.__all__, "Identity", "l2_normalize"} - _UNSUITED


@dataclasses.dataclass
class MemoryConfig:
    """The shape and options of a `SparseDeltaMemory`.

    Args:
        dim: The model's width. A slot holds `dim / num_heads` values.
        num_heads: Each head has a bank of its own.
        slots_per_head: A square, unless `product_key_factor_dims` is given.
        num_writes: The slots that a token writes in each head, up to 256.
        num_reads: The slots that it reads.
        product_key_factor_dims: The product key's factors, whose product is `slots_per_head`.
        read_act: Turns the selected scores into `q`: "l2_normalize", or the name of a `torch.nn`
            activation with no parameters.
        write_act: The same for `k`.
        read_act_scale: Multiplies the input of a softmax `read_act`.
        write_act_scale: The same for `write_act`.
        normalize_readings: Applies a layer norm to each head's output.
        norm_eps: That layer norm's epsilon.
        output_gate: Multiplies the output by `sigmoid(Wog(x))`.
        backprop_on_memory: Learns the initial bank, which is otherwise zero.
        query_batchnorm: Applies batch norm to the scores, over the live tokens.
        key_weighted_decay: Each write decays by `g * k` in place of `g`.
        A_init_range: The range of the initial decay rates, `exp(A_log)`.

    Raises:
        ValueError: For a field out of range, which the message names.

    Example:
        >>> MemoryConfig(dim=2048, num_heads=2, slots_per_head=65536).factors
        [256, 256]
    """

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
