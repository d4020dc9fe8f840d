"""Trains a hybrid on a text file, and saves it for `from_pretrained` and `vllm serve`.

    python train.py --text book.txt --output_dir hybrid --learning_rate 1e-3 --bf16

It takes every option of `TrainingArguments`, and runs unchanged under `torchrun` or `accelerate`.
"""

import dataclasses
from pathlib import Path

import torch
from transformers import AutoTokenizer, HfArgumentParser, Trainer, TrainingArguments, set_seed

from sdm_ops.models import SDMHybridConfig, SDMHybridForCausalLM


@dataclasses.dataclass
class Options:
    text: Path  # UTF-8
    tokenizer: str = "openai-community/gpt2"  # on the Hub, or a folder
    length: int = 1024
    hidden_size: int = 512
    layers: int = 8
    slots: int = 4096


class HybridTrainer(Trainer):
    def get_decay_parameter_names(self, model: torch.nn.Module) -> list[str]:
        names = super().get_decay_parameter_names(model)
        return [name for name in names if not name.endswith(("A_log", "dt_bias"))]


def main() -> None:
    options, arguments = HfArgumentParser(
        (Options, TrainingArguments)
    ).parse_args_into_dataclasses()
    tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)
    text = options.text.read_text(encoding="utf-8-sig")
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < options.length:
        raise SystemExit(f"{options.text} has {len(tokens)} tokens, fewer than --length")
    rows = tokens.unfold(0, options.length, options.length)

    set_seed(arguments.seed)
    config = SDMHybridConfig(
        vocab_size=len(tokenizer),
        hidden_size=options.hidden_size,
        intermediate_size=3 * options.hidden_size,
        num_hidden_layers=options.layers,
        num_attention_heads=8,
        num_key_value_heads=2,
        sliding_window=options.length // 4,
        memory_layers=list(range(3, options.layers, 4)),
        memory=dict(slots_per_head=options.slots, normalize_readings=True, output_gate=True),
        tie_word_embeddings=True,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    trainer = HybridTrainer(
        SDMHybridForCausalLM(config),
        arguments,
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
        data_collator=torch.utils.data.default_collate,
        processing_class=tokenizer,
    )
    trainer.train(arguments.resume_from_checkpoint)
    if trainer.is_fsdp_enabled:  # checkpoints are in shards, but the model is to be whole
        trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
    trainer.save_model()


if __name__ == "__main__":
    main()
