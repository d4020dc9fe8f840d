"""The parts of the recall experiment."""

import dataclasses
from unittest import mock

import pytest
import torch

from sdm_ops.hybrid.kinds.memory import Banks
from sdm_ops.hybrid.language_model import LanguageModel
from sdm_ops.tools.bench import recall

CPU = torch.device("cpu")


def test_each_answer_stands_once_before_it_at_its_distance():
    (tokens, targets), distances = recall.recall_task(4, 256, CPU)
    asked = (targets != recall.IGNORED).nonzero().tolist()
    assert len(asked) == 4 * recall.MOST_PAIRS
    for row, at in asked:
        value_at = at - int(distances[row, at])
        assert (tokens[row, :at] == tokens[row, at]).nonzero().tolist() == [[value_at - 1]]
        assert tokens[row, value_at] == targets[row, at]


def test_recall_is_counted_by_distance():
    task = (_, targets), distances = recall.recall_task(16, 256, CPU)
    near = torch.nn.functional.one_hot(targets.where((distances < 32) & (targets > 0), 0), 256)
    shares = recall.recall_by_distance(lambda tokens: near, [task])
    assert shares == {2**i: float(2**i <= 32) for i in range(1, 9)}


def test_decoding_gives_the_loss_of_the_training_forward():
    """Every slot is selected, or a rounding could select another. The targets are what the model
    itself predicts, so the loss rises as soon as its memory is lost."""
    memory = recall.ARCHITECTURE.memory | dict(slots_per_head=16, num_writes=16, num_reads=16)
    model = LanguageModel(dataclasses.replace(recall.ARCHITECTURE, memory=memory)).eval()
    model.lm_head.weight.data *= 10
    (tokens, _), _ = recall.recall_task(2, 48, CPU)
    targets = model(tokens).argmax(-1)
    losses = recall.losses_by_pool(model, tokens, targets)
    assert list(losses.values()) == pytest.approx([losses["training forward"]] * 4, abs=0.02)
    with mock.patch.object(Banks, "advance", lambda state, layer, tokens, batch: 0 * tokens.v):
        assert recall.losses_by_pool(model, tokens, targets)["float32"] > losses["float32"] + 0.2
