"""SparseDeltaMemory: published checkpoints, its options, and the ways that models use it."""

import copy
import itertools
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from sdm_ops import MemoryConfig, SparseDeltaMemory

from ..compare import assert_close, assert_same_bits, relative_error
from . import oracle

VECTORS = torch.load(Path(__file__).parent / "data/layer_vectors.pt")
SMALL = dict(dim=32, num_heads=2, slots_per_head=64, num_writes=4, num_reads=6)
FULL = dict(output_gate=True, normalize_readings=True, query_batchnorm=True)


def make_layer(device, **options):
    torch.manual_seed(0)
    return SparseDeltaMemory(MemoryConfig(**SMALL | options)).to(device)


def gradients(layer, y, *inputs):
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(y)
    return torch.autograd.grad(y, [*inputs, *layer.parameters()], dy)


@pytest.mark.parametrize("name", VECTORS)
def test_matches_the_published_layer(backend, name):
    case = VECTORS[name]
    layer = SparseDeltaMemory(MemoryConfig(**case["config"])).to(backend.device)
    layer.load_state_dict(case["state_dict"], strict=True)
    x = case["x"].to(backend.device, copy=True).requires_grad_()
    y = layer(x)
    y.backward(case["dy"].to(backend.device))
    pool = layer.new_pool(len(x))
    stepped = layer.step(x, pool, torch.arange(len(x), device=x.device))

    pairs = [(y, case["y"]), (stepped, case["y"]), (x.grad, case["dx"])]
    pairs += [(pool.flatten(0, 2), case["final_memory"])]
    pairs += [(p.grad, case["grads"][name]) for name, p in layer.named_parameters()]
    for got, expected in pairs:
        torch.testing.assert_close(
            got.cpu(), expected, rtol=1e-4, atol=1e-4 * float(expected.std())
        )


@pytest.mark.parametrize(
    ("activation", "function"),
    [("l2_normalize", lambda x: F.normalize(x, dim=-1)), ("Sigmoid", torch.sigmoid)],
)
def test_three_factors_batch_norm_and_activations(activation, function):
    options = dict(read_act=activation, write_act=activation, product_key_factor_dims=(2, 4, 8))
    layer = make_layer("cpu", query_batchnorm=True, **options).double()
    x = torch.randn(2, 20, 32, dtype=torch.float64)

    def select(linear, count):
        scores = F.batch_norm(linear(x).flatten(0, 1), None, None, training=True).view(2, 20, 2, 14)
        columns = torch.unravel_index(torch.arange(64), (2, 4, 8))
        every = sum(scores[..., first + c] for first, c in zip((0, 2, 6), columns, strict=True))
        values, slots = every.topk(count)
        return slots, function(values)

    g = -layer.A_log.exp() * F.softplus(layer.a_proj(x) + layer.dt_bias)
    values = (layer.Wv_write(x).view(2, 20, 2, 16), layer.b_proj(x).sigmoid(), g)
    tokens = (*select(layer.Wk_write, 4), *values, *select(layer.Wq_read, 6))
    y, _ = oracle.scan(layer.memory.view(2, 64, 16), dict(zip(oracle.NAMES, tokens, strict=True)))
    assert_close(layer(x), layer.Wo(y.flatten(2)))


@pytest.mark.parametrize("options", [FULL, dict(key_weighted_decay=True, backprop_on_memory=False)])
def test_prefill_then_decode_agrees_with_training(backend, options):
    layer = make_layer(backend.device, **options).eval()
    x = torch.randn(2, 150, 32).to(backend.device)
    pool, rows = layer.new_pool(3).normal_(), torch.tensor([2, 0], device=x.device)
    layer.reset_rows(pool, rows)
    parts = [layer.step(part, pool, rows) for part in x.split([140, 7, 1, 1, 1], 1)]
    assert_close(torch.cat(parts, 1), layer(x))


