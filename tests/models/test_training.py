"""The model's forward without a cache: against Phi-3's, and against each document alone."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    Phi3Config,
    Phi3ForCausalLM,
    Qwen3Config,
    Qwen3ForCausalLM,
)

from sdm_ops.hybrid.language_model import LanguageModel
from sdm_ops.models import SDMHybridCache, SDMHybridForCausalLM, SDMHybridModel

from ..compare import relative_error
from .tiny import FIELDS, MEMORY, cache_of, of_every_kind, tiny, tokens

close = torch.testing.assert_close


def gradients(model, loss):
    return torch.cat([x.flatten() for x in torch.autograd.grad(loss, list(model.parameters()))])


@pytest.mark.parametrize("window", [None, 5])
def test_without_a_memory_it_is_a_stock_model(window):
    """Phi-3 is Mistral with fused projections."""
    model, ids = tiny(torch.float32, memory_layers=[], sliding_window=window), tokens(2, 12)
    fields = {name: x for name, x in FIELDS.items() if "memory" not in name}
    stock = Phi3ForCausalLM(Phi3Config(**fields | dict(sliding_window=window, rms_norm_eps=1e-6)))
    stock.load_state_dict(model.state_dict())
    got, expected = (m(ids, labels=ids, output_hidden_states=True) for m in (model, stock.eval()))
    for name in ("loss", "logits", "hidden_states"):
        close(got[name], expected[name], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "rope",
    [
        dict(rope_type="default"),
        dict(rope_type="linear", factor=3.0),
        dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0),
        dict(rope_type="yarn", factor=4.0),
        dict(rope_type="yarn", factor=4.0, mscale=0.7, mscale_all_dim=1.0, truncate=False),
    ],
    ids=str,
)
def test_with_qk_norm_layer_types_and_scaled_rope_it_is_qwen3(rope):
    if rope["rope_type"] in ("llama3", "yarn"):
        rope = rope | dict(original_max_position_embeddings=64)
    types = ["sliding_attention", "full_attention", "sliding_attention"]
    shared = dict(layer_types=types, head_dim=16, max_position_embeddings=256, rope_parameters=rope)
    fields = {name: x for name, x in FIELDS.items() if "memory" not in name} | shared
    stock = Qwen3ForCausalLM(Qwen3Config(**fields, use_sliding_window=True)).eval()
    for name, weight in stock.named_parameters():
        if "norm" in name:
            weight.data.uniform_(0.5, 1.5)
    model, state = tiny(torch.float32, memory_layers=[], qk_norm=True, **shared), stock.state_dict()
    for joined, parts in (("qkv", "qkv"), ("gate_up", ["gate", "up"])):
        for key in [key for key in model.state_dict() if joined in key]:
            state[key] = torch.cat([state.pop(key.replace(joined, part)) for part in parts])
    model.load_state_dict(state)
    ids, cache = tokens(2, 40), SDMHybridCache()
    pieces = [model(part, past_key_values=cache).logits for part in ids.split(13, 1)]
    for got in (model(ids).logits, torch.cat(pieces, 1)):
        close(got, stock(ids).logits, atol=1e-4, rtol=1e-4)


def test_the_plain_pytorch_model_has_the_same_weights_and_logits():
    model, ids = of_every_kind(torch.float32), tokens(2, 12)
    plain = LanguageModel(model.config.architecture())
    plain.load_state_dict(model.state_dict())
    assert torch.equal(plain(ids), model(ids).logits)


def test_a_gated_delta_net_is_initialised_saved_and_spared_from_weight_decay(tmp_path):
    model, ids = of_every_kind(torch.float32), tokens(2, 12)
    net = model.model.layers[3].linear_attn
    assert (net.norm.weight == 1).all() and 0.2 < net.conv_weight.std() < 0.4
    assert (net.A_log.exp() <= 16).all() and (net.dt_bias < -2).all()
    assert "model.layers.3.linear_attn.A_log" in model.no_weight_decay()
    net.norm.weight.data.normal_()
    model.save_pretrained(tmp_path)
    assert torch.equal(
        AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits, model(ids).logits
    )
    model.config.layer_types = model.config.layer_types[::-1]
    with pytest.raises(ValueError, match="layer_types to keep the linear_attention layers"):
        model(ids)


# A row is pieces: documents of a positive length, and padding of a negative one.
ROWS = st.lists(st.sampled_from([1, 2, 7, 12, -1, -4]), min_size=1, max_size=4)


@pytest.mark.parametrize("window", [None, 5])
@settings(max_examples=15)
@given(st.lists(ROWS, min_size=1, max_size=3))
def test_padding_and_packing_reach_no_other_token(window, rows):
    model, T = of_every_kind(sliding_window=window), max(sum(map(abs, row)) for row in rows)
    ids, weights = tokens(len(rows), T), torch.randn(len(rows), T, 50, dtype=torch.float64)
    mask, positions = torch.zeros_like(ids), torch.zeros_like(ids)
    expected = torch.zeros_like(weights) + 0 * sum(x.sum() for x in model.parameters())
    for b, row in enumerate(rows):
        for i, length in enumerate(row):
            if length > 0:
                at = b, slice(first := sum(map(abs, row[:i])), first + length)
                mask[at], positions[at] = 1, torch.arange(length)
                expected[at] += model(ids[at][None]).logits[0]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sdm_ops.attention.varlen.reference._STRIP", 8)
        got = model(ids, mask, positions).logits * mask[..., None]
    close(got, expected)
    close(*(gradients(model, (x * weights).sum()) for x in (got, expected)))


DOCUMENTS = {
    "position_ids": torch.tensor([[0, 1, 2, 3, 4, 0, 0, 1, 2]]),
    "attention_mask": torch.tensor([[1, 1, 1, 1, 1, 2, 3, 3, 3]]),
    "seq_idx": torch.tensor([[0, 0, 0, 0, 0, 1, 2, 2, 2]], dtype=torch.int32),
    "cu_seq_lens_q": torch.tensor([0, 5, 6, 9], dtype=torch.int32),
}


@pytest.mark.parametrize("name", DOCUMENTS)
def test_documents_stay_apart_however_they_are_marked(name):
    model, ids, marks = of_every_kind(), tokens(1, 11), {name: DOCUMENTS[name]}
    alone = [model(document).logits for document in ids.split([5, 1, 5], 1)]
    packed = model(ids[:, :9], **marks)
    following = model(ids[:, 9:], past_key_values=cache_of(packed))  # the last document goes on
    close(torch.cat([packed.logits, following.logits], 1), torch.cat(alone, 1))
    with pytest.raises(ValueError, match=f"{name} of one document"):
        model(ids[:, :9], **marks, past_key_values=SDMHybridCache())


def test_a_gap_in_the_positions_starts_no_document():
    model, ids, cache = tiny(), tokens(1, 5), SDMHybridCache()
    positions = torch.tensor([[0, 1, 2, 10, 11]])
    steps = [model(ids[:, [t]], None, positions[:, [t]], cache).logits for t in range(5)]
    close(model(ids, position_ids=positions).logits, torch.cat(steps, 1))


@pytest.mark.parametrize("given_positions", [False, True])
def test_padding_on_either_side_needs_only_the_mask(given_positions):
    model, ids = tiny(), tokens(2, 12)
    mask = torch.tensor([[0] * 4 + [1] * 8, [1] * 7 + [0] * 5])
    got = model(ids, mask, torch.arange(12)[None] if given_positions else None).logits
    close(got[0, 4:], model(ids[:1, 4:]).logits[0], atol=1e-5, rtol=1e-5)  # float32 angles
    close(got[1, :7], model(ids[1:, :7]).logits[0])


def test_padding_in_the_middle_is_left_out():
    model, ids = tiny(), tokens(1, 12)
    mask = torch.tensor([[1] * 4 + [0] * 3 + [1] * 5])
    close(model(ids, mask).logits[mask == 1], model(ids[mask == 1][None]).logits[0])


@pytest.mark.parametrize("window", [None, 200])
def test_no_tensor_has_the_length_squared(window):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, op, _, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            self.size = max(self.size, result.numel() if torch.is_tensor(result) else 0)
            return result

    model, ids = tiny(torch.float32, sliding_window=window, memory_layers=[]), tokens(1, 2048)
    with Largest() as largest:
        model(ids, position_ids=torch.arange(2048)[None] % 1500, labels=ids).loss.backward()
    assert 0 < largest.size <= 2048**2 // 8


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_the_kernels_follow_the_cpu_under_autocast(compiled):
    # Every slot is selected, or a rounding could select another.
    memory = MEMORY | dict(num_writes=64, num_reads=64)
    fields = dict(head_dim=32, sliding_window=150, memory=memory, num_hidden_layers=2)
    model, ids = tiny(torch.float32, **fields).cuda().train(), tokens(2, 300).cuda()
    positions = torch.arange(300, device="cuda")[None] % 170
    mask = torch.arange(300, device="cuda") >= torch.tensor([[0], [40]], device="cuda")

    def run(forward, device):
        given = [x.to(device) for x in (ids, mask, positions)]
        with torch.autocast("cuda", torch.bfloat16):
            outputs = forward(*given, labels=given[0].where(given[1], -100))
        return outputs.logits[given[1]], gradients(model, outputs.loss)

    got = run(torch.compile(model, fullgraph=True) if compiled else model, "cuda")
    for a, b in zip(got, run(model.cpu(), "cpu"), strict=True):
        assert relative_error(a, b) < 0.03


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_changes_no_gradient(reentrant):
    model, ids, found = tiny().train(), tokens(2, 12), []
    for _ in range(2):
        model.zero_grad()
        model(ids, position_ids=torch.arange(12)[None] % 7, labels=ids).loss.backward()
        found.append([x.grad for x in model.parameters()])
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    close(*found)


@pytest.mark.parametrize(("packed", "train"), [(False, False), (True, True)])
def test_it_compiles_whole(packed, train):
    model, ids = (
        of_every_kind(torch.float32, fp8=train).train(train),
        tokens(2, 12),
    )
    if train:
        model.gradient_checkpointing_enable()
    inputs = dict(attention_mask=ids > 5, position_ids=torch.arange(12)[None] % 7) if packed else {}
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    got, expected = (m(ids, **inputs, labels=ids).loss for m in (compiled, model))
    close(got, expected)
    close(gradients(model, got), gradients(model, expected))


@pytest.mark.parametrize("tied", [False, True])
def test_a_saved_model_opens_as_it_was(tmp_path, tied):
    memory = MEMORY | dict(query_batchnorm=True, normalize_readings=True)
    model, ids = (
        tiny(torch.float32, tie_word_embeddings=tied, memory=memory, fp8=True),
        tokens(2, 9),
    )
    model.train()(ids)  # which moves the batch norms' statistics
    model.eval().save_pretrained(tmp_path)
    opened = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert type(opened) is SDMHybridForCausalLM and (tmp_path / "model.safetensors").exists()
    close(opened.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert (opened.lm_head.weight is opened.model.embed_tokens.weight) == tied
    assert torch.equal(opened(ids).logits, model(ids).logits)
    assert type(AutoModel.from_pretrained(tmp_path)) is SDMHybridModel


def test_a_missing_weight_is_named_and_initialised_alone(tmp_path):
    model, name = tiny(torch.float32), "model.layers.1.memory.A_log"
    kept = {key: x for key, x in model.state_dict().items() if key != name}
    model.save_pretrained(tmp_path, state_dict=dict(kept))
    opened, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    found = opened.state_dict()
    assert list(report["missing_keys"]) == [name] and (found.pop(name).exp() <= 16).all()
    close(found, kept, atol=0, rtol=0)


def test_a_model_from_the_meta_device_initialises_every_weight():
    with torch.device("meta"):
        model = SDMHybridForCausalLM(tiny().config)
    for x in model.to_empty(device="cpu").parameters():
        x.data.fill_(torch.nan)
    model.init_weights()
    assert all(x.isfinite().all() for x in model.parameters())


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(("initializer_range", "expected"), [(0.02, 64**-0.5), (0.5, 0.5)])
def test_a_narrow_model_starts_with_embeddings_of_unit_length(tied, initializer_range, expected):
    model = tiny(initializer_range=initializer_range, tie_word_embeddings=tied)
    assert model.model.embed_tokens.weight.std().item() == pytest.approx(expected, rel=0.05)


def test_the_decay_parameters_are_named():
    assert tiny().no_weight_decay() == {f"model.layers.1.memory.{x}" for x in ("A_log", "dt_bias")}


@pytest.mark.parametrize(
    "inputs",
    [
        dict(attention_mask=torch.ones(1, 1, 4, 4)),
        dict(position_ids=torch.arange(3)[None]),
        dict(inputs_embeds=torch.zeros(1, 4, 64)),
        dict(output_attentions=True),
    ],
    ids=lambda inputs: next(iter(inputs)),
)
def test_a_bad_input_is_named(inputs):
    with pytest.raises(ValueError, match=next(iter(inputs))):
        tiny()(tokens(1, 4), **inputs)
