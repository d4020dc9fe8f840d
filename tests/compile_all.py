"""Inspects a set of calls that reaches every kernel, for one architecture.

Run as `python -m tests.compile_all sm_90`: Triton cannot both compile and interpret in one
process. Prints one JSON record for each kernel. `--quick` builds the memory kernels in one size.
"""

import functools
import json
import sys

import torch

from sdm_ops import BlockLayout, blocksparse_dsd
from sdm_ops.inspection import CALLS, CARDS, record


def rarer_kernels():
    """What only the memory layer launches, and a layout with one full row."""
    empty = functools.partial(torch.empty, dtype=torch.bfloat16, device="meta")
    torch.ops.sdm._memory_project(empty(64, 2048), [empty(1024, 2048)] * 2, [empty(1024)] * 2)
    torch.ops.sdm._memory_reset(empty(1, 2, 64, 64), empty(1, dtype=torch.int32), empty(2, 64, 64))
    mask = torch.eye(128, dtype=torch.bool)[None].index_fill(1, torch.tensor(0), True)
    layout = BlockLayout(mask, 16).to("meta")
    blocksparse_dsd(empty(1, layout.nnz, 16, 16), empty(1, 1, 2048, 2048), layout)


def cases(quick):
    # The flagship's sizes, and then the widest float32 variant and an unaligned one.
    sizes = (
        (torch.bfloat16, 64, 1024, 256**2),
        (torch.float32, 256, 128, 256**2),
        (torch.float16, 8, 35, 32**2),
    )
    for dtype, W, D, S in sizes[:1] if quick else sizes:
        shape = dict(H=1, S=S, D=D, W=W, R=W, dtype=dtype)
        yield "product_key_topk", dict(columns=int(S**0.5), k=W, dtype=dtype)
        yield from (("memory_scan", dict(shape, T=2100, packed=p)) for p in (False, True))
        yield "memory_step", dict(shape, B=1, T=2100)
        yield "memory_step", shape
        yield "memory_step", dict(shape, T=4, commit=True)
    yield "paged_attention", dict(B=1, fp8=True)
    yield "paged_attention", dict(B=1, D=512)
    yield "paged_attention_out", dict(B=1, queries=17, dtype=torch.float16)
    yield "paged_attention", dict(B=1, Hq=128, Hkv=1, D=576, Dv=512, latent=True)
    yield "paged_attention", dict(B=1, Hq=16, Hkv=1, D=576, Dv=512)
    yield "append_kv", dict(fp8=True)
    yield "merge_attention", {}
    yield "fp8_gemm", dict(M=3)
    yield "fp8_gemm_grouped", dict(row_groups=True)
    for op in ("quantize", "gemm", "gemm_grouped", "gemm_masked", "wgrad", "linear"):
        yield f"fp8_{op}", {}
    yield "blocksparse_sdd", dict(block=128, dtype=torch.float32)
    yield "blocksparse_dsd", dict(block=128, dtype=torch.float32)
    yield "blocksparse_dds", dict(block=128, dtype=torch.float32)
    yield "blocksparse_softmax", {}


def main(arch, quick):
    card = CARDS[arch]
    calls = [(op, functools.partial(CALLS[op], **options)) for op, options in cases(quick)]
    assert {op for op, _ in calls} == set(CALLS)
    for op, call in [*calls, ("other", rarer_kernels)]:
        for kernel in record(card, call) if card.capability >= 89 or "fp8" not in op else ():
            facts = dict(vars(kernel), op=op)
            if kernel.language == "Triton" or op == "fp8_gemm":
                facts["matrix"] = sorted({p.instruction for p in kernel.find_products()})
            print(json.dumps(facts, default=lambda value: None))


if __name__ == "__main__":
    main(sys.argv[1], "--quick" in sys.argv)
