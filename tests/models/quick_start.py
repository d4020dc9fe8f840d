"""Runs the README's quick start as it is written, in a folder where the model's name is a toy's."""

import json
import os
import re
import subprocess
import sys
import textwrap

import torch
import transformers

from sdm_ops.hybrid.language_model import LanguageModel
from sdm_ops.tools import demo
from sdm_ops.tools.demo.model import save
from sdm_ops.tools.demo.train import CPU_RECIPE

from ..processes import ROOT


def byte_tokenizer(folder):
    save(LanguageModel(CPU_RECIPE.architecture), folder)
    return transformers.AutoTokenizer.from_pretrained(folder)


def run_quick_start(folder):
    """Returns the folder that its last step serves."""
    blocks = re.findall(r"   ```\w+\n(.*?)   ```", (ROOT / "README.md").read_text(), re.DOTALL)
    convert, tune, measure, serve = (textwrap.dedent(block).strip() for block in blocks)
    sizes = dict(vocab_size=256, hidden_size=16, intermediate_size=16, num_attention_heads=1)
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=30, max_position_embeddings=400)
    torch.manual_seed(0)
    for part in (transformers.LlamaForCausalLM(config), byte_tokenizer(folder / "bytes")):
        part.save_pretrained(folder / re.search('name = "(.*)"', convert)[1])
    (folder / "docs").symlink_to(ROOT / "docs")
    (folder / "corpus").write_bytes(demo.read_text(None)[:1100])
    (folder / "convert.py").write_text(convert)

    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    variables = dict(PATH=path, PYTHONPATH=str(ROOT), HF_DATASETS_CACHE=str(folder / "cache"))
    variables = os.environ | variables | dict(OMP_NUM_THREADS="1")
    for command in ("python convert.py", tune, measure):
        subprocess.run(command.split(), cwd=folder, env=variables, check=True)
    served = folder / serve.removeprefix("vllm serve ")
    assert json.loads((served / "eval_results.json").read_text())["eval_loss"] > 0
    assert len(json.loads((folder / "recall.json").read_text())["by_facts"][0]["written"]) == 3
    return served
