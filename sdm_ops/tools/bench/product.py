"""The cases for `fp8_gemm` at the middling sizes of a chunked prefill."""

from functools import partial

from .case import Case
from .gemm import dense

PEER = None
BASELINES = ("cuBLAS FP8", "cuBLAS bf16")
COLUMNS = ("us", "ceiling_share", "error")
_SHAPES = (256, 4096, 4096), (512, 4096, 14336), (1024, 6144, 4096), (2048, 2048, 2048)
CASES = {f"M{M} N{N} K{K}": Case(partial(dense, M, N, K)) for M, N, K in _SHAPES}
