"""Every causal model that transformers can build at toy size gives stock's result, or a refusal.

docs/families.md records which. To write its table again, run
`python -m tests.integrations.test_every_model`.
"""

import copy
import functools
import re
import tempfile

import pytest
import torch
import transformers
from packaging.version import Version

from sdm_ops import FP8Linear
from sdm_ops.gemm.reference import dequantize
from sdm_ops.transformers import PagedCache, use_fp8_linear
from sdm_ops.transformers.experts import run_experts

from ..compare import relative_error
from ..processes import ROOT
from .toy_models import MODEL_TYPES, VOCABULARY, build, load_fp8

pytestmark = pytest.mark.filterwarnings("ignore")

MASK = (torch.arange(14) >= torch.tensor([[0], [3]])).long()
IDS = torch.randint(3, VOCABULARY, MASK.shape, generator=torch.Generator().manual_seed(0)) * MASK

PAGE = ROOT / "docs" / "families.md"
PARTS = ["Attention", "With `PagedCache`", "Training", "Experts", "`use_fp8_linear`"]
RECORDED_RELEASE = "5.27"
WORKS, REFUSED, ABSENT = "yes", "refused", "none"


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


def check_attention(stock, expected):
    ours = functools.cache(lambda: on_our_attention(stock))
    for options in ({}, dict(past_key_values=PagedCache())):
        try:
            got = logits(ours(), **options)
        except ValueError as refusal:
            explained = re.search("sdm_ops|not used by the model|head size", str(refusal))
            assert explained, refusal
            yield REFUSED
        else:
            assert relative_error(got[:, 0], expected[:, 0]) < 1e-4, options
            if relative_error(got, expected) >= 1e-4:  # stock's own result must depend on padding
                assert relative_error(logits(stock, padding=5), expected) >= 1e-4, options
            yield WORKS


@torch.enable_grad()
def check_training(stock):
    """On rows that are padded at the end, and on packed ones. Dropout stays off."""
    live = MASK.flip(1).bool()
    padded = dict(input_ids=IDS.flip(1), attention_mask=live.long())
    packed = dict(input_ids=IDS[:1], position_ids=torch.arange(14)[None] % 9)

    def gradients(model, given, live):
        logits = model(**given, use_cache=False).logits[live]
        loss = logits.log_softmax(-1)[:, 5].sum()
        learned = [x for x in model.parameters() if x.requires_grad]
        found = torch.autograd.grad(loss, learned, materialize_grads=True)
        return torch.cat([x.flatten() for x in found])

    outcome = ABSENT
    for given in ((padded, live), (packed, live[:1])):
        try:
            expected = gradients(stock, *given)
        except Exception:
            continue
        try:
            assert relative_error(gradients(on_our_attention(stock), *given), expected) < 1e-3
        except (ValueError, RuntimeError) as refusal:
            assert re.search("sdm_ops|head size|no autograd formula", str(refusal)), refusal
            return REFUSED
        outcome = WORKS
    return outcome


def check_experts(stock):
    """Each layer alone, on the inputs that stock gave it, since a rounding may change a route."""
    calls = []
    layers = [x for x in stock.modules() if hasattr(x, "is_concatenated")]
    hooks = [
        x.register_forward_hook(lambda *call: calls.append(call), with_kwargs=True) for x in layers
    ]
    logits(stock)
    for hook in hooks:
        hook.remove()
    for layer, arguments, options, expected in calls[: len(layers)]:
        try:
            got = run_experts(layer, *arguments, **options)
        except ValueError as refusal:
            assert "sdm_ops" in str(refusal)
            return REFUSED
        assert relative_error(got, expected) < 0.1
    return WORKS if calls else ABSENT


def check_fp8(stock, folder):
    """With exact products, rounding cannot hide a misread weight, or be amplified by a router."""
    converted = copy.deepcopy(stock)
    for name in (names := use_fp8_linear(converted)):
        layer = converted.get_submodule(name)
        weight = dequantize(*layer.operands(), torch.float32)
        stock.get_submodule(name).weight = torch.nn.Parameter(weight)
    assert logits(converted).isfinite().all()
    converted.save_pretrained(folder)

    def exact(layer, x):
        weight = dequantize(*layer.operands(), torch.float32)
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
    return WORKS if names else ABSENT


@torch.no_grad()
def outcomes(model_type, folder):
    """One for each of PARTS, or None where stock transformers does not run it at this size."""
    try:
        expected = logits(stock := build(model_type))
        assert expected.any()
    except Exception:
        return None
    attention = *check_attention(stock, expected), check_training(stock)
    return (*attention, check_experts(stock), check_fp8(stock, folder))


def recorded_outcomes():
    rows = [
        line.strip("| ").split(" | ") for line in PAGE.read_text().splitlines() if "| `" in line
    ]
    return {name.strip("`"): row[:-1] for row in rows[1:] for name in row[-1].split(", ")}


@pytest.mark.parametrize("model_type", MODEL_TYPES)
@pytest.mark.slow
def test_a_model_is_right_or_refused_and_what_worked_still_does(model_type, tmp_path):
    found, recorded = outcomes(model_type, tmp_path), recorded_outcomes().get(model_type)
    if recorded and Version(transformers.__version__) >= Version(RECORDED_RELEASE):
        assert found, "it no longer builds"
        lost = [
            p for p, was, now in zip(PARTS, recorded, found, strict=True) if was == WORKS != now
        ]
        assert not lost
    if not found:
        pytest.skip("stock transformers does not run it at this size")


def test_the_record_has_every_kind_of_model():
    """Plain, windowed, latent, KV-sharing and hybrid, with states beside or between."""
    for name in ("llama", "gemma3_text", "deepseek_v3", "gemma4_text", "qwen3_5_text", "falcon_h1"):
        assert recorded_outcomes()[name][:2] == [WORKS, WORKS]


def write_table():
    groups = {}
    for model_type in MODEL_TYPES:
        with tempfile.TemporaryDirectory() as folder:
            if found := outcomes(model_type, folder):
                groups.setdefault(found, []).append(f"`{model_type}`")
    rows = [[*PARTS, "Model types"], ["---"] * (len(PARTS) + 1)]
    rows += [[*found, ", ".join(groups[found])] for found in sorted(groups, reverse=True)]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    PAGE.write_text(re.sub(r"(^\|.*\n)+", table, PAGE.read_text(), flags=re.MULTILINE))


if __name__ == "__main__":
    write_table()
