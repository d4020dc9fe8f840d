"""Runs rounds of prompts through one engine: `python -m tests.vllm_engine.rounds JOB RESULT`."""

import json
import sys
from pathlib import Path

import torch
from vllm import LLM, SamplingParams
from vllm.v1.core.sched.scheduler import Scheduler


def count_preemptions():
    preempted, original = [], Scheduler._preempt_request

    def preempt(self, request, *others, **options):
        preempted.append(request.request_id)
        return original(self, request, *others, **options)

    Scheduler._preempt_request = preempt
    return preempted


def run_round(llm, preempted, prompts, new_tokens, as_if_captured=False):
    """`as_if_captured` takes the way that a hybrid goes before it replays a full graph."""
    from sdm_ops.vllm.parts.model_state import HybridState

    original = HybridState.runs_no_python
    HybridState.runs_no_python = lambda state, mode: as_if_captured or original(state, mode)
    preempted.clear()
    greedy = SamplingParams(temperature=0, max_tokens=new_tokens, logprobs=0, ignore_eos=True)
    outputs = llm.generate([{"prompt_token_ids": x} for x in prompts], greedy, use_tqdm=False)
    HybridState.runs_no_python = original
    texts = [output.outputs[0] for output in outputs]
    return dict(
        tokens=[list(text.token_ids) for text in texts],
        logprobs=[
            [step[t].logprob for t, step in zip(x.token_ids, x.logprobs, strict=True)]
            for x in texts
        ],
        cached=[output.num_cached_tokens for output in outputs],
        preemptions=len(preempted),
    )


def fp8_weights_of(model):
    return [name for name, x in model.named_parameters() if x.dtype == torch.float8_e4m3fn]


def main(job, result):
    job, preempted = json.loads(Path(job).read_text()), count_preemptions()
    llm = LLM(**job["options"])
    if job["reloads"]:
        llm.collective_rpc("reload_weights")
    results = {name: run_round(llm, preempted, **given) for name, given in job["rounds"].items()}
    (results["FP8 weights"],) = llm.apply_model(fp8_weights_of)
    Path(result).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
