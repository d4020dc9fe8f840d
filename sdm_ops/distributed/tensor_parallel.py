"""`MemoryParallel`: a tensor-parallel plan for the memory layer."""

import functools
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ParallelStyle

from ..memory.inputs import Tokens
from ..memory.layer import SparseDeltaMemory
from ..memory.statistics import MemoryStatistics

# The dimension along which each of these is split. All else is whole on every rank.
_SPLIT = {
    "memory": 1,
    "Wv_write.weight": 0,
    "Wv_write.bias": 0,
    "Wog.weight": 0,
    "Wog.bias": 0,
    "Wo.weight": 1,
}


def _placed(x: Any, placement: Placement) -> Tensor:
    return x.redistribute(placements=[placement])


def _gather_result(_module: nn.Module, _inputs: Any, result: Tensor) -> Tensor:
    return _placed(result, Replicate())


class _SplitByColumns(SparseDeltaMemory):
    """Goes between `SparseDeltaMemory` and any subclass of it."""

    _style: "MemoryParallel"
    _mesh: DeviceMesh
    statistics: Any

    def _as_dtensor(self, x: Tensor | None, placement: Placement) -> Any:
        if x is None or isinstance(x, DTensor):
            return x
        return DTensor.from_local(x, self._mesh, [placement], run_check=False)

    def forward(
        self,
        x: Tensor,
        cu_seqlens: Tensor | None = None,
        bank: Tensor | None = None,
        return_bank: bool = False,
        on_tokens: Any = None,
    ) -> Any:
        if on_tokens is not None:
            raise ValueError("MemoryParallel: a split layer fills no cache. Pass use_cache=False.")
        style, whole = self._style, Replicate()
        x = _placed(self._as_dtensor(x, style.input_layouts), whole)
        given = self._as_dtensor(cu_seqlens, whole), self._as_dtensor(bank, whole), return_bank
        result = super().forward(x, *given)
        if self.statistics and isinstance(self.statistics.beta, DTensor):
            self.statistics = MemoryStatistics(*[t.to_local() for t in self.statistics])
        y: Any = _placed(result[0] if return_bank else result, style.output_layouts)
        y = y.to_local() if style.use_local_output else y
        return (y, result[1]) if return_bank else y

    def _project(self, *arguments: Any, **options: Any) -> tuple[Tokens[Tensor], Tensor | None]:
        tokens, gate = super()._project(*arguments, **options)
        return tokens._replace(v=_placed(tokens.v, Shard(3))), gate

    def _join_heads(self, y: Tensor) -> Tensor:
        joined = super()._join_heads(_placed(y, Replicate()))
        return _placed(joined, Shard(2))


@functools.cache
def _parallel_class(layer_class: type) -> type:
    subclasses = () if layer_class is SparseDeltaMemory else (layer_class,)
    return type(f"Parallel{layer_class.__name__}", (*subclasses, _SplitByColumns), {})


class MemoryParallel(ParallelStyle):
    """For `parallelize_module`: splits a `SparseDeltaMemory`'s bank along `D`, for training.

    The value, gate and output projections are split too. Every rank selects the same slots. A
    returned bank is a DTensor, which the next call takes as it is.

    Args:
        input_layouts: How a plain `x` is placed: whole by default, or `Shard(1)` for sequence
            parallelism.
        output_layouts: The same for the result.
        use_local_output: Whether the result is a plain tensor.

    Raises:
        TypeError: When it is applied to any other module.

    Example:
        >>> parallelize_module(block, mesh, {"memory": MemoryParallel()})  # doctest: +SKIP
    """

    def __init__(
        self,
        *,
        input_layouts: Placement | None = None,
        output_layouts: Placement | None = None,
        use_local_output: bool = True,
    ) -> None:
        super().__init__()
        self.input_layouts = input_layouts or Replicate()
        self.output_layouts = output_layouts or Replicate()
        self.use_local_output = use_local_output

    def _apply(self, module: Any, device_mesh: DeviceMesh) -> nn.Module:
        if not isinstance(module, SparseDeltaMemory):
            raise TypeError(f"MemoryParallel: expected a SparseDeltaMemory, got {type(module)}")
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            placement = Shard(_SPLIT[name]) if name in _SPLIT else Replicate()
            placed: Tensor = distribute_tensor(
                tensor.detach(), device_mesh, [placement], src_data_rank=self.src_data_rank
            )
            if isinstance(tensor, nn.Parameter):
                placed = nn.Parameter(placed, tensor.requires_grad)
            owner, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(owner), attribute, placed)
        # Its rows are split across the heads, and the bank's columns within each head.
        module.Wv_write.register_forward_hook(_gather_result)
        module.Wo.register_forward_hook(_gather_result)
        layer_class: type = type(module)
        module.__class__ = _parallel_class(layer_class)
        vars(module).update(_style=self, _mesh=device_mesh)
        return module
