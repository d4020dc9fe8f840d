"""The cases for `fp8_gemm` on shapes that the choice of tiles was not fitted to."""

from functools import partial

from .case import Case
from .gemm import dense

PEER = None
BASELINES = ("cuBLAS FP8", "cuBLAS bf16")
COLUMNS = ("us", "ceiling_share", "error")
_DECODE = (8, 6144, 4096), (24, 4096, 14336), (48, 28672, 4096), (100, 5120, 5120)
_CHUNKED_PREFILL = (256, 4096, 4096), (512, 4096, 14336), (1024, 6144, 4096), (2048, 2048, 2048)
_SHAPES = *_DECODE, *_CHUNKED_PREFILL
CASES = {f"M{M} N{N} K{K}": Case(partial(dense, M, N, K)) for M, N, K in _SHAPES}
