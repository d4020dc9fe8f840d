"""Runs docs/examples/train.py unchanged, as one CPU rank, and records its optimiser's groups."""

import json
import os
import runpy
import sys
from pathlib import Path

import torch
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType
from torch.distributed.tensor import DTensor
from transformers import Trainer

from ..processes import pause_before_exit


def allow_fsdp_on_cpus():
    """accelerate would quietly fall back to DDP."""
    original = AcceleratorState.__init__

    def start(state, *arguments, fsdp_plugin=None, **options):
        original(state, *arguments, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin is not None:
            state.fsdp_plugin = fsdp_plugin
            if options["mixed_precision"] != "no":
                fsdp_plugin.set_mixed_precision(options["mixed_precision"])
            state.distributed_type = PartialState().distributed_type = DistributedType.FSDP

    AcceleratorState.__init__ = start


def record_the_run():
    original = Trainer.train

    def train(trainer, *arguments):
        original(trainer, *arguments)
        names = {x: name for name, x in trainer.model.named_parameters()}
        groups = trainer.optimizer.param_groups
        facts = dict(
            sharded=all(isinstance(x, DTensor) for x in names),
            decayed=[names[x] for g in groups if g["weight_decay"] for x in g["params"]],
            losses={x["step"]: x["loss"] for x in trainer.state.log_history if "loss" in x},
        )
        if trainer.is_world_process_zero():
            Path(trainer.args.output_dir, "facts.json").write_text(json.dumps(facts))

    Trainer.train = train


if __name__ == "__main__":
    if "RANK" in os.environ:
        store, sys.argv[1:] = sys.argv[1], sys.argv[2:]
        rank = int(os.environ["RANK"])
        torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    allow_fsdp_on_cpus()
    record_the_run()
    runpy.run_path("docs/examples/train.py", run_name="__main__")
    pause_before_exit()
