"""The parts of the comparison between the memory and its alternatives."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from sdm_ops.hybrid.kinds.memory import Banks
from sdm_ops.tools.bench.comparison import measures
from sdm_ops.tools.bench.comparison.__main__ import Comparison
from sdm_ops.tools.bench.comparison.documents import IGNORED, draw, training_steps
from sdm_ops.tools.bench.comparison.recipe import RECIPE, Vocabulary
from sdm_ops.tools.bench.comparison.training import build, convert

from .compare import assert_close

WORDS = Vocabulary(subwords=32, keys=16, values=16)
TEXT = torch.arange(500) % WORDS.subwords
# Every slot is selected, or a rounding could select another.
TINY = RECIPE._replace(
    vocabulary=WORDS,
    sizes=dict(hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2),
    window=4,
    recurrent_layers=[1],
    narrower={"gated delta": 16, "memory": 8},
    memory=dict(num_heads=2, slots_per_head=16, num_writes=16, num_reads=16, output_gate=True),
    lengths=(8, 16),
    step_tokens=32,
    steps=2,
    tuning_steps=1,
)


def test_a_document_states_its_facts_then_has_text_and_then_asks_for_each():
    counts = [0, 1, 7, 16]
    tokens, targets, _ = draw(WORDS, TEXT, torch.tensor(counts), 64, choices=16)
    for n, row, wanted in zip(counts, tokens.tolist(), targets.tolist(), strict=True):
        stated, text, asked = row[: 2 * n], row[2 * n : 64 - 2 * n], row[64 - 2 * n :]
        facts = dict(zip(stated[::2], stated[1::2], strict=True))
        assert len(facts) == n and all(32 <= key < 48 <= value < 64 for key, value in facts.items())
        assert dict(zip(asked[::2], asked[1::2], strict=True)) == facts
        assert n < 7 or asked != stated
        assert text == [(text[0] + i) % 32 for i in range(len(text))]
        assert wanted[: 2 * n] == [IGNORED] * 2 * n
        assert wanted[2 * n :][: len(text[1:])] == text[1:]
        assert wanted[64 - 2 * n :] == [x for key in asked[::2] for x in (facts[key], IGNORED)]


def test_a_step_packs_as_many_tokens_of_each_length_and_early_ones_have_few_keys():
    tokens, _, positions = map(torch.cat, zip(*training_steps(TINY, TEXT, 128), strict=True))
    assert positions.tolist() == [[*range(8), *range(8), *range(16)]] * 128
    assert len(tokens.unique(dim=0)) == 128
    for part, choices in ((tokens[:64, :16], 4), (tokens[:64, 16:], 8), (tokens[64:, :16], 16)):
        expected = [first + i for first in (32, 48) for i in range(choices)]
        assert part[part >= 32].unique().tolist() == expected


def test_recall_counts_the_answers_alone():
    def knows_the_first_two_facts(tokens, use_cache, logits_to_keep):
        chosen = sum((tokens == tokens[:, [i]]) * tokens[:, [i + 1]] for i in (0, 2))
        return SimpleNamespace(logits=torch.eye(64)[chosen[:, -logits_to_keep:]])

    for facts, share in ((2, 1), (8, 0.25)):
        assert measures.recall(knows_the_first_two_facts, TINY, TEXT, 32, facts, 5) == share


def test_the_four_models_have_about_as_many_parameters():
    counts = [measures.parameters(build(RECIPE, name)) for name in RECIPE.models()]
    assert len(counts) == 4 and max(counts) < 1.01 * min(counts)
    assert "query_batchnorm" not in RECIPE.memory


@pytest.mark.parametrize("name", TINY.conversions())
def test_a_converted_model_is_its_source_within_the_window(name):
    source = build(TINY, "full attention")
    got, expected = (
        model(TEXT[None, :12]).logits
        for model in (convert(TINY, name, source.state_dict()), source)
    )
    assert_close(got[:, :4], expected[:, :4])
    assert (got - expected)[:, 4:].abs().amax(-1).min() > 1e-4


def test_every_model_is_trained_and_measured():
    trial = measures.Trial((4,), 2, (1, 4), 3, questions=4, held_out_tokens=50, decoded_facts=2)
    with mock.patch.multiple(measures, _WARMING_STEPS=1, _TIMED_STEPS=1, _TIMED_SCALE=1):
        results = Comparison(TINY, trial, TEXT).run_all(seeds=(0,))
    key_and_value, bank, matrices = (
        2 * 32 * 2,
        2 * 16 * (4 + 4 + 16 * 4),
        (2 * 16 * 16 + 3 * 96) * 4,
    )
    assert {name: run["state_bytes"] for name, (run,) in results.items()} == {
        "window": 2 * 4 * key_and_value,
        "full attention": 2 * 16 * key_and_value,
        "gated delta": 4 * key_and_value + matrices,
        "memory": 4 * key_and_value + bank,
        "cut, no memory": 2 * 4 * key_and_value,
        "cut, with memories": 2 * 4 * key_and_value + bank,
    }


@torch.no_grad()
def test_the_text_loss_is_the_mean_over_all_rows():
    model, rows = build(TINY, "window"), TEXT[:49].unfold(0, 17, 16)
    model.model.norm.weight *= 20
    expected = model(rows, labels=rows).loss.item()
    assert measures.text_loss(model, TINY, TEXT[:49]) == pytest.approx(expected)


@torch.no_grad()
def test_decoding_gives_the_loss_of_the_training_forward():
    """The targets are what the model predicts, so the loss rises as soon as its memory is lost."""
    model, tokens = build(TINY, "memory").eval(), torch.randint(64, (2, 24))
    model.model.norm.weight *= 20
    model.model.layers[-1].memory.Wo.weight.normal_()
    targets = model(tokens).logits.argmax(-1)
    losses = measures.losses_by_pool(model, tokens, targets)
    assert list(losses.values()) == pytest.approx([losses["training forward"]] * 4, abs=0.02)
    with mock.patch.object(Banks, "advance", lambda state, layer, tokens, batch: 0 * tokens.v):
        assert measures.losses_by_pool(model, tokens, targets)["float32"] > losses["float32"] + 0.2
