"""Makes a small call of every op on a GPU, for compute-sanitizer to watch."""

import torch

import sdm_ops
from sdm_ops.gemm import tiles

from .attention.oracle import make_batch
from .conftest import kernels_for
from .contracts import CONTRACTS
from .gemm.test_products import check_dense, forced
from .memory.oracle import make_tokens
from .test_contract import effects, make


def main():
    for name, contract in CONTRACTS.items():
        effects(contract, make(contract, "cuda"))
        torch.cuda.synchronize()
        print(name, flush=True)
    for shape in (dict(fp8=True), dict(heads=(128, 1), sizes=(576, 512), layout="latent")):
        sdm_ops.paged_attention(**make_batch([300, 0, 9], **shape, device="cuda")[0])
    for shape in (tiles.Tile(16, 64, split_k=2), tiles.Tile(128, 256, multicast=2)):
        with kernels_for() as backend, forced(backend, shape):
            check_dense("cuda", 130, 272, 528)
    hot = {name: t.cuda() for name, t in make_tokens(1, 600, 1, 2048, 8, 4, 4, skew=30).items()}
    bank = torch.randn(1, 2048, 8, device="cuda", requires_grad=True)
    sdm_ops.memory_scan(bank, **hot)[0].sum().backward()
    for T in (5, 400):  # drafts that meet, and then more entries than the sort can stage
        x = {name: t.cuda() for name, t in make_tokens(1, T, 1, 4096, 8, 32, 64, skew=3).items()}
        rows, pool = x["k_idx"].new_zeros(1), torch.randn(1, 1, 4096, 8, device="cuda")
        sdm_ops.memory_step(pool, rows, **x, commit=rows + 2)
    torch.cuda.synchronize()
    print("done")


if __name__ == "__main__":
    main()
