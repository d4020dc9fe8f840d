"""FP8Linear loads a weight in either form, or says why not."""

import copy
import itertools

import pytest
import torch
from torch import nn

from sdm_ops import FP8Linear, fp8_quantize

from ..compare import assert_same_bits, relative_error


def frozen(linear):
    return FP8Linear.from_quantized(*fp8_quantize(linear.weight.detach(), 128), linear.bias)


def make(kind, device="cpu"):
    layer = (nn.Linear if kind == "plain" else FP8Linear)(272, 144, device=device)
    return nn.Sequential(frozen(layer) if kind == "frozen" else layer)


@pytest.mark.parametrize("options", [{}, dict(strict=False), dict(assign=True)], ids=str)
@pytest.mark.parametrize("target", ["frozen", "trainable"])
@pytest.mark.parametrize("source", ["plain", "frozen", "frozen and cast", "plain with old scales"])
def test_a_weight_loads_in_either_form(device, source, target, options):
    saved, model = make(source.split()[0], device), make(target, device)
    state = saved.state_dict()
    if source == "frozen and cast":
        state = {key: tensor.bfloat16() for key, tensor in state.items()}
    if source == "plain with old scales":
        state = make("frozen", device).state_dict() | state
    before, keys = copy.deepcopy(state), model.state_dict().keys()
    assert model.load_state_dict(state, **options) == ([], [])

    x = torch.randn(9, 272, device=device)
    assert relative_error(model(x), saved(x)) < 0.05
    assert model.state_dict().keys() == keys and state.keys() == before.keys()
    assert (model[0].weight.dtype == torch.float8_e4m3fn) == (target == "frozen")
    for key, tensor in state.items():
        assert_same_bits(tensor, before[key])


@pytest.mark.parametrize("order", itertools.permutations(range(3)), ids=str)
def test_a_checkpoint_loads_in_shards(order):
    saved, model, x = make("frozen"), make("frozen"), torch.randn(9, 272)
    shards = list(saved.state_dict().items())
    for _ in range(2):
        for i in order:
            model.load_state_dict(dict([shards[i]]), strict=False)
        assert_same_bits(model(x), saved(x))


def test_an_fp8_weight_without_its_scales_is_refused():
    state = {"0.weight": make("frozen")[0].weight}
    (model := make("frozen")).load_state_dict(state, strict=False)
    with pytest.raises(RuntimeError, match="loaded without a weight_scale_inv"):
        model(torch.ones(272))
    with pytest.raises(RuntimeError, match=r"0\.weight: expected an FP8 weight to come with"):
        make("trainable").load_state_dict(state, strict=False)


@pytest.mark.parametrize("target", ["frozen", "trainable"])
@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("0.weight", lambda t: t[:16], "size mismatch"),
        ("0.weight", lambda t: t.to(torch.float8_e5m2), "got torch.float8_e5m2"),
        ("0.weight_scale_inv", lambda t: t.T, "size mismatch"),
    ],
)
def test_a_bad_checkpoint_changes_nothing(target, key, change, message):
    model, state = make(target), make("frozen").state_dict()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match=message):
        model.load_state_dict(state | {key: change(state[key])}, strict=False)
    for key, tensor in model.state_dict().items():
        assert_same_bits(tensor, before[key])


def test_an_adapter_trains_over_a_frozen_layer(device):
    torch.manual_seed(0)
    exact, first = nn.Linear(128, 64, device=device), nn.Linear(32, 128, device=device)
    x, layer = torch.randn(50, 32, device=device), frozen(copy.deepcopy(exact))
    gradients = [
        torch.autograd.grad(module(first(x)).square().sum(), first.weight)[0]
        for module in (exact, layer, torch.compile(layer, fullgraph=True, backend="aot_eager"))
    ]
    assert relative_error(gradients[1], gradients[0]) < 0.06
    assert_same_bits(gradients[2], gradients[1])
