"""Carrying a bank from call to call, the layer's halves, and its statistics."""

import copy
import math

import pytest
import torch

import sdm_ops
from sdm_ops import MemoryConfig, SparseDeltaMemory

from ..compare import assert_close, assert_same_bits


def new_layer(device, **options):
    torch.manual_seed(0)
    config = MemoryConfig(12, 2, 49, 5, 3, output_gate=True, normalize_readings=True, **options)
    return SparseDeltaMemory(config).to(device)


def test_a_document_in_pieces_has_the_gradients_of_the_whole(backend):
    layer, (x, dy) = new_layer(backend.device), torch.randn(2, 2, 30, 12, device=backend.device)
    leaves, bank, ys = [x.requires_grad_(), *layer.parameters()], None, []
    for piece in x.split([17, 1, 12], 1):
        y, bank = layer(piece, bank=bank, return_bank=True)
        ys.append(y)
    assert bank.shape == (2, 2, 49, 6)
    got, expected = ((y, *torch.autograd.grad(y, leaves, dy)) for y in (torch.cat(ys, 1), layer(x)))
    for a, b in zip(got, expected, strict=True):
        assert_close(a, b, torch.float16)


def test_a_wide_bank_stays_wide_and_can_start_a_request(device):
    layer, x = new_layer(device).bfloat16(), torch.randn(1, 9, 12, device=device).bfloat16()
    _, bank = layer(x, bank=layer.new_pool(1, torch.float32), return_bank=True)
    layer.step(x, pool := layer.new_pool(1, torch.float32), torch.tensor([0], device=device))
    assert bank.dtype == torch.float32
    assert_close(bank, pool, torch.bfloat16)


def test_the_halves_make_the_layer(device):
    layer, x = new_layer(device, query_batchnorm=True), torch.randn(2, 9, 12, device=device)
    tokens, gate = layer.project_in(x, serving=False)
    y, _ = sdm_ops.memory_scan(layer.memory.view(2, 49, 6), *tokens)
    assert_same_bits(out := layer.project_out(y, gate, serving=False), layer(x))
    assert out.requires_grad and not layer.project_in(x)[0].v.requires_grad


@pytest.mark.parametrize(("tokens", "hooked"), [(3, False), (3, True), (40, False), (130, False)])
def test_the_halves_take_a_norm_and_a_residual(backend, tokens, hooked):
    layer = SparseDeltaMemory(MemoryConfig(24, 2, 49, 5, 3, output_gate=True)).bfloat16()
    norm, x = torch.nn.RMSNorm(24, 0.5).bfloat16(), torch.randn(1, tokens, 24).bfloat16()
    for parameter in (norm.weight, layer.Wv_write.bias, layer.Wo.bias):
        torch.nn.init.normal_(parameter)
    if hooked:
        norm.register_forward_hook(lambda module, inputs, y: -y)
        layer.Wo.register_forward_hook(lambda module, inputs, y: -y)
    exact, exact_norm = (copy.deepcopy(module).double() for module in (layer, norm))
    v = exact.Wv_write(exact_norm(x.double()))
    out = x.double() + exact.Wo(x.double())

    layer, norm, x = (each.to(backend.device) for each in (layer, norm, x))
    assert_close(layer.project_in(x, norm=norm)[0].v.flatten(2), v)
    assert_close(layer.project_out(x.unflatten(2, (2, 12)), None, residual=x), out)
    with pytest.raises(ValueError, match="residual of shape"):
        layer.project_out(x.unflatten(2, (2, 12)), None, residual=x[0])


@pytest.mark.parametrize("key_weighted_decay", [False, True])
@pytest.mark.parametrize("traced", [False, True])
def test_statistics_count_the_live_tokens(device, key_weighted_decay, traced):
    layer = new_layer(device, key_weighted_decay=key_weighted_decay)
    x, offsets = torch.randn(1, 9, 12, device=device), torch.tensor([0, 2, 6], device=device)
    x[:, 6:] = torch.nan
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if traced else layer
    y = run(x, offsets)
    assert layer.statistics is None
    layer.track_statistics = True
    assert_same_bits(run(x, offsets), y)

    def entropy(slots):
        shares = [slots.count(slot) / len(slots) for slot in set(slots)]
        return -sum(share * math.log(share, 49) for share in shares)

    tokens, _ = layer.project_in(x[:, :6], serving=False)
    for h in range(2):
        written, read = (t[:, :, h].flatten().tolist() for t in (tokens.k_idx, tokens.q_idx))
        expected = dict(
            slots_written=len(set(written)) / 49,
            slots_read=len(set(read)) / 49,
            write_entropy=entropy(written),
            read_entropy=entropy(read),
            reads_of_written=sum(slot in written for slot in read) / len(read),
            beta=tokens.beta[:, :, h].mean().item(),
            decay=tokens.g[:, :, h].exp().mean().item(),
        )
        got = {name: t[h].item() for name, t in layer.statistics._asdict().items()}
        assert got == pytest.approx(expected, rel=1e-5)
    assert not any(t.requires_grad for t in layer.statistics)


@pytest.mark.gpu
def test_statistics_do_not_synchronise():
    layer, x = new_layer("cuda"), torch.randn(1, 9, 12, device="cuda")
    layer.track_statistics = True
    layer(x)
    with torch.no_grad(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        layer(x)
    x.zero_()
    graph.replay()
    assert layer.statistics.slots_written.tolist() == pytest.approx([5 / 49] * 2)
