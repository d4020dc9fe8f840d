"""Runs rounds of prompts through one engine: `python -m tests.vllm_engine.rounds JOB RESULT`."""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file
from vllm import LLM, SamplingParams
from vllm.v1.core.sched.scheduler import Scheduler


def count_preemptions():
    preempted, original = [], Scheduler._preempt_request

    def preempt(self, request, *others, **options):
        preempted.append(request.request_id)
        return original(self, request, *others, **options)

    Scheduler._preempt_request = preempt
    return preempted


def run_round(llm, preempted, prompts, new_tokens, temperature=0):
    preempted.clear()
    sampling = SamplingParams(
        temperature=temperature, seed=0, max_tokens=new_tokens, logprobs=0, ignore_eos=True
    )
    outputs = llm.generate([{"prompt_token_ids": x} for x in prompts], sampling, use_tqdm=False)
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


def count_drafts():
    """How many were accepted, and how many rejected."""
    counts, original = [0, 0], Scheduler.update_from_output

    def update(self, scheduled, output):
        for name, drafts in scheduled.scheduled_spec_decode_tokens.items():
            accepted = max(len(output.sampled_token_ids[output.req_ids.index(name)]) - 1, 0)
            counts[:] = counts[0] + accepted, counts[1] + len(drafts) - accepted
        return original(self, scheduled, output)

    Scheduler.update_from_output = update
    return counts


def count_lone_prompts():
    """The snapshots of each real prompt that ran as one graph."""
    from sdm_ops.vllm.parts.lone_prompt import LonePrompt

    counts, original = [], LonePrompt.pieces

    def pieces(self, prompt, padded_tokens):
        counts.extend([len(prompt.snapshots)] * (prompt.row >= 0))
        return original(self, prompt, padded_tokens)

    LonePrompt.pieces = pieces
    return counts


def main(job, result):
    job, preempted, drafts = json.loads(Path(job).read_text()), count_preemptions(), count_drafts()
    llm = LLM(**job["options"])
    lone_prompts = count_lone_prompts()
    if job["reloads"]:  # as RL does, after a request on the old weights
        run_round(llm, preempted, **next(iter(job["rounds"].values())))
        llm.sleep(level=2)
        llm.wake_up(tags=["weights"])
        source = dict(weights_path=job["reloads"])
        if job["options"].get("load_format") == "dummy":  # whose loader reads no folder
            stored = load_file(Path(job["reloads"], "model.safetensors"))
            source = dict(weights_iterator=iter(stored.items()))
        llm.collective_rpc("reload_weights", kwargs=source)
        llm.wake_up(tags=["kv_cache"])
    results = {name: run_round(llm, preempted, **given) for name, given in job["rounds"].items()}
    results["FP8 weights"], *_ = llm.apply_model(fp8_weights_of)
    Path(result).write_text(json.dumps(results | {"drafts": drafts, "lone": lone_prompts}))


if __name__ == "__main__":
    main(*sys.argv[1:])
