"""Ordinary uses of PyTorch, on the ops and layers. test_contract.py has those that fit every op."""

import io
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import sdm_ops
from sdm_ops import BlockLayout, BlockSparseMatmul, FP8Linear, MemoryConfig, SparseDeltaMemory

from .compare import assert_close, assert_same_bits, relative_error
from .contracts import CONTRACTS
from .processes import pause_before_exit, python
from .test_contract import Caller, effects, make, tensors_of

BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch._dynamo.reset()


def frozen():
    return FP8Linear.from_quantized(*sdm_ops.fp8_quantize(torch.randn(64, 64) / 8, 128))


def memory(**options):
    return SparseDeltaMemory(MemoryConfig(64, 2, 64, 4, 4, **options))


class Sparse(nn.Module):
    def __init__(self):
        super().__init__()
        device = "cuda" if torch.cuda.is_available() else "cpu"
        self.matmul = BlockSparseMatmul(torch.ones(1, 4, 4).tril(), 16, "dds", device)
        self.values = nn.Parameter(torch.randn(1, 10, 16, 16) / 8)

    def forward(self, x):
        return self.matmul(x[None], self.values)[0]


LAYERS = {
    "FP8Linear": partial(FP8Linear, 64, 64),
    "frozen": frozen,
    "memory": memory,
    "memory with options": partial(
        memory, output_gate=True, normalize_readings=True, query_batchnorm=True
    ),
    "block-sparse": Sparse,
}


@pytest.fixture(params=LAYERS)
def model(request, device):
    """From `[1, T, 64]` to the same, after a layer whose parameters need gradients."""
    return nn.Sequential(nn.LayerNorm(64), LAYERS[request.param]()).to(device).eval()


def traced(function, **options):
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


def test_a_layer_compiles_under_a_default_device_and_outside_no_grad(model, device):
    x = torch.randn(1, 9, 64, device=device)
    expected = model(x)
    torch.set_default_device(device)
    try:
        got = traced(model)(x)
    finally:
        torch.set_default_device(None)
    assert_close(got, expected)


@pytest.mark.parametrize("ragged", [False, True])
def test_a_step_compiles_under_a_default_device(device, ragged):
    layer, x = memory().to(device), torch.randn(1, 3, 64, device=device)
    rows = torch.tensor([1, 0][: 1 + ragged], device=device)
    options = dict(cu_seqlens=rows.new_tensor([0, 1, 3]), max_seqlen=2) if ragged else {}
    expected = layer.step(x, layer.new_pool(2), rows, **options)
    with torch.device(device):
        got = traced(layer.step)(x, layer.new_pool(2), rows, **options)
    assert_close(got, expected)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.slow
def test_a_layer_takes_a_token_count_that_depends_on_data(model, device, training):
    model.train(training)

    def run(x, chosen):
        return model(x[:, chosen])

    x, compiled = torch.randn(1, 16, 64, device=device), traced(run, dynamic=True)
    for step in (3, 5, 1):
        chosen = torch.arange(16, device=device) % step == 0
        got, expected = compiled(x, chosen), run(x, chosen)
        assert_close(got, expected)
        assert_close(*(torch.autograd.grad(y.sum(), model[0].weight)[0] for y in (got, expected)))


@torch.no_grad()
def test_a_step_takes_a_request_count_that_depends_on_data(device):
    layer, x = memory().to(device), torch.randn(5, 1, 64, device=device)

    def run(x, pool, chosen):
        rows = chosen.nonzero()[:, 0]
        return layer.step(x[rows], pool, rows)

    chosen = torch.arange(5, device=device) % 2 == 0
    assert_close(traced(run)(x, layer.new_pool(5), chosen), run(x, layer.new_pool(5), chosen))


@pytest.mark.parametrize("strict", [False, True])
def test_a_layer_exports_with_an_unbounded_length(model, device, strict):
    example, x = (torch.randn(1, T, 64, device=device) for T in (9, 200))
    dims = ({1: torch.export.Dim("length")},)
    program = torch.export.export(model, (example,), dynamic_shapes=dims, strict=strict)
    assert_close(program.module()(x), model(x))


