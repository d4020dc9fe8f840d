"""What programs call and users store keeps working. Add to tests/released, and never edit it."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import sdm_ops

from .compare import assert_close

RELEASED = Path(__file__).parent / "released"
STORED = torch.load(RELEASED / "stored_0.1.0.pt", weights_only=True)


def test_every_public_op_is_recorded_and_still_takes_its_released_arguments():
    lines = [
        line for path in RELEASED.glob("schemas*.txt") for line in path.read_text().splitlines()
    ]
    schemas = list(map(torch._C.parse_schema, lines))
    registered = {n[5:] for n in torch._C._dispatch_get_all_op_names() if n.startswith("sdm::")}
    assert {schema.name[5:] for schema in schemas} == {
        name for name in registered if name[0] != "_"
    }
    for released in schemas:
        current = getattr(torch.ops.sdm, released.name[5:]).default._schema
        assert current.is_backward_compatible_with(released), released


def test_a_stored_layout_multiplies(device):
    layout, kept = STORED["layout"].to(device), STORED["mask"].kron(torch.ones(1, 16, 16))
    a, b = torch.randn(1, 2, 48, 144), torch.randn(1, 2, 144, 8)
    got = sdm_ops.blocksparse_dsd(layout.pack(a.to(device)), b.to(device), layout)
    assert_close(got, (a * kept).double() @ b.double())


def test_a_stored_layout_with_a_capacity_multiplies(device):
    stored = torch.load(RELEASED / "layout_0.2.0.pt", weights_only=True)
    layout, kept = stored["layout"].to(device), stored["mask"].kron(torch.ones(1, 16, 16))
    a, b = torch.randn(1, 2, 48, 144), torch.randn(1, 2, 144, 8)
    got = sdm_ops.blocksparse_dsd(layout.pack(a.to(device)), b.to(device), layout)
    assert layout.sizes[0] == 2
    assert_close(got, (a * kept).double() @ b.double())


def test_a_stored_fp8_layer_loads():
    stored, blank = STORED["fp8_linear"], sdm_ops.fp8_quantize(torch.zeros(16, 144), 128)
    layer = sdm_ops.FP8Linear.from_quantized(*blank, torch.zeros(16))
    layer.load_state_dict(stored)
    weight = stored["weight"].double() * stored["weight_scale_inv"][0, torch.arange(144) // 128]
    assert_close(layer(torch.eye(144)), weight.T + stored["bias"])


@pytest.fixture
def pickled():
    """Whole objects, which name the modules of their classes, and what 0.1.0 computed with them."""
    return torch.load(RELEASED / "pickled_0.1.0.pt", weights_only=False)


@pytest.mark.parametrize("name", ["memory", "linear", "frozen"])
def test_a_pickled_layer_gives_its_result(pickled, name):
    assert_close(pickled[name](pickled["x"]), pickled["results"][name])


def test_a_pickled_config_builds_the_layer_that_was_stored(pickled):
    layer = sdm_ops.SparseDeltaMemory(pickled["config"]).eval()
    layer.load_state_dict(pickled["memory"].state_dict())
    assert_close(layer(pickled["x"]), pickled["results"]["memory"])


def test_a_pickled_memory_layer_serves(pickled):
    layer = pickled["memory"]
    got = layer.step(pickled["x"], layer.new_pool(2), torch.arange(2))
    assert_close(got, pickled["results"]["memory"])


def test_pickled_layouts_multiply(pickled):
    values, dense, expected = pickled["values"], pickled["dense"], pickled["results"]["product"]
    assert_close(sdm_ops.blocksparse_dsd(values, dense, pickled["layout"]), expected)
    assert_close(pickled["matmul"](values, dense), expected)


def test_a_pickled_cache_keeps_its_keys_and_grows(pickled):
    cache, keys = pickled["cache"], pickled["keys"]
    got, _ = cache.update(keys[:, :, :1], keys[:, :, :1], 0)
    assert torch.equal(got, torch.cat([keys, keys[:, :, :1]], 2))


def test_an_exported_program_runs(pickled):
    program = torch.export.load(RELEASED / "exported_0.1.0.pt2").module()
    y = pickled["results"]["memory"]
    for got, name in zip(program(pickled["x"]), ("linear", "frozen"), strict=True):
        assert_close(got, pickled[name](y))


@pytest.mark.parametrize("release", ["0.2.0", "0.3.0"])
def test_a_saved_hybrid_gives_its_logits(release):
    from transformers import AutoModelForCausalLM

    import sdm_ops.models  # noqa: F401

    folder = RELEASED / f"hybrid_{release}"
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    tokens, logits = torch.load(folder / "results.pt")
    assert not any(report.values())
    torch.testing.assert_close(model(tokens).logits, logits, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_a_saved_fp8_model_gives_its_logits():
    from transformers import AutoModelForCausalLM

    from sdm_ops.transformers import use_fp8_linear

    from .integrations.toy_models import load_fp8

    model = load_fp8(AutoModelForCausalLM, RELEASED / "fp8_0.3.0", dequantize=False)
    tokens, logits = torch.load(RELEASED / "fp8_0.3.0/results.pt")
    assert len(use_fp8_linear(model)) == 7
    torch.testing.assert_close(model(tokens).logits, logits, atol=1e-4, rtol=1e-4)


def test_a_folder_keeps_its_meaning_where_it_has_fields_that_its_release_ignored(tmp_path):
    from sdm_ops.models import SDMHybridForCausalLM

    folder = shutil.copytree(RELEASED / "hybrid_0.2.0", tmp_path / "hybrid")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | dict(qk_norm=True, hidden_dropout=0.1)))
    tokens, logits = torch.load(folder / "results.pt")
    got = SDMHybridForCausalLM.from_pretrained(folder)(tokens).logits
    torch.testing.assert_close(got, logits, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_a_pickled_hybrid_goes_on_from_its_pickled_caches():
    stored = torch.load(RELEASED / "pickled_0.2.0.pt", weights_only=False)
    model, tokens, mask, logits = (stored[x] for x in ("model", "tokens", "mask", "logits"))
    assert_close(model(tokens, mask).logits[mask == 1], logits[mask == 1])
    swap = torch.tensor([1, 0])
    for cache in (stored["cache"], stored["cache_of_forward"]):
        cache.batch_select_indices(swap)
        got = model(tokens[swap, 6:], mask[swap], past_key_values=cache).logits
        assert_close(got, logits[swap, 6:])
    keys = stored["keys"]
    assert torch.equal(stored["paged"].update(keys, keys, 0)[1], torch.cat([2 * keys, keys], 2))


@torch.no_grad()
def test_every_kind_of_layer_goes_on_from_its_pickled_state():
    stored = torch.load(RELEASED / "pickled_0.3.0.pt", weights_only=False)
    model, tokens, logits, keys = (stored[x] for x in ("model", "tokens", "logits", "keys"))
    for earlier in (dict(past_key_values=stored["cache"]), dict(state=stored["state"])):
        got = model(tokens[:, 6:], **earlier).logits
        torch.testing.assert_close(got, logits[:, 6:], atol=1e-4, rtol=1e-4)
    for layer, pool, y in stored["layers"]:
        assert_close(layer.step(stored["x"][:, 6:], pool, torch.arange(2)), y[:, 6:])
    assert torch.equal(stored["paged"].update(keys, keys, 0)[1], torch.cat([2 * keys, keys], 2))


@pytest.mark.parametrize("release", ["0.2.0", "0.3.0"])
@torch.no_grad()
def test_an_exported_program_with_pools_runs(release):
    """0.2.0's has a journal. 0.3.0's has a compact pool, a gated delta net and attention."""
    arguments, expected = torch.load(RELEASED / f"exported_{release}_results.pt")
    program = torch.export.load(RELEASED / f"exported_{release}.pt2").module()
    for got, result in zip(program(*arguments), expected, strict=True):
        assert_close(got, result)