def test_ragged_step_zeroes_padding(backend):
    layer = make_layer(backend.device, **FULL).eval()
    torch.nn.init.ones_(layer.Wo.bias)
    x = torch.randn(1, 40, 32).to(backend.device)
    x[:, 20:25] = x[:, 36:] = torch.nan
    rows, offsets = (torch.tensor(t, device=x.device) for t in ([1, -1, 0], [0, 20, 25, 36]))
    y = layer.step(x, layer.new_pool(2), rows, offsets)
    expected = torch.zeros_like(y)
    expected[:, :20], expected[:, 25:36] = layer(x[:, :20]), layer(x[:, 25:36])
    assert_close(y, expected)
    assert not layer.step(x[:, :1], layer.new_pool(1), rows[1:2]).any()


def test_packed_documents_are_as_if_alone(backend):
    layer = make_layer(backend.device, output_gate=True)
    x, offsets = torch.randn(1, 160, 32).to(backend.device), [0, 10, 10, 160]
    packed = layer(x, torch.tensor(offsets, device=x.device))
    alone = torch.cat([layer(x[:, a:b]) for a, b in itertools.pairwise(offsets)], 1)
    for got, expected in zip(
        (packed, *gradients(layer, packed)), (alone, *gradients(layer, alone)), strict=True
    ):
        assert_close(got, expected)


def test_padding_reaches_no_gradient_or_statistic():
    layer = make_layer("cpu", **FULL).double()
    twin, x = copy.deepcopy(layer), torch.randn(1, 30, 32, dtype=torch.float64)
    y = layer(F.pad(x, (0, 0, 0, 5), value=torch.nan), torch.tensor([0, 30]))
    expected = twin(x)
    assert not y[:, 30:].any()
    torch.testing.assert_close(y[:, :30], expected)
    torch.testing.assert_close(gradients(layer, y[:, :30]), gradients(twin, expected))
    torch.testing.assert_close(layer.state_dict(), twin.state_dict())


def test_reset_rows_skips_padding(backend):
    layer = make_layer(backend.device)
    pool = layer.new_pool(3, torch.bfloat16).fill_(7)
    layer.reset_rows(pool, [1, -1])
    assert (pool[::2] == 7).all()
    assert_same_bits(pool[1].flatten(0, 1), layer.memory.bfloat16())


def test_autocast(backend):
    # Every slot is selected, so that rounding the scores cannot change the selection.
    dense = dict(slots_per_head=16, num_writes=16, num_reads=16)
    layer = make_layer(backend.device, **dense, output_gate=True, normalize_readings=True)
    x = torch.randn(2, 40, 32).to(backend.device)
    with torch.autocast(backend.device, torch.bfloat16):
        y = layer(x)
        stepped = layer.step(x, layer.new_pool(2), torch.arange(2, device=x.device))
    expected = layer(x)
    assert y.dtype == stepped.dtype == torch.bfloat16
    assert max(relative_error(y, expected), relative_error(stepped, expected)) < 0.02
    for got, wanted in zip(gradients(layer, y), gradients(layer, expected), strict=True):
        assert got.dtype == torch.float32 and relative_error(got, wanted) < 0.1


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(backend, reentrant):
    layer = make_layer(backend.device, output_gate=True)
    x = torch.randn(1, 40, 32).to(backend.device).requires_grad_()
    expected = torch.autograd.grad(layer(x).sum(), [x, *layer.parameters()])
    checkpoint(layer, x, use_reentrant=reentrant).sum().backward()
    for leaf, wanted in zip([x, *layer.parameters()], expected, strict=True):
        assert_same_bits(leaf.grad, wanted)


