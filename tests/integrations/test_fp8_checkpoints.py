"""`use_fp8_linear` on models that read their own weights, and with Hugging Face's FP8 format."""

import copy

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

import sdm_ops
from sdm_ops import FP8Linear
from sdm_ops.transformers import use_fp8_linear

from ..compare import assert_same_bits, relative_error
from .test_transformers import batch, pair
from .toy_models import build, load_fp8

E4M3 = torch.float8_e4m3fn


def widened(layer):
    return layer.weight.float()


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.called, self.read, self.cast_for, self.placed, self.handed = (
            nn.Linear(16, 16) for _ in range(5)
        )
        self.indexed = nn.ModuleList([nn.Linear(16, 16)])
        self.inner = nn.ModuleDict(dict(deep=nn.Linear(16, 16), other=nn.Linear(16, 16)))
        nn.init.normal_(self.called.weight, std=0.25)

    def by_index(self, x):
        return F.linear(x, self.indexed[0].weight)

    def by_helper(self, x):
        return F.linear(x, widened(self.handed))

    def forward(self, x):
        x = self.placed(self.called(x).to(self.placed.weight.device))
        x = self.cast_for(F.linear(x, self.read.weight).to(self.cast_for.weight.dtype))
        return self.inner.other(self.by_helper(self.by_index(x)) @ self.inner.deep.weight)


def test_a_model_that_reads_its_weights_gets_them_with_their_scales():
    torch.manual_seed(0)
    model, x = Reader(), torch.randn(50, 16)
    expected = model(x)
    assert len(use_fp8_linear(model)) == 8
    for run in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        assert relative_error(run(x), expected) < 0.08
    assert model.bfloat16().read.weight.dtype == torch.bfloat16
    assert model.state_dict()["read.weight"].dtype == E4M3


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.add_(2),
        lambda weight: weight.data[0].zero_(),
        lambda weight: torch.mul(torch.ones(16, 16), 2, out=weight),
        lambda weight: setattr(weight, "data", torch.ones(16, 16)),
    ],
)
def test_a_write_to_a_swapped_weight_is_refused(write):
    use_fp8_linear(model := Reader())
    with pytest.raises(ValueError, match="cannot be written"):
        write(model.read.weight)


def test_the_config_also_exempts_experts_by_their_stored_name():
    use_fp8_linear(model := build("mixtral"))
    exempt = model.config.quantization_config.modules_to_not_convert
    assert "model.layers.0.block_sparse_moe.experts" in exempt


def test_a_swapped_layer_keeps_its_hooks_and_a_replaced_forward_stays():
    model, x = Reader(), torch.randn(3, 16)
    hook = model.called.register_forward_hook(lambda module, inputs, y: 0 * y)
    model.placed.forward = torch.neg
    assert "placed" not in use_fp8_linear(model) and not model.called(x).any()
    hook.remove()
    assert model.called(x).any()


def test_a_layer_that_stays_in_float32_loads_from_an_fp8_state_dict():
    saved, model = Reader(), Reader()
    saved._keep_in_fp32_modules = model._keep_in_fp32_modules = ["read"]
    use_fp8_linear(saved)
    use_fp8_linear(model)
    weight = saved.read.weight
    saved.read = FP8Linear.from_quantized(*sdm_ops.fp8_quantize(weight, 128), saved.read.bias)
    model.load_state_dict(saved.state_dict())
    assert relative_error(model.read.weight, weight) < 0.04


@pytest.mark.parametrize("dequantize", [False, True])
@pytest.mark.parametrize(("width", "block"), [(96, 128), (256, 128), (192, 64), (144, 16)])
@torch.no_grad()
def test_a_converted_model_survives_saving(tmp_path, width, block, dequantize):
    (model, _), ids = pair(intermediate_size=width), batch()["input_ids"]
    model.model.layers[0].mlp.up_proj.weight[-16:] *= 4  # so that a misplaced scale shows
    names = use_fp8_linear(model, skip=["lm_head", "1.mlp.up_proj"])
    model.save_pretrained(tmp_path)

    stored, config = load_file(tmp_path / "model.safetensors"), AutoConfig.from_pretrained(tmp_path)
    assert {key for key, t in stored.items() if t.dtype == E4M3} == {f"{n}.weight" for n in names}
    assert config.quantization_config["quant_method"] == "fp8"
    assert config.quantization_config["weight_block_size"] == [block, block]
    for folder in (tmp_path, tmp_path / "again"):
        loaded = load_fp8(AutoModelForCausalLM, folder, dequantize)
        assert use_fp8_linear(loaded, skip=["lm_head", "1.mlp.up_proj"]) == names
        assert relative_error(loaded(ids).logits, model(ids).logits) < 1e-3
        loaded.save_pretrained(tmp_path / "again")


@pytest.mark.parametrize("dequantize", [False, True])
@torch.no_grad()
def test_a_converted_head_that_was_tied_survives_saving(tmp_path, dequantize):
    (model, _), ids = pair(tie_word_embeddings=True), batch()["input_ids"]
    assert "lm_head" in use_fp8_linear(model, skip=())
    expected = model(ids).logits
    for folder in (tmp_path / "first", tmp_path / "again"):
        model.save_pretrained(folder)
        model = load_fp8(AutoModelForCausalLM, folder, dequantize)
        assert "lm_head" in use_fp8_linear(model, skip=())
        assert relative_error(model(ids).logits, expected) < 1e-3


def as_loaded_on_a_gpu(model, block):
    """With transformers' own FP8 layers, which it makes only where there is a GPU."""
    config, wide = FineGrainedFP8Config(weight_block_size=block), copy.deepcopy(model)
    replace_with_fp8_linear(model, ["lm_head"], config, pre_quantized=True)
    for name, layer in model.named_modules():
        if hasattr(layer, "weight_scale_inv"):
            weight = wide.get_submodule(name).weight
            scale = torch.rand(layer.weight_scale_inv.shape) / 100 + weight.abs().max() / 448
            full = scale
            for dim, side in enumerate(block or ()):
                full = full.repeat_interleave(side, dim).narrow(dim, 0, weight.shape[dim])
            layer.weight = nn.Parameter((weight / full).to(E4M3))
            layer.weight_scale_inv = nn.Parameter(scale)
            weight.copy_(layer.weight.float() * full)
    return model, wide


@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize("block", [(128, 128), (32, 32), None], ids=str)
@torch.no_grad()
def test_a_checkpoint_that_is_fp8_already_is_converted(block, trainable):
    options = dict(intermediate_size=272, initializer_range=0.02)
    (model, wide), ids = as_loaded_on_a_gpu(pair(**options)[0], block), batch()["input_ids"]
    before = model.model.layers[0].mlp.up_proj.weight
    assert len(use_fp8_linear(model, trainable=trainable)) == 14
    assert relative_error(model(ids).logits, wide(ids).logits) < 0.08
    if not trainable and block != (32, 32):
        assert_same_bits(model.model.layers[0].mlp.up_proj.operands()[0], before)
