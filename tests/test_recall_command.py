"""`sdm-ops recall`."""

import json
import re
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch
import transformers
from tqdm import tqdm

from sdm_ops.tools.cli import main
from sdm_ops.tools.recall.measure import measure
from sdm_ops.tools.recall.task import Task

from .models.quick_start import byte_tokenizer
from .models.tiny import tiny

TASK = Task(lambda text: list(text.encode()), [1])


class Copier(torch.nn.Module):
    """On bytes. It goes on as the last 14 did before, if those lie within its reach."""

    device, config = "cpu", transformers.PreTrainedConfig()

    def __init__(self, reach):
        super().__init__()
        self.reach = reach

    def forward(self, tokens, use_cache):
        text, chosen = bytes(tokens[0].tolist()), []
        for end in range(1, len(text) + 1):
            at = text.rfind(text[max(end - 14, 0) : end], max(end - self.reach, 0), end - 1)
            chosen.append(0 if at < 0 or end < 14 else text[at + 14])
        return SimpleNamespace(logits=torch.nn.functional.one_hot(torch.tensor([chosen]), 256))


def test_the_filler_stands_between_the_facts_and_their_answers():
    prompt = TASK.prompt(facts=6, distance=100, seed=3)
    facts = list(re.finditer(rb"\nThe code of \w{6} is( \d{4})\.", bytes(prompt.tokens)))
    stated, asked = facts[:6], facts[6:]
    assert stated[0].start() == 1 and asked[0].start() - stated[-1].end() == 100
    assert len({x[0] for x in asked} & {x[0] for x in stated}) == 4
    assert prompt.answers == [slice(*x.span(1)) for x in asked]


@pytest.mark.parametrize(("distance", "expected"), [(50, 1), (300, 0)])
def test_a_model_recalls_only_what_lies_in_its_reach(distance, expected):
    prompts = [TASK.prompt(4, distance, seed) for seed in range(3)]
    found = measure(Copier(reach=300), prompts, tqdm(disable=True))
    assert (found["recall"], found["questions"]) == (expected, 12)


@pytest.mark.parametrize("kind", ["hybrid", "gpt2"])
def test_the_table_the_record_and_the_chart(tmp_path, monkeypatch, capsys, kind):
    sizes = dict(vocab_size=256, max_position_embeddings=400)
    if kind == "hybrid":
        model = tiny(torch.float32, **sizes)
    else:
        config = transformers.GPT2Config(**sizes, n_embd=16, n_layer=1, n_head=1)
        model = transformers.GPT2LMHeadModel(config)
    monkeypatch.chdir(tmp_path)
    model.save_pretrained(name := "a <b> & é")
    command = ["recall", name, "--distances", "500", "20", "--facts", "2", "--trials", "2"]
    with pytest.raises(SystemExit):
        main(command)
    assert "tokenizer" in capsys.readouterr().err
    byte_tokenizer(tmp_path / "bytes").save_pretrained(name)
    assert main(command) == 0

    near, far = json.loads((tmp_path / "recall.json").read_text())["by_distance"]
    assert (near["distance"], near["questions"], near["recall"], far["recall"]) == (20, 8, 0, None)
    assert [0 < x <= 1 for x in near["written"].values()] == [True] * (kind == "hybrid")
    assert re.search(r"500 +\d+ +0 +too long", capsys.readouterr().out)
    assert list(ElementTree.parse("recall.svg").getroot().itertext()).count(name) == 2


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "config.json"),
        ("--facts 9000", "at most 8192"),
        ("--chart missing/a.svg", "directory that exists"),
        ("--chart recall.json", "two files"),
    ],
)
def test_a_bad_command_writes_nothing(tmp_path, monkeypatch, capsys, flags, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit):
        main(["recall", ".", *flags.split()])
    assert cause in capsys.readouterr().err and not any(tmp_path.iterdir())
