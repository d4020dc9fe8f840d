"""Follows vLLM's requests, and tells the memory layers their rows, and which to restore."""

from typing import Any

import torch
from vllm.config.compilation import CUDAGraphMode
from vllm.forward_context import set_forward_context
from vllm.v1.worker.gpu.attn_utils import build_slot_mappings_by_layer
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

from ...memory.pools.restore import MAX_RESTORED_TOKENS
from .memory import Restore


class HybridState(DefaultModelState):
    """A request's row of the pools is its place in vLLM's own table, the same while it runs."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.step = self.model.step
        self.joined: dict[int, int] = {}  # by row, the tokens that are computed already
        self.real_batch: Any = None  # vLLM also runs batches of no request
        self.step_embeddings: torch.Tensor | None = None  # if the model takes them in place of ids
        self.rehearsal: tuple[Any, dict[str, torch.Tensor]] | None = None  # metadata and slots

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        super().add_request(req_index, new_req_data)
        self.joined[req_index] = new_req_data.num_computed_tokens

    def preprocess_state(self, input_batch: Any, *_: Any) -> None:
        self.real_batch = input_batch

    def _restores(self, rows: list[int]) -> list[Restore]:
        """With no token computed, a restore is a reset."""
        joined = [(i, self.joined.pop(row)) for i, row in enumerate(rows) if row in self.joined]
        at_once = max(MAX_RESTORED_TOKENS // self.max_model_len, 1)
        restores = []
        for first in range(0, len(joined), at_once):
            group = joined[first : first + at_once]
            requests, lengths = torch.tensor(group).to(self.device, non_blocking=True).T
            restores.append(Restore(requests, lengths, sum(length for _, length in group)))
        return restores

    def _rehearse(self, batch: Any, metadata: Any, slots: dict[str, torch.Tensor]) -> None:
        """A full graph runs no Python, so cannot restore. Nor can that be done before the forward,
        which may compute some of the prefix. So the step first runs without its graph, and commits
        nothing. That happens only where a prefix hit leaves one token, in a batch of decodes."""
        tokens, self.step.commits = batch.num_tokens_after_padding, False
        ids = batch.input_ids if self.step_embeddings is None else None
        with set_forward_context(metadata, self.vllm_config, num_tokens=tokens, slot_mapping=slots):
            self.model(ids, batch.positions, None, self.step_embeddings)
        self.step.restores, self.step.commits = [], True

    def runs_no_python(self, cudagraph_mode: CUDAGraphMode) -> bool:
        return cudagraph_mode == CUDAGraphMode.FULL

    def prepare_attn(
        self,
        input_batch: Any,
        cudagraph_mode: CUDAGraphMode,
        block_tables: Any,
        slot_mappings: torch.Tensor,
        attn_groups: Any,
        kv_cache_config: Any,
        *others: Any,
        **options: Any,
    ) -> dict[str, Any]:
        metadata = super().prepare_attn(
            input_batch, cudagraph_mode, block_tables, slot_mappings, attn_groups, kv_cache_config,
            *others, **options,
        )  # fmt: skip
        count = input_batch.num_reqs if input_batch is self.real_batch else 0
        self.step.rows[count:].fill_(-1)
        self.step.rows[:count].copy_(input_batch.idx_mapping[:count])
        self.step.restores = self._restores(input_batch.idx_mapping_np[:count].tolist())
        if self.step.restores and self.runs_no_python(cudagraph_mode):
            slots = build_slot_mappings_by_layer(slot_mappings, kv_cache_config)
            self.rehearsal = metadata, slots
        return metadata

    def prepare_inputs_embeds(self, *arguments: Any, **options: Any) -> torch.Tensor:
        self.step_embeddings = embeddings = super().prepare_inputs_embeds(*arguments, **options)
        return embeddings

    def prepare_inputs(self, input_batch: Any, *others: Any, **options: Any) -> dict[str, Any]:
        """vLLM calls this last before the forward, when the step's embeddings exist."""
        if self.rehearsal is not None:
            self._rehearse(input_batch, *self.rehearsal)
        self.rehearsal = self.step_embeddings = None
        return super().prepare_inputs(input_batch, *others, **options)
