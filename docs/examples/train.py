"""Trains a hybrid on text, and saves it for `from_pretrained` and `vllm serve`.

    python train.py --text book.txt --output_dir hybrid --learning_rate 1e-3 --bf16
    python train.py --model converted --text papers/ --output_dir tuned --only_memory --do_eval

It takes every option of `TrainingArguments`, and runs unchanged under `torchrun` or `accelerate`.
"""

import dataclasses
import glob
import sys
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
from transformers import AutoConfig, AutoTokenizer, HfArgumentParser, Trainer, TrainingArguments

from sdm_ops import SparseDeltaMemory
from sdm_ops.models import SDMHybridConfig, SDMHybridForCausalLM

JSON_LINES = (".jsonl", ".json", ".ndjson")
TEXT = (".txt", ".md", ".rst")  # what else is read from a folder
MAX_TEXT_BYTES = 10**8  # of one text file, since it is tokenised whole
IGNORED = -100  # as a label


@dataclasses.dataclass
class Options:
    text: Path  # a UTF-8 file, or a folder of them
    text_column: str = "text"  # of JSON Lines
    held_out: float = 0.02  # the share of the rows that --do_eval takes, from the end
    length: int = 1024  # of a row, in tokens
    model: str | None = None  # a saved hybrid, such as `add_memory` makes
    only_memory: bool = False  # whether the other weights stay as they are
    config: str | None = None  # a hybrid's config.json, to start from random weights
    tokenizer: str | None = None  # on the Hub, or a folder. The default is the model's, or GPT-2's.
    # The sizes, where there is neither a model nor a config.
    hidden_size: int = 512
    layers: int = 8
    slots: int = 4096


def read_file(path: Path, column: str) -> datasets.Dataset:
    """A text file is one document, and so is each line of JSON Lines."""
    if not path.stat().st_size:
        sys.exit(f"{path} is empty")
    name, is_json = glob.escape(str(path)), path.suffix.lower() in JSON_LINES
    if not is_json and path.stat().st_size > MAX_TEXT_BYTES:
        sys.exit(f"{path} is over {MAX_TEXT_BYTES:,} bytes: split it, or make it JSON Lines")
    try:
        if not is_json:
            return datasets.Dataset.from_text(name, sample_by="document", encoding="utf-8-sig")
        table = datasets.Dataset.from_json(name, encoding="utf-8-sig")
    except (datasets.exceptions.DatasetGenerationError, ValueError) as error:
        expected = "UTF-8 JSON Lines" if is_json else "UTF-8 text"
        sys.exit(f"{path} is not {expected}: {error.__cause__ or error}")
    if column not in table.column_names:
        sys.exit(
            f"{path} has no column {column!r}. Set --text_column to one of {[*table.features]}"
        )
    if not all(isinstance(text, str) for text in table[column]):
        sys.exit(f"{path} has a line whose {column!r} is missing, or is not text")
    return table.select_columns(column).rename_columns({column: "text"})


