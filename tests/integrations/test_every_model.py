"""Every causal model that transformers can build at toy size gives stock's result, or a refusal."""

import copy
import functools
import re

import pytest
import torch

from sdm_ops import FP8Linear
from sdm_ops.gemm.reference import dequantize
from sdm_ops.transformers import PagedCache, use_fp8_linear

from ..compare import relative_error
from .toy_models import MODEL_TYPES, VOCABULARY, build, load_fp8

pytestmark = pytest.mark.filterwarnings("ignore")

MASK = (torch.arange(14) >= torch.tensor([[0], [3]])).long()
IDS = torch.randint(3, VOCABULARY, MASK.shape, generator=torch.Generator().manual_seed(0)) * MASK

# These must work: plain, windowed, latent, KV-sharing and hybrid, with states beside or between.
SERVED = {"llama", "gemma3_text", "deepseek_v3", "gemma3n_text", "qwen3_5_text", "falcon_h1"}


def logits(model, padding=0, **options):
    """Of a padded prompt and of two more steps, which are the same tokens for every model."""
    result = model.generate(
        IDS[:, :12].where(MASK[:, :12] == 1, padding),
        attention_mask=MASK[:, :12],
        max_new_tokens=3,
        do_sample=False,
        eos_token_id=None,
        prefix_allowed_tokens_fn=lambda row, ids: [int(IDS[row, min(len(ids), 13)])],
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return torch.stack(result.logits).nan_to_num(neginf=0.0).clamp(min=-1e4)


def on_our_attention(stock):
    config = copy.deepcopy(stock.config)
    try:
        ours = type(stock)._from_config(config, attn_implementation="sdm_ops")
    except KeyError as error:  # from a table of the model's own attention classes
        raise ValueError(f"transformers refuses {error}") from None
    ours.load_state_dict(stock.state_dict())
    return ours.float().eval()


def check_attention(model_type, stock, expected):
    ours = functools.cache(lambda: on_our_attention(stock))
    for options in ({}, dict(past_key_values=PagedCache())):
        try:
            got = logits(ours(), **options)
        except ValueError as refusal:
            explained = re.search("sdm_ops|not used by the model|head size", str(refusal))
            assert explained and model_type not in SERVED, refusal
        else:
            assert relative_error(got[:, 0], expected[:, 0]) < 1e-4, options
            if relative_error(got, expected) >= 1e-4:  # stock's own result must depend on padding
                assert relative_error(logits(stock, padding=5), expected) >= 1e-4, options


def check_fp8(stock, folder):
    """With exact products, rounding cannot hide a misread weight, or be amplified by a router."""
    converted = copy.deepcopy(stock)
    for name in use_fp8_linear(converted):
        layer = converted.get_submodule(name)
        weight = dequantize(layer.weight, layer.weight_scale_inv, torch.float32)
        stock.get_submodule(name).weight = torch.nn.Parameter(weight)
    assert logits(converted).isfinite().all()
    converted.save_pretrained(folder)

    def exact(layer, x):
        weight = dequantize(layer.weight, layer.weight_scale_inv, torch.float32)
        return torch.nn.functional.linear(x, weight, layer.bias)

    expected = logits(stock)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FP8Linear, "forward", exact)
        assert relative_error(logits(converted), expected) < 1e-4
        for widened in (False, True):
            try:
                loaded = load_fp8(type(stock), folder, dequantize=widened)
            except ValueError as error:  # it loads no FP8 checkpoint of a type that it must split
                assert "you can only have one to many" in str(error)
                continue
            use_fp8_linear(loaded)
            assert relative_error(logits(loaded), expected) < 1e-4


@pytest.mark.parametrize("model_type", MODEL_TYPES)
@torch.no_grad()
@pytest.mark.slow
def test_a_model_is_right_or_refused(model_type, tmp_path):
    try:
        expected = logits(stock := build(model_type))
        assert expected.any()
    except Exception:
        assert model_type not in SERVED
        pytest.skip("stock transformers does not run it at this size")
    check_attention(model_type, stock, expected)
    check_fp8(stock, tmp_path)
