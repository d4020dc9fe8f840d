"""`experts_implementation="sdm_ops"` against stock transformers, at toy size."""

import pytest
import torch
from transformers import AutoModelForCausalLM, FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

import sdm_ops.transformers
from sdm_ops.gemm.reference import dequantize

from ..compare import assert_close, assert_same_bits, relative_error
from .toy_models import EXPERT_MODELS


def pair(kind, device, **options):
    """Stock, and ours with the same weights."""
    models = []
    for implementation in ("eager", "sdm_ops"):
        torch.manual_seed(0)
        config = EXPERT_MODELS[kind](**options)
        model = AutoModelForCausalLM.from_config(config, experts_implementation=implementation)
        models.append(model.to(device).eval())
    return models


def experts_of(model):
    return model.model.layers[-1].mlp.experts


def layer_inputs(device):
    ids = torch.rand(20, 4, device=device).topk(2).indices
    return torch.randn(20, 128, device=device), ids, torch.rand(20, 2, device=device)


def ops_run_by(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = function()
    return result, {event.name for event in profile.events() if event.name.startswith("sdm::")}


@pytest.mark.parametrize("kind", EXPERT_MODELS)
@torch.no_grad()
def test_a_model_with_wide_weights_serves(kind, device):
    (stock, ours), tokens = pair(kind, device), torch.randint(256, (2, 9), device=device)
    given = layer_inputs(device)
    assert relative_error(experts_of(ours)(*given), experts_of(stock)(*given)) < 0.08
    logits, ops = ops_run_by(lambda: ours(tokens).logits)
    assert "sdm::fp8_moe" in ops and relative_error(logits, stock(tokens).logits) < 0.05


def test_a_write_that_autograd_cannot_see_is_followed(device):
    experts, given = experts_of(pair("qwen3_moe", device)[1]), layer_inputs(device)
    with torch.no_grad():
        before = experts(*given)
        experts.down_proj.data.mul_(2)
        assert_same_bits(experts(*given), 2 * before)


@torch.no_grad()
def test_a_few_tokens_quantise_only_their_own_experts(device):
    experts = experts_of(pair("qwen3_moe", device, num_experts=16)[1])
    x, ids, weights = layer_inputs(device)
    assert_close(experts(x[:2], ids[:2], weights[:2]), experts(x, ids, weights)[:2], torch.bfloat16)


@torch.no_grad()
def test_gate_and_up_whose_scales_may_be_their_own_are_refused(device):
    ours = pair("qwen3_moe", device, moe_intermediate_size=96)[1]
    linears = [name for name, x in ours.named_modules() if isinstance(x, torch.nn.Linear)]
    replace_with_fp8_linear(ours, linears, FineGrainedFP8Config(), pre_quantized=True)
    with pytest.raises(ValueError, match="gate and up have scales of their own"):
        experts_of(ours)(*layer_inputs(device))


def test_weights_made_in_inference_mode_serve(device):
    given = layer_inputs(device)
    with torch.inference_mode():
        experts = experts_of(pair("qwen3_moe", device)[1])
        got = experts(*given)
    with torch.no_grad():
        assert_same_bits(got, experts_of(pair("qwen3_moe", device)[1])(*given))


@pytest.mark.parametrize("kind", EXPERT_MODELS)
@torch.no_grad()
def test_a_block_scaled_checkpoint_serves_from_its_own_weights(kind, device):
    stock, ours = pair(kind, device)
    linears = [name for name, x in ours.named_modules() if isinstance(x, torch.nn.Linear)]
    replace_with_fp8_linear(ours, linears, FineGrainedFP8Config(), pre_quantized=True)
    for layer, wide in zip(ours.model.layers, stock.model.layers, strict=True):
        for name in ("gate_up_proj", "down_proj") * hasattr(wide.mlp, "experts"):
            data, scale = sdm_ops.fp8_quantize(getattr(wide.mlp.experts, name), 128)
            setattr(layer.mlp.experts, name, torch.nn.Parameter(data))
            setattr(layer.mlp.experts, f"{name}_scale_inv", torch.nn.Parameter(scale))
            getattr(wide.mlp.experts, name).copy_(dequantize(data, scale, torch.float32))
    tokens = torch.randint(256, (2, 9), device=device)
    logits, ops = ops_run_by(lambda: ours(tokens).logits)
    assert ops == {"sdm::fp8_moe"} and relative_error(logits, stock(tokens).logits) < 0.04


def test_wide_weights_train(device):
    x, ids, weights = layer_inputs(device)

    def gradients(model):
        leaves = [x.requires_grad_(), weights.requires_grad_(), *experts_of(model).parameters()]
        return torch.autograd.grad(experts_of(model)(x, ids, weights).sum(), leaves)

    expected, got = map(gradients, pair("qwen3_moe", device))
    assert max(map(relative_error, got, expected)) < 0.1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (dict(hidden_act="gelu"), "not plain SwiGLU"),
        (dict(moe_intermediate_size=24), "128 x 24: each must be a multiple of 16"),
        (dict(num_experts=513, moe_intermediate_size=16), "more than 512 experts, got 513"),
    ],
)
def test_experts_that_do_not_suit_are_refused(device, options, cause):
    with pytest.raises(ValueError, match=cause):
        experts_of(pair("qwen3_moe", device, **options)[1])(*layer_inputs(device))


def test_a_model_trains_in_one_compiled_graph(device):
    model, tokens = pair("qwen3_moe", device, num_hidden_layers=1)[1], torch.randint(256, (2, 9))

    def gradient(function):
        loss = function(tokens.to(device), labels=tokens.to(device)).loss
        return torch.autograd.grad(loss, experts_of(model).gate_up_proj)[0]

    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert relative_error(gradient(compiled), gradient(model)) < 1e-3