def pack(documents: dict[str, list[str]], tokenizer: Any, length: int) -> dict[str, Any]:
    """Lays documents end to end, in rows. Positions start again with each, which keeps it apart."""
    ending = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    encoded = tokenizer(documents["text"], verbose=False).input_ids
    parts = [torch.tensor(ids + ending) for ids in encoded]
    tokens, positions = torch.cat(parts), torch.cat([torch.arange(len(x)) for x in parts])

    def in_rows(x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.pad(x, (0, -len(x) % length)).view(-1, length)

    mask, tokens, positions = map(in_rows, (torch.ones_like(tokens), tokens, positions))
    positions = positions.minimum(torch.arange(length))  # a document may be cut at a row's end
    labels = tokens.where(positions > 0, IGNORED)
    rows = dict(input_ids=tokens, attention_mask=mask, position_ids=positions, labels=labels)
    return {name: x[(positions > 0).any(1)].numpy() for name, x in rows.items()}


def read_rows(options: Options, tokenizer: Any) -> datasets.Dataset:
    source = options.text
    files = [source] if source.is_file() else sorted(source.rglob("[!.]*"))
    files = [x for x in files if x == source or x.suffix.lower() in JSON_LINES + TEXT]
    if not files:
        sys.exit(f"{source} is no file, nor a folder with any of {JSON_LINES + TEXT}")
    documents = datasets.concatenate_datasets([read_file(x, options.text_column) for x in files])
    rows = documents.filter(str.strip, input_columns="text").map(
        pack, batched=True, fn_kwargs=dict(tokenizer=tokenizer, length=options.length),
        remove_columns="text",
    )  # fmt: skip
    if not len(rows):
        sys.exit(f"{source} has no text")
    return rows


def make_model(options: Options, tokenizer: Any) -> SDMHybridForCausalLM:
    if options.model and options.config:
        sys.exit("give --model or --config, and not both")
    if source := options.model or options.config:
        if not isinstance(config := AutoConfig.from_pretrained(source), SDMHybridConfig):
            sys.exit(f"{source} is no hybrid: convert it with sdm_ops.models.add_memory")
        if len(tokenizer) > config.vocab_size:
            sys.exit(f"--tokenizer has {len(tokenizer)} tokens, but {source} {config.vocab_size}")
        if options.model:  # In 16 bits, the weights would round small steps away. Pass --bf16.
            return SDMHybridForCausalLM.from_pretrained(source, dtype=torch.float32)
        return SDMHybridForCausalLM(config)
    config = SDMHybridConfig(
        vocab_size=len(tokenizer),
        hidden_size=options.hidden_size,
        intermediate_size=3 * options.hidden_size,
        num_hidden_layers=options.layers,
        num_attention_heads=8,
        num_key_value_heads=2,
        sliding_window=options.length // 4,
        memory_layers=list(range(3, options.layers, 4)) or [options.layers - 1],
        memory=dict(slots_per_head=options.slots, normalize_readings=True, output_gate=True),
        tie_word_embeddings=True,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    return SDMHybridForCausalLM(config)


class HybridTrainer(Trainer):
    def get_decay_parameter_names(self, model: torch.nn.Module) -> list[str]:
        names = super().get_decay_parameter_names(model)
        return [name for name in names if not name.endswith(("A_log", "dt_bias"))]

    def log(self, logs: dict[str, float], *arguments: Any) -> None:
        """Adds each memory's statistics on the last batch, as means over its heads."""
        for index, layer in enumerate(self.model.model.layers):
            if "loss" in logs and layer.memory is not None:
                for name, by_head in layer.memory.statistics._asdict().items():
                    logs[f"memory{index}/{name}"] = by_head.mean().item()
        super().log(logs, *arguments)


def main() -> None:
    parser = HfArgumentParser((Options, TrainingArguments))
    options, arguments = parser.parse_args_into_dataclasses()
    tokenizer = options.tokenizer or options.model or "openai-community/gpt2"
    tokenizer = AutoTokenizer.from_pretrained(tokenizer)
    with arguments.main_process_first():
        rows, held_out = read_rows(options, tokenizer), None
    if arguments.do_eval:
        if len(rows) * (1 - options.held_out) < 1 or options.held_out <= 0:
            sys.exit(f"--held_out {options.held_out} cannot divide {len(rows)} rows of --length")
        rows, held_out = rows.train_test_split(options.held_out, shuffle=False).values()

    transformers.set_seed(arguments.seed)
    model = make_model(options, tokenizer).requires_grad_(not options.only_memory)
    for memory in (x for x in model.modules() if isinstance(x, SparseDeltaMemory)):
        memory.requires_grad_().track_statistics = True
    trainer = HybridTrainer(
        model, arguments, transformers.default_data_collator, rows, held_out, tokenizer
    )
    trainer.train(arguments.resume_from_checkpoint)
    if trainer.is_fsdp_enabled:  # checkpoints are in shards, but the model is to be whole
        trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
    trainer.save_model()
    if arguments.do_eval:
        trainer.save_metrics("eval", trainer.evaluate())


if __name__ == "__main__":
    main()
