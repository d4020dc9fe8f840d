"""Checks that two gloo processes give what one gives. test_distributed.py runs it on each rank.

Run as `python -m tests.two_ranks RANK DIRECTORY`. It writes each check's outcome to a file there.
"""

import copy
import datetime
import faulthandler
import functools
import itertools
import json
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import sdm_ops
from sdm_ops import FP8Linear, MemoryConfig, SparseDeltaMemory
from sdm_ops.distributed import MemoryParallel
from sdm_ops.tools.examples import EXAMPLES, Draw

from .attention.oracle import make_batch
from .compare import assert_close, assert_same_bits
from .conftest import kernels_for
from .contracts import CONTRACTS
from .gemm.oracle import make_operand
from .integrations.test_experts import experts_of, layer_inputs, pair
from .processes import pause_before_exit

CHECKS = {}
CONFIG = MemoryConfig(12, 3, 25, 4, 3, output_gate=True, normalize_readings=True)


def check(function):
    CHECKS[function.__name__] = function
    return function


@functools.cache
def mesh(*shape):
    return init_device_mesh("cpu", shape or (2,))


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def new_layer(seed=0):
    torch.manual_seed(seed)
    return SparseDeltaMemory(CONFIG).double()


def train(model, optimizer, steps, split):
    """Each rank takes half of the batch, if it is `split`."""
    for step in steps:
        x = torch.randn(4, 9, 12, generator=torch.Generator().manual_seed(step)).double()
        x = x.chunk(2)[dist.get_rank()] if split else x
        (model(x) - x.roll(1, 1)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def with_optimizer(model):
    return model, torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)


def assert_trained_as_one_process(layer, steps):
    train(*with_optimizer(alone := new_layer()), range(steps), split=False)
    start = new_layer().state_dict()
    for name, expected in alone.state_dict().items():
        assert not torch.equal(expected, start[name]), name
        assert_close(whole(layer.state_dict()[name]), expected, name=name)


@check
def ddp(directory):
    train(*with_optimizer(DistributedDataParallel(layer := new_layer())), range(3), split=True)
    assert_trained_as_one_process(layer, 3)


