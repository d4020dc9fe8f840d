"""How the example script reads and packs text, and its options."""

import json
import runpy
import sys
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from ..processes import ROOT
from .quick_start import byte_tokenizer
from .tiny import tiny

datasets = pytest.importorskip("datasets")


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return SimpleNamespace(**runpy.run_path(str(ROOT / "docs/examples/train.py")))


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return byte_tokenizer(tmp_path_factory.mktemp("bytes"))


def lines(*records):
    return "".join(json.dumps(x, ensure_ascii=False) + "\n" for x in records)


def documents_in(rows):
    """The text of each piece that attends only to itself."""
    pieces = []
    for row in rows:
        for token, is_live, position, label in zip(*row.values(), strict=True):
            assert label == (token if is_live and position else -100)
            pieces += [b""] if is_live and position == 0 else []
            pieces[-1] += bytes([token] * is_live)
    return [piece.decode() for piece in pieces]


def test_files_as_users_save_them_are_packed_with_their_boundaries(tmp_path, script, tokenizer):
    (folder := tmp_path / "notes [1]" / "more").mkdir(parents=True)
    text = lines(dict(body="héllo", id=1), dict(body=" "), dict(body="one\ntwo three four"))
    (folder / "a.JSONL").write_bytes((text + "\n").replace("\n", "\r\n").encode("utf-8-sig"))
    (folder / "b [draft].txt").write_bytes("x\r\n\r\ny".encode("utf-8-sig"))
    (folder / "c.jsonl").write_text(lines(dict(body="last words", id="x")))
    for name in ("picture.png", "._b.txt"):
        (folder / name).write_bytes(b"\xff")
    rows = script.read_rows(script.Options(folder.parent, "body", length=16), tokenizer)
    assert documents_in(rows) == ["héllo", "one\ntwo th", "ree four", "x\n\ny", "last", " words"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", b"", "is empty"),
        ("a.txt", b" \n", "has no text"),
        ("a.jsonl", b"\n", "JSON Lines"),
        ("a.txt", "héllo".encode("latin-1"), "not UTF-8"),
        ("a.txt", "hello".encode("utf-16"), "not UTF-8"),
        ("a.jsonl", lines(dict(text="héllo")).encode("latin-1"), "not UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "JSON Lines"),
        ("a.jsonl", lines(dict(body="a")).encode(), "no column 'text'.*body"),
        ("a.jsonl", lines(dict(text="a"), dict(body="a")).encode(), "missing"),
        ("a.txt", None, "no file"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, script, tokenizer, name, content, cause):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(SystemExit, match=f"{name} .*{cause}"):
        script.read_rows(script.Options(tmp_path / name), tokenizer)


def test_a_huge_text_is_refused_unread(tmp_path, script, tokenizer):
    with open(tmp_path / "a.txt", "wb") as file:
        file.truncate(script.MAX_TEXT_BYTES + 1)
    with pytest.raises(SystemExit, match="split it"):
        script.read_rows(script.Options(tmp_path / "a.txt"), tokenizer)


def test_a_config_must_have_room_for_the_tokenizer(tmp_path, script, tokenizer):
    options = script.Options(None, config=str(tmp_path))
    tiny(vocab_size=256).config.save_pretrained(tmp_path)
    assert script.make_model(options, tokenizer).config.memory_layers == [1]
    tiny().config.save_pretrained(tmp_path)
    with pytest.raises(SystemExit, match="256 tokens"):
        script.make_model(options, tokenizer)


def test_a_small_model_has_a_memory(script, tokenizer):
    options = script.Options(None, hidden_size=64, layers=3, slots=64)
    assert script.make_model(options, tokenizer).config.memory_layers == [2]


def test_tuning_only_the_memories_with_evaluation(tmp_path, script, tokenizer, monkeypatch):
    model = tiny(torch.float32, vocab_size=256, memory_placement="beside")
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "start")
    (tmp_path / "a.jsonl").write_text(lines(*[dict(text=f"line {i:03}") for i in range(8)]))
    flags = "--model start --text a.jsonl --output_dir out --length 16 --max_steps 2 --use_cpu"
    flags += " --only_memory --do_eval --logging_steps 1 --gradient_checkpointing"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py", *flags.split()])
    script.main()

    before, after = (load_file(f"{name}/model.safetensors") for name in ("start", "out"))
    moved = {name for name in before if not torch.equal(before[name], after[name])}
    assert moved == {name for name in before if ".memory." in name}
    model.load_state_dict(after)
    held_out = torch.tensor([list(b"line 006"), list(b"line 007")])
    found = json.loads((tmp_path / "out/eval_results.json").read_text())["eval_loss"]
    assert found == pytest.approx(model(held_out, labels=held_out).loss.item(), abs=1e-4)
    log = json.loads((tmp_path / "out/checkpoint-2/trainer_state.json").read_text())["log_history"]
    assert 0 < log[0]["memory1/slots_written"] <= 1