def test_a_layer_has_the_same_gradients_under_torch_func(model, device):
    xs, parameters = torch.randn(2, 1, 9, 64, device=device), dict(model.named_parameters())
    trained = {name: p for name, p in parameters.items() if p.requires_grad}

    def loss(values, x):
        return torch.func.functional_call(model, values, x).square().sum()

    per_sample = torch.func.vmap(torch.func.grad(loss), (None, 0))(trained, xs)
    for i, x in enumerate(xs):
        expected = torch.autograd.grad(loss(trained, x), list(trained.values()))
        for got, wanted in zip(per_sample.values(), expected, strict=True):
            assert relative_error(got[i], wanted) < 1e-3 or wanted.abs().max() < 1e-5


@torch.no_grad()
@pytest.mark.slow
def test_an_aot_inductor_package_of_every_op_loads_and_runs(device, tmp_path):
    contracts = list({c.op: c for c in CONTRACTS.values() if not c.live}.values())
    gemm = CONTRACTS["gemm"]
    wide = dict(out_dtype=torch.float32)
    contracts.append(gemm._replace(arguments=lambda *x: gemm.arguments(*x) | wide))

    class Everything(nn.Module):
        def __init__(self):
            super().__init__()
            self.callers = nn.ModuleList(Caller(c, make(c, device)) for c in contracts)

        def forward(self, inputs):
            results = [call(x) for call, x in zip(self.callers, inputs, strict=True)]
            return [t for t in tree_leaves(results) if t is not None]

    def inputs():
        return [{n: t.detach() for n, t in tensors_of(make(c, device)).items()} for c in contracts]

    program = torch.export.export(Everything(), (inputs(),))
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "m.pt2"))
    given, usual = inputs(), inputs()
    got, expected = torch._inductor.aoti_load_package(path)(given), Everything()(usual)
    for a, b in zip(tree_leaves([got, given]), tree_leaves([expected, usual]), strict=True):
        assert_same_bits(a, b)


