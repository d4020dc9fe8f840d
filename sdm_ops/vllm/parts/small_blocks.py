"""FP8 linear layers whose stored scales do not lie on the kernels' grid of 128 x 128.

That happens in two ways. `use_fp8_linear` repeats its scales for smaller blocks where a size is no
multiple of 128. And vLLM joins matrices, such as gate and up, that were quantised apart. The scales
are loaded here for every 16 rows, and each joined matrix is multiplied on its own if it must be.
"""

import itertools
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.layers.quantization.utils import fp8_utils
from vllm.model_executor.parameter import BlockQuantScaleParameter

from ...gemm.inputs import BLOCK, ROW_MULTIPLE
from ...gemm.linear_ops import _quantize_fp8_gemm
from ...runtime.sizes import ceil_div
from ..release import QUANTIZATION


@register_weight_loader_v2_supported_method
class SmallBlockLinearMethod(LinearMethodBase):
    def __init__(self, side: int) -> None:
        self.side = side  # of the checkpoint's blocks
        self.steps = BLOCK // ROW_MULTIPLE, BLOCK // side  # among the scales, to the next block
        self.parts: list[tuple[int, int]] = []  # the rows of each product

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        K, widths, load = (
            input_size_per_partition,
            output_partition_sizes,
            attributes["weight_loader"],
        )

        def load_scales(parameter: Any, scales: Tensor, *others: Any, **options: Any) -> Any:
            repeated = scales.repeat_interleave(self.side // ROW_MULTIPLE, 0)
            return load(
                parameter, repeated[: ceil_div(output_size, ROW_MULTIPLE)], *others, **options
            )

        layer.weight_block_size = block = [ROW_MULTIPLE, self.side]
        fp8_utils.validate_fp8_block_shape(layer, input_size, output_size, K, widths, block)
        layer.weight = fp8_utils.create_fp8_weight_parameter(sum(widths), K, load)
        layer.weight_scale_inv = fp8_utils.create_fp8_scale_parameter(
            BlockQuantScaleParameter, widths, K, block, load_scales
        )
        self.edges = [0, *itertools.accumulate(widths)]

    def _scales(self, layer: Any, first: int, end: int) -> Tensor:
        return layer.weight_scale_inv[first // ROW_MULTIPLE : ceil_div(end, ROW_MULTIPLE)]

    def _fits_the_grid(self, scales: Tensor) -> bool:
        rows, columns = (
            torch.arange(size, device=scales.device) // step * step
            for size, step in zip(scales.shape, self.steps, strict=True)
        )
        return torch.equal(scales, scales[rows][:, columns])

    def process_weights_after_loading(self, layer: Any) -> None:
        for parts in ([(0, self.edges[-1])], list(itertools.pairwise(self.edges))):
            if all(self._fits_the_grid(self._scales(layer, *part)) for part in parts):
                self.parts = parts
                return
        raise ValueError(
            f"{QUANTIZATION}: expected one scale for each 128 x 128 values of {layer.prefix} on "
            f"this rank, got different scales for its blocks of {self.side} x {self.side}"
        )

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        results = []
        for first, end in self.parts:
            scales = self._scales(layer, first, end)[:: self.steps[0], :: self.steps[1]]
            own_bias = None if bias is None else bias[first:end]
            results.append(_quantize_fp8_gemm(x, layer.weight[first:end], scales, own_bias))
        return results[0] if len(results) == 1 else torch.cat(results, -1)