@check
def fsdp_with_a_checkpoint(directory):
    def state_of(pair):
        return dict(zip(("model", "optimizer"), get_state_dict(*pair), strict=True))

    first = with_optimizer(fully_shard(new_layer(), mesh=mesh()))
    train(*first, range(2), split=True)
    dcp.save(state_of(first), checkpoint_id=directory / "checkpoint")

    with torch.device("meta"):
        layer = fully_shard(new_layer(), mesh=mesh())
    layer.to_empty(device="cpu").reset_parameters()
    assert all(whole(p).isfinite().all() for p in layer.parameters())
    state = state_of(second := with_optimizer(layer))
    dcp.load(state, checkpoint_id=directory / "checkpoint")
    set_state_dict(*second, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    train(*second, [2], split=True)
    assert_trained_as_one_process(layer, 3)

    dcp_to_torch_save(directory / "checkpoint", path := directory / f"{dist.get_rank()}.pt")
    (plain := new_layer(seed=1)).load_state_dict(torch.load(path)["model"], strict=True)
    assert_trained_as_one_process(plain, 2)


@check
def serving_under_fsdp(directory):
    layer, x = fully_shard(new_layer(), mesh=mesh()), torch.randn(2, 5, 12).double()
    for method in ("new_pool", "reset_rows", "step"):
        register_fsdp_forward_method(layer, method)
    pool, rows = layer.new_pool(2), torch.tensor([1, 0])
    for _ in range(2):
        assert_close(layer.step(x, pool, rows), new_layer()(x))
        layer.reset_rows(pool, rows)


def spread(arguments, dims, over):
    """Splits the tensors in `dims` on the mesh's last axis, and replicates the others."""

    def place(name, x):
        last = Shard(dims[name] % x.dim()) if name in dims else Replicate()
        local = x.detach().chunk(2, last.dim)[dist.get_rank()] if name in dims else x.detach()
        placements = [Replicate()] * (over.ndim - 1) + [last]
        sizes = dict(shape=x.shape, stride=x.contiguous().stride())
        result = DTensor.from_local(local.contiguous().clone(), over, placements, **sizes)
        return result.requires_grad_(x.requires_grad)

    return {n: place(n, x) if torch.is_tensor(x) else x for n, x in arguments.items()}


def outcome(op, arguments):
    """The results, and then the gradients."""
    results = op(**arguments)
    results = [] if results is None else [results] if torch.is_tensor(results) else list(results)
    leaves = [x for x in arguments.values() if getattr(x, "requires_grad", False)]
    roots = [y for y in results if y.requires_grad]
    gradients = torch.autograd.grad(roots, leaves, [y.detach() for y in roots]) if roots else ()
    return [*results, *gradients]


def assert_splits(name, arguments, dims, differentiable=(), over=None, quiet=True, wrap=None):
    arguments = {n: x.requires_grad_() if n in differentiable else x for n, x in arguments.items()}
    op, shared = getattr(sdm_ops, name), spread(arguments, dims, over or mesh())
    with CommDebugMode() as traffic:
        got = outcome(op, shared) if wrap is None else None
    got = got if wrap is None else outcome(wrap(op), shared)
    assert (traffic.get_total_counts() == 0) == quiet
    if got and quiet:
        assert got[0].placements[-1].is_shard()
    expected = outcome(op, arguments)
    pairs = [*zip(got, expected, strict=True), *((shared[n], arguments[n]) for n in dims)]
    for x, y in pairs:
        x = whole(x.view(torch.uint8)).view(y.dtype) if y.itemsize == 1 else whole(x)
        assert_close(x, y, y.dtype if y.dtype in (torch.bfloat16, torch.half) else torch.float32)


TOKENS = dict.fromkeys(("k_idx", "k", "v", "beta", "g", "q_idx", "q"), 2)
HEADS = dict(q=1, k_cache=2, v_cache=2)
BY_HEAD = {
    "topk": dict(scores=1),  # three heads, so the pieces are uneven
    "scan": dict(bank=0, **TOKENS),
    "packed scan": dict(bank=0, **TOKENS),
    "decode": dict(pool=1, **TOKENS),
    "ragged prefill": dict(pool=1, **TOKENS),
    "drafts": dict(pool=1, **TOKENS),
    "write": dict(pool=1, k_idx=2, k=2, v=2, beta=2, g=2),
    "conv": dict(x=2, weight=0, bias=0),
    "conv prefill": dict(pool=2, x=2, weight=0, bias=0),
    "attention": HEADS,
    "ragged attention": dict(HEADS, sinks=0, k_scale=0),
    "attention out": dict(HEADS, out=1, lse=1),
    "append": dict(k_cache=2, v_cache=2, k=1, v=1),
    "append joined": dict(kv_cache=3, k=1, v=1),
    "chosen keys": dict(q=1, k_cache=2, v_cache=2),
    "self-attention": dict(q=2, k=2, v=2, sinks=0),
    "packed self-attention": dict(q=2, k=2, v=2),
    "merge": dict(outs=2, lses=2),
    "quantize": dict(x=0),
}


def assert_row_splits(row, dims=None, **options):
    contract = CONTRACTS[row]
    arguments = contract.arguments(4, 1)
    assert_splits(contract.op, arguments, dims or BY_HEAD[row], contract.differentiable, **options)


for _row in BY_HEAD:
    CHECKS[f"split {_row}"] = lambda directory, row=_row: assert_row_splits(row)


@check
def split_by_column(directory):
    for row in ("scan", "packed scan"):
        assert_row_splits(row, dict(bank=-1, v=3))
    for row in ("decode", "ragged prefill", "write"):
        assert_row_splits(row, dict(pool=3, v=3))


@check
def split_gated_delta_rule(directory):
    def split(op, dims, **sizes):
        arguments = EXAMPLES[op].make(Draw("cpu"), B=2, T=9, dtype=torch.float32, **sizes)
        arguments |= dict(return_state=True) if "state" in arguments else {}
        assert_splits(op, arguments, dims, EXAMPLES[op].differentiable)

    heads, tokens = dict(Hk=2, Hv=4, K=16, V=32), ("q", "k", "v", "g", "beta")
    split("gated_delta_scan", dict.fromkeys(tokens, 2) | dict(state=1), **heads)
    split("gated_delta_scan", dict.fromkeys([*tokens, "state"], 0), **heads)
    split("gated_delta_step", dict.fromkeys(tokens, 2) | dict(pool=1), **heads)
    split("causal_conv1d", dict(x=0), C=6)
    with pytest.raises(Exception, match="q to be a multiple of 2"):  # a group would be cut
        split("gated_delta_scan", dict.fromkeys(tokens, 2), **heads | dict(Hk=3, Hv=6))


@check
def split_by_batch(directory):
    assert_row_splits("self-attention", dict(q=0, k=0, v=0))
    assert_row_splits("topk", dict(scores=0))
    assert_row_splits("scan", by_batch := dict.fromkeys(TOKENS, 0))  # three rows: uneven pieces
    arguments, contract = CONTRACTS["scan"].arguments(4, 1), CONTRACTS["scan"]
    arguments["bank"] = torch.randn(3, 2, 50, 16, generator=torch.Generator().manual_seed(0))
    assert_splits("memory_scan", arguments, dict(by_batch, bank=0), contract.differentiable)


@check
def split_kernels_keep_their_own_scales(directory):
    """The references keep nothing for the backward, so this runs the kernels, emulated."""
    arguments, contract = CONTRACTS["scan"].arguments(4, 1), CONTRACTS["scan"]
    arguments["v"][..., 8:] *= 8
    with kernels_for():
        assert_splits("memory_scan", arguments, dict(bank=-1, v=3), contract.differentiable)


def assert_parallel_layer_trains(config, wrap=lambda layer: layer, packed=False, **style):
    torch.manual_seed(0)
    alone = SparseDeltaMemory(config).double()
    layer = parallelize_module(copy.deepcopy(alone), mesh(), MemoryParallel(**style))
    alone.track_statistics = layer.track_statistics = True
    x, dy = torch.randn(2, 1 if packed else 2, 8, 12).double()

    def run(model, parameters, x, dy):
        if packed:
            y = model(x.requires_grad_(), torch.tensor([0, 3, 7]))
        else:
            _, bank = model(x.requires_grad_(), return_bank=True)
            y = model(x, bank=bank)
        return y, *torch.autograd.grad(y, [x, *parameters], dy)

    def own(t):
        return t.detach().chunk(2, 1)[dist.get_rank()] if style else t.detach()

    got = run(wrap(layer), layer.parameters(), own(x), own(dy))
    y, dx, *others = run(alone, alone.parameters(), x, dy)
    got += (*layer.buffers(), *layer.statistics)
    for a, b in zip(
        got, (own(y), own(dx), *others, *alone.buffers(), *alone.statistics), strict=True
    ):
        assert_close(whole(a), b, torch.float32, floor=1e-6)
    return layer


@check
def tensor_parallel_memory(directory):
    layer = assert_parallel_layer_trains(CONFIG)
    assert layer.memory.to_local().shape == (75, 2)
    assert layer.state_dict().keys() == new_layer().state_dict().keys()
    assert_parallel_layer_trains(CONFIG, input_layouts=Shard(1), output_layouts=Shard(1))
    other = MemoryConfig(12, 2, 25, 4, 3, query_batchnorm=True, backprop_on_memory=False)
    for packed in (False, True):
        assert_parallel_layer_trains(other, packed=packed)
    traced = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")
    assert_parallel_layer_trains(CONFIG, traced, packed=True)


@check
def tensor_parallel_memory_under_fsdp(directory):
    both = init_device_mesh("cpu", (1, 2), mesh_dim_names=("data", "tensor"))
    layer = parallelize_module(new_layer(), both["tensor"], MemoryParallel())
    train(*with_optimizer(fully_shard(layer, mesh=both["data"])), range(2), split=False)
    assert_trained_as_one_process(layer, 2)


@check
def split_in_other_settings(directory):
    assert_row_splits("scan", dict(bank=0))  # whole tokens are cut where they are
    assert_row_splits("scan", dict(bank=0, v=1), quiet=False)  # others are moved
    assert_row_splits("decode", over=mesh(1, 2))
    # DTensor's cache must tell these calls apart.
    for mode, return_bank in itertools.product((torch.no_grad, torch.inference_mode), (0, 1)):
        arguments = CONTRACTS["scan"].arguments(2, 1) | dict(return_bank=bool(return_bank))
        with mode():
            assert_splits("memory_scan", arguments, BY_HEAD["scan"])


@check
def split_and_compiled(directory):
    compiled = functools.partial(torch.compile, fullgraph=True)
    for row in ("scan", "decode"):
        assert_row_splits(row, wrap=compiled)


@check
def split_latent_attention(directory):
    arguments, _ = make_batch([20, 3], heads=(4, 1), sizes=(24, 16), layout="latent")
    assert_splits("paged_attention", arguments, dict(q=1))


def operands(a, b, block_rows=128):
    tensors = *make_operand(*a), *make_operand(*b, block_rows=block_rows, seed=1)
    return dict(zip(("a", "a_scale", "b", "b_scale"), tensors, strict=True))


@check
def split_rotary_embedding(directory):
    arguments = EXAMPLES["append_kv_rotary"].make(
        Draw("cpu"), tokens=5, Hq=4, Hkv=2, D=16, angles=8
    )
    assert_splits("append_kv_rotary", arguments, dict(k_cache=2, v_cache=2, q=1, k=1, v=1))


@check
def split_products(directory):
    dims, counts = dict(b=-2, b_scale=-2), torch.tensor([5, 5])
    dense, grouped = operands((5, 144), (256, 144)), operands((5, 144), (2, 256, 144))
    assert_splits("fp8_gemm", dense | dict(bias=torch.arange(256.0)), dict(dims, bias=0))
    assert_splits("fp8_gemm_grouped", grouped | dict(offsets=torch.tensor([2, 5])), dims)
    masked = operands((2, 5, 144), (2, 256, 144)) | dict(counts=counts)
    assert_splits("fp8_gemm_masked", masked, dims)
    assert_splits("fp8_gemm_out", dense | dict(out=torch.ones(5, 256)), dict(dims, out=1))
    assert_splits(
        "fp8_gemm_masked_out", masked | dict(out=torch.ones(2, 5, 256)), dict(dims, out=2)
    )
    outer = operands((5, 144), (256, 144), block_rows=1) | dict(out=torch.ones(5, 256))
    assert_splits("fp8_wgrad", outer, dict(dims, out=1))


@check
def tensor_parallel_fp8_layers(directory):
    for frozen in (False, True):
        torch.manual_seed(0)
        alone = torch.nn.Sequential(FP8Linear(32, 256), torch.nn.ReLU(), FP8Linear(256, 32))
        alone.double().requires_grad_(not frozen)
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        model = parallelize_module(copy.deepcopy(alone), mesh(), plan).requires_grad_(not frozen)
        x, dy = torch.randn(2, 3, 5, 32).double()
        x.requires_grad_()

        def run(model, x=x, dy=dy):
            y = model(x)
            leaves = [x, *(p for p in model.parameters() if p.requires_grad)]
            return y, *torch.autograd.grad(y, leaves, dy)

        for got, expected in zip(run(model), run(alone), strict=True):
            assert_close(whole(got), expected)

    weight = sdm_ops.fp8_quantize(alone[0].weight, 128)
    pieces = (distribute_tensor(t, mesh(), [Shard(0)], src_data_rank=None) for t in weight)
    y = FP8Linear.from_quantized(*pieces)(distribute_tensor(x.detach(), mesh(), [Replicate()]))
    assert_close(whole(y), FP8Linear.from_quantized(*weight)(x))


@check
@torch.no_grad()
def sharded_experts_serve_their_current_weights(directory):
    experts, given = experts_of(pair("qwen3_moe", "cpu")[1]), layer_inputs("cpu")
    expected = experts(*given)
    fully_shard(experts, mesh=mesh(), reshard_after_forward=True)
    for factor in (1, 2, 4, 8):
        assert_same_bits(experts(*given), factor * expected)
        experts.down_proj.mul_(2)


@check
def splits_that_would_be_wrong_are_refused(directory):
    def refused(cause, name, arguments, dims):
        with pytest.raises((RuntimeError, ValueError), match=cause):
            getattr(sdm_ops, name)(**spread(arguments, dims, mesh()))

    step = CONTRACTS["decode"].arguments(4, 1)
    refused("expected pool placed as", "memory_step", step, dict(pool=2))
    batch, _ = make_batch([20], heads=(6, 3))
    refused("k_cache to be a multiple of 2", "paged_attention", batch, HEADS)
    refused("expected v_cache placed", "paged_attention", make_batch([20])[0], dict(k_cache=2))
    uneven = operands((5, 32), (384, 32))
    refused("b to be a multiple of 256", "fp8_gemm", uneven, dict(b=0, b_scale=0))
    # A whole pool is updated whole on every rank, and not in a cut copy.
    assert_splits("memory_step", step, TOKENS, quiet=False)


def main(rank, directory):
    torch.set_num_threads(1)
    patience = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{directory}/store", patience, world_size=2, rank=rank)
    faults = {}
    faulthandler.dump_traceback_later(300, exit=True)  # says where a rank hangs
    for name, function in CHECKS.items():
        try:
            function(directory)
            faults[name] = ""
        except (Exception, pytest.fail.Exception):
            faults[name] = traceback.format_exc()
    (directory / f"{rank}.json").write_text(json.dumps(faults))
    dist.destroy_process_group()
    pause_before_exit()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