@pytest.mark.parametrize("kept", [False, True])
@pytest.mark.parametrize(
    ("layer", "function", "helper"),
    [
        (memory, sdm_ops.memory_scan, "_memory_scan_forward"),
        (memory, torch.ops.sdm.product_key_topk.default, "product_key_topk"),
        (frozen, sdm_ops.fp8_linear, "_quantize_fp8_gemm"),
    ],
)
def test_selective_checkpointing_keeps_what_is_listed(device, layer, function, helper, kept):
    model = nn.Sequential(layer(), nn.Tanh()).to(device)
    x, ran = torch.randn(1, 20, 64, device=device, requires_grad=True), []

    class Count(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            ran.append(op.name())
            return op(*args, **kwargs or {})

    def backward_calls(y):
        ran.clear()
        with Count():
            (gradient,) = torch.autograd.grad(y.sum(), x)
        return gradient, ran.count(f"sdm::{helper}")

    listed = sdm_ops.ops_to_save(function) if kept else []
    context_fn = partial(create_selective_checkpoint_contexts, listed)
    got, calls = backward_calls(checkpoint(model, x, use_reentrant=False, context_fn=context_fn))
    expected, usual_calls = backward_calls(model(x))
    assert_same_bits(got, expected)
    assert (calls == usual_calls) == kept


def test_ops_to_save_refuses_what_is_no_op_of_ours():
    with pytest.raises(ValueError, match="expected an op of sdm_ops"):
        sdm_ops.ops_to_save(torch.mm)


def test_a_checkpoint_with_a_config_or_a_layout_passes_the_default_torch_load():
    layer, layout = memory(), BlockLayout(torch.eye(3).bool()[None], 16)
    torch.save([layer.config, layout, layer.state_dict()], file := io.BytesIO())
    config, loaded, state = torch.load(io.BytesIO(file.getvalue()))
    assert config == layer.config and torch.equal(loaded.index, layout.index)
    assert SparseDeltaMemory(config).load_state_dict(state) == ([], [])


def test_inductor_may_hand_an_op_one_buffer_as_source_and_destination(device):
    def reverse(k, slots):
        k = k * 2
        keys, values = k.clone(), torch.zeros_like(k)
        sdm_ops.append_kv(keys, values, k.flatten(0, 1), k.flatten(0, 1), slots)
        return keys

    k = torch.randn(4096 if device == "cuda" else 4, 16, 2, 64, device=device, dtype=BF16)
    slots = torch.arange(len(k) * 16, device=device).flip(0)
    assert_same_bits(torch.compile(reverse, fullgraph=True)(k, slots), k.flip(0, 1) * 2)


def append(k_cache, v_cache, k, slots):
    sdm_ops.append_kv(k_cache, v_cache, k, k[..., : v_cache.shape[-1]], slots)


# (the views that are made outside, the compiled code, whether that is safe)
CACHE_FORMS = {
    "joined": (lambda kv: [kv], lambda kv, k, s: sdm_ops.append_kv_joined(kv, k, k, s), True),
    "apart": (lambda kv: [kv[:2, :, 0], kv[2:, :, 0]], append, True),
    "latent": (lambda kv: [kv[:, :, 0]], lambda c, *x: append(c, c[..., :8], *x), True),
    "interleaved": (lambda kv: kv.unbind(2), append, False),
    "views inside": (lambda kv: [kv], lambda kv, *x: append(kv[:, :, 0], kv[:, :, 1], *x), False),
    "latent outside": (lambda kv: [kv[:, :, 0], kv[:, :, 0, :, :8]], append, False),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("form", CACHE_FORMS)
def test_each_layer_of_one_allocation_gets_its_own_keys_or_the_call_is_refused(
    device, form, dynamic
):
    views_of, layer, must_work = CACHE_FORMS[form]
    caches = torch.zeros(3, 4, 16, 2, 2, 16, device=device, dtype=BF16)
    compiled, slots = traced(layer, dynamic=dynamic), torch.tensor([0], device=device)
    try:
        for i, cache in enumerate(caches):
            compiled(*views_of(cache), caches.new_full((1, 2, 16), i + 1), slots)
    except RuntimeError as refusal:
        assert "append_kv_joined" in str(refusal) and not must_work
    else:
        assert caches[:, 0, 0, 0, 0, 0].tolist() == [1, 2, 3]


@pytest.mark.parametrize("held", ["as an argument", "as a buffer"])
def test_a_pool_that_is_indexed_inside_compiled_code_is_the_one_written(device, held):
    layer, x = memory().to(device), torch.randn(1, 2, 64, device=device)
    rows, expected = torch.tensor([0], device=device), layer.new_pool(1)
    layer.register_buffer("pools", torch.stack([expected] * 3))
    with torch.no_grad():
        tokens, _ = layer.project_in(x)

    @torch.compile(fullgraph=True)
    def step(pools, i):
        return sdm_ops.memory_step((layer.pools if pools is None else pools)[i], rows, *tokens)

    for i in range(3):
        step(layer.pools if held == "as an argument" else None, i)
    sdm_ops.memory_step(expected, rows, *tokens)
    assert_same_bits(layer.pools, torch.stack([expected] * 3))


@pytest.mark.gpu
@pytest.mark.parametrize("static", [False, True])
def test_reduce_overhead_makes_a_graph_only_for_a_static_pool(static, monkeypatch):
    # These caches do not tell a static input from another.
    monkeypatch.setattr(torch.compiler.config, "force_disable_caches", True)
    layer, x = memory().cuda(), torch.randn(2, 1, 64, device="cuda")
    rows, pool, usual = torch.arange(2, device="cuda"), layer.new_pool(2), layer.new_pool(2)
    if static:
        torch._dynamo.mark_static_address(pool)
    step = torch.compile(layer.step, fullgraph=True, mode="reduce-overhead")
    torch._dynamo.utils.counters.clear()
    for _ in range(4):
        assert_close(step(x, pool, rows), layer.step(x, usual, rows), torch.float16)
    assert bool(torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]) != static


def capture_first_calls():
    """In a new process: no kernel is compiled or loaded before the capture."""
    for contract in CONTRACTS.values():
        arguments = make(contract, "cuda")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            got = effects(contract, arguments)
        graph.replay()
        for a, b in zip(got, effects(contract, make(contract, "cuda")), strict=True):
            assert_same_bits(a, b)
    pause_before_exit()


@pytest.mark.gpu
def test_the_very_first_call_can_be_the_captured_one():
    code = "from tests.test_workflows import capture_first_calls as run; run(); print('done')"
    assert python("-c", code).strip() == "done"