@pytest.mark.parametrize("every_module", [False, True])
def test_initialisation_from_the_meta_device(plain, every_module):
    with torch.device("meta"):
        layer = SparseDeltaMemory(MemoryConfig(**SMALL | FULL | dict(dim=256, num_heads=64)))
        assert layer(torch.empty(2, 5, 256)).shape == (2, 5, 256)
    layer.to_empty(device="cpu")
    for module in layer.modules() if every_module else [layer]:
        getattr(module, "reset_parameters", lambda: None)()
    assert all(t.isfinite().all() for t in layer.state_dict().values())
    for weight in (layer.memory, layer.Wo.weight, layer.Wk_write.weight):
        assert 0.95 < weight.std() * 16 < 1.03 and weight.abs().max() * 16 <= 3
    assert not layer.Wo.bias.any()
    assert 1e-4 <= layer.A_log.exp().min() < 4 < 12 < layer.A_log.exp().max() <= 16
    assert 0.00099 < F.softplus(layer.dt_bias).min() < F.softplus(layer.dt_bias).max() < 0.101
    assert layer.no_weight_decay() == {"A_log", "dt_bias"}


def test_compiles_whole(device):
    layer = make_layer(device, output_gate=True, normalize_readings=True)
    x = torch.randn(2, 24, 32, device=device)
    y, expected = torch.compile(layer, fullgraph=True)(x), layer(x)
    for got, wanted in zip(
        (y, *gradients(layer, y)), (expected, *gradients(layer, expected)), strict=True
    ):
        assert_close(got, wanted)
    pool, rows = layer.new_pool(2), torch.arange(2, device=device)
    step = torch.compile(layer.step, fullgraph=True)
    stepped = torch.cat([step(x[:, t : t + 1].clone(), pool, rows) for t in range(3)], 1)
    assert_close(stepped, expected[:, :3])


@pytest.mark.parametrize(
    "bad",
    [
        dict(dim=33),
        dict(num_heads=0),
        dict(slots_per_head=60),
        dict(product_key_factor_dims=(8, 4)),
        dict(num_writes=65),
        dict(num_reads=0),
        dict(read_act="softmax"),
        dict(A_init_range=(2, 1)),
    ],
    ids=str,
)
def test_bad_config(bad):
    with pytest.raises(ValueError, match=f"MemoryConfig: expected .*{next(iter(bad))}"):
        MemoryConfig(**SMALL | bad)


@pytest.mark.parametrize(("B", "dim", "reads"), [(1, 72, 8), (20, 320, 5)])
def test_a_step_in_one_launch_agrees_with_separate_layers(kernels, B, dim, reads):
    torch.manual_seed(0)
    config = MemoryConfig(dim, 2, 64, 8, reads, output_gate=True, normalize_readings=True)
    layer = SparseDeltaMemory(config).to(kernels.device, torch.float16)
    for module in (layer.Wv_write, layer.Wog, layer.b_proj, layer.Wo):
        torch.nn.init.normal_(module.bias)
    x, rows = torch.randn(B, 1, dim).to(layer.memory), torch.arange(B, device=kernels.device)
    x = (x * 4).round() / 4  # with these weights, scores are exact and so choose the same slots
    for module in (layer.Wk_write, layer.Wq_read):
        module.weight.data.mul_(16).round_().div_(16)
    got, called = layer.step(x, layer.new_pool(B), rows), []
    for module in (layer.Wv_write, layer.Wo):
        module.register_forward_hook(lambda module, *_: called.append(module))
    assert_close(got, layer.step(x, layer.new_pool(B), rows))
    assert called == [layer.Wv_write, layer.Wo]


def test_the_default_pool_keeps_a_slow_decay(device):
    """Slot 0 starts at 1, and only decays."""
    layer = SparseDeltaMemory(MemoryConfig(64, 1, 64, 4, 4)).to(device, torch.bfloat16)
    pool, rows = layer.new_pool(1).fill_(1), torch.zeros(1, dtype=torch.int64, device=device)
    slots, weights = (x.view(1, 1, 1, 4).to(device) for x in (torch.arange(4), torch.eye(4)[0]))
    v, zero = pool.new_zeros(1, 1, 1, 64, dtype=torch.bfloat16), pool.new_zeros(1, 1, 1)
    for _ in range(1000):
        y = torch.ops.sdm.memory_step(
            pool, rows, slots, weights, v, zero, zero - 1e-3, slots, weights
        )
    assert_close(y, torch.full_like(y, -1, dtype=torch.float64).exp())
