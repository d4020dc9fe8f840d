"""`use_gated_delta` against stock transformers, on toy models."""

import copy
import pickle

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from sdm_ops.transformers import use_gated_delta

from ..compare import relative_error
from . import toy_models

close = torch.testing.assert_close


def pair(model_type="qwen3_next"):
    stock = toy_models.stock_qwen(model_type)
    names = use_gated_delta(ours := copy.deepcopy(stock))
    assert names == ["model.layers.0.linear_attn", "model.layers.2.linear_attn"]
    return ours, stock


def tokens(*shape):
    return torch.randint(2, toy_models.VOCABULARY, shape)


def assert_same_training(models, logits):
    weights = torch.randn_like(logits[0])
    close(*logits, atol=1e-4, rtol=1e-4)
    found = [
        torch.autograd.grad((y * weights).sum(), [*model.parameters()], materialize_grads=True)
        for model, y in zip(models, logits, strict=True)
    ]
    assert max(relative_error(a, b) for a, b in zip(*found, strict=True) if b.any()) < 1e-3


class OurOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen |= {op.name()} if op.namespace == "sdm" else set()
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("model_type", ["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"])
def test_a_padded_batch_trains_and_generates_as_stock(model_type):
    models, ids = pair(model_type), tokens(2, 20)
    mask = (torch.arange(20) >= torch.tensor([[0], [7]])).long()
    for use_cache in (False, True):
        logits = [model(ids, mask, use_cache=use_cache).logits[mask == 1] for model in models]
        assert_same_training(models, logits)
    for options in ({}, dict(num_beams=2)):
        found = []
        for model in models:
            with OurOps() as ops:
                found.append(model.generate(ids, attention_mask=mask, max_new_tokens=5, **options))
            assert len(ops.seen) == (4 if model is models[0] else 0)
        assert torch.equal(*found)


MARKS = {
    "position_ids": torch.tensor([[*range(9), 0, *range(6)]]),
    "seq_idx": torch.tensor([[0] * 9 + [1] + [2] * 6], dtype=torch.int32),
    "cu_seq_lens_q": torch.tensor([0, 9, 10, 16], dtype=torch.int32),
}


@pytest.mark.parametrize("name", MARKS)
def test_packed_documents_give_what_stock_gives_each_alone(name):
    (ours, stock), ids = pair(), tokens(1, 16)
    ours.gradient_checkpointing_enable()
    marks = {key: MARKS[key] for key in ("position_ids", name)}
    alone = torch.cat([stock(part).logits for part in ids.split([9, 1, 6], 1)], 1)
    assert_same_training((ours, stock), (ours.train()(ids, **marks, use_cache=False).logits, alone))
    # With a cache, stock's attention sees across documents, so this looks at the first layer alone.
    with torch.no_grad():
        packed = ours.eval()(ids, **marks, use_cache=True, output_hidden_states=True)
        last = stock(ids[:, 10:], output_hidden_states=True)
    close(packed.hidden_states[1][:, 10:], last.hidden_states[1], atol=1e-4, rtol=1e-4)


def test_it_survives_copying_pickling_and_compiling():
    (ours, stock), ids = pair(), tokens(1, 8)
    assert use_gated_delta(ours) and ours.state_dict().keys() == stock.state_dict().keys()
    expected = stock(ids).logits
    for copied in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        ours.model.layers[0].linear_attn.A_log.data += 1  # which a copy must not read
        with OurOps() as ops:
            close(copied(ids).logits, expected, atol=1e-4, rtol=1e-4)
        assert "sdm::_gated_delta_scan_forward" in ops.seen

    def backend(graph, _):
        assert "gated_delta_scan" in graph.code
        return graph

    layer, x = copied.model.layers[0].linear_attn, torch.randn(1, 8, 64)
    close(torch.compile(layer, fullgraph=True, backend=backend)(x), layer(x))


def test_an_offloaded_model_works():
    from accelerate import cpu_offload

    stock, ids = pair()[1], tokens(1, 8)
    expected = stock(ids).logits
    use_gated_delta(cpu_offload(stock, execution_device="cpu"))
    with OurOps() as ops:
        close(stock(ids).logits, expected, atol=1e-4, rtol=1e-4)
    assert "sdm::_gated_delta_scan_forward" in ops.seen


def test_a_model_that_it_cannot_run_is_refused_and_left_as_it_was():
    with pytest.raises(ValueError, match=r"gated delta layers of Qwen3-Next.*got LlamaForCausalLM"):
        use_gated_delta(toy_models.build("llama"))
    model = toy_models.build("qwen3_next")
    model.model.layers[2].linear_attn.head_k_dim = 8
    with pytest.raises(ValueError, match=r"key_size of model\.layers\.2\.linear_attn"):
        use_gated_delta(model)
    assert "forward" not in vars(model.model.layers[0].linear_attn)


@pytest.mark.gpu
def test_it_follows_stock_in_bfloat16_on_a_gpu():
    (ours, stock), ids = pair("qwen3_5_text"), tokens(2, 150)
    expected = stock(ids).logits
    ours, ids = ours.cuda().bfloat16(), ids.cuda()
    first = ours(ids[:, :149], use_cache=True)
    with torch.no_grad():
        last = ours(ids[:, 149:], past_key_values=first.past_key_values).logits
    assert relative_error(torch.cat([first.logits, last], 1), expected) < 0.03
