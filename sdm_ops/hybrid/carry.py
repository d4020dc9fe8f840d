"""What one mixer carries from a training step to the next, through documents longer than a step."""

from torch import Tensor


class Carry:
    """A mixer reads `before`, and sets `after`. `before` never changes, so a layer can run again.

    This is no tuple or dataclass, since FSDP would pass a layer a copy of one.
    """

    def __init__(self, before: tuple[Tensor, ...], lengths: Tensor, longest: int) -> None:
        self.before = before  # empty at the first step
        self.lengths = lengths  # [B]: the earlier tokens of each row's document
        self.longest = longest  # of those
        self.after: tuple[Tensor, ...] = ()

    def continued(self, earlier: Tensor, initial: Tensor | float) -> Tensor:
        """`earlier [B, ...]`, with `initial` for the rows that start a document."""
        return earlier.where(self.lengths.view(-1, *[1] * (earlier.dim() - 1)) > 0, initial)

    def keep(self, *tensors: Tensor) -> None:
        self.after = tuple(x.detach() for x in tensors)
