"""The demo and bench commands."""

import json
import re

import pytest
import torch

from sdm_ops import bench, demo
from sdm_ops.bench.case import Case, Workload
from sdm_ops.cli import main

TEXT = "Grüße aus dem Speicher: the quick brown fox jumps over the lazy dog.\n" * 150


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit, match="2"):
        main([str(a) for a in arguments])
    return capsys.readouterr().err


def test_demo_learns_a_file_and_continues_it(tmp_path, capsys):
    (path := tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    assert main(["demo", str(path), "--steps", "120"]) == 0
    out, err = capsys.readouterr()
    assert float(re.search(r"Held-out loss: ([\d.]+)", out)[1]) < 0.2
    # Sampling makes slips, so this counts the short runs of the sample that are the file's.
    sample = out[-400:]
    assert sum(sample[i : i + 5] in TEXT for i in range(395)) > 200 and "step 120/120" in err
    assert ("No GPU found" in out) != torch.cuda.is_available()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_is_saved(tmp_path, encoding, newline):
    (path := tmp_path / "text.txt").write_text(TEXT, encoding=encoding, newline=newline)
    assert demo.read_text(path) == TEXT.encode()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "characters in .*, got 0"),
        (b"x" * 20001, "characters in .*, got more"),
        (TEXT.encode("utf-16"), "not UTF-8"),
        (("plain " * 999).encode("utf-16-le"), "not UTF-8"),
        (TEXT.encode("cp1252"), "not UTF-8"),
    ],
    ids=["missing", "empty", "too long", "utf-16", "utf-16 with no mark", "cp1252"],
)
def test_demo_names_what_is_wrong_with_a_file(tmp_path, capsys, monkeypatch, content, cause):
    monkeypatch.setattr(demo, "MAX_CHARACTERS", 20000)
    if content is not None:
        (tmp_path / "text.txt").write_bytes(content)
    assert re.search(cause, refusal(capsys, "demo", tmp_path / "text.txt"))


def test_bench_refuses_before_it_measures(capsys, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "train flagship" in refusal(capsys, "bench", "--case", "nothing")
    assert "directory that exists" in refusal(capsys, "bench", "--json", tmp_path / "no" / "x")
    assert "needs a CUDA GPU" in refusal(capsys, "bench", "memory")


def test_bench_does_not_time_a_wrong_result():
    wrong = Case(lambda: Workload([pytest.fail], lambda: {"y": float("nan")}, 1e-2, 1), 1.0)
    assert "WRONG" in bench.format_row({"case": "wrong", **bench._measure(wrong, None)})


@pytest.mark.gpu
def test_bench_writes_json(tmp_path, capsys):
    assert (
        main(["bench", "memory", "--case", "step B16", "--json", str(tmp_path / "out.json")]) == 0
    )
    (row,) = json.loads((tmp_path / "out.json").read_text())["cases"]
    # Other tests may share the card, so the times themselves prove nothing.
    assert row["correct"] and row["ceiling_share"] > 0 and row["baselines_us"]["PyTorch"] > 0
    assert "step B16" in capsys.readouterr().out
