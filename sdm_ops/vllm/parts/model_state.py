"""Follows vLLM's requests, and describes each step to the recurrent layers."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.config.compilation import CUDAGraphMode
from vllm.distributed import get_tp_group
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

from .lone_prompt import LonePrompt
from .messages import Orders
from .pieces import Piece, Prompt, cut_prompts, to_device

_NO_ORDERS = Orders([], {}, {})


def _start_reading(x: Tensor) -> Callable[[], list[int]]:
    """The result waits only for the work that is queued so far."""
    if not x.is_cuda:
        return x.tolist
    on_host, arrived = x.to("cpu", non_blocking=True), torch.cuda.Event()
    arrived.record()

    def finish() -> list[int]:
        arrived.synchronize()
        return on_host.tolist()

    return finish


class HybridState(DefaultModelState):
    """A request that the scheduler has given no row, as in vLLM's warm-up, is padding."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.shared, self.orders = self.model.shared, _NO_ORDERS
        self.decode_tokens = 1 + self.vllm_config.num_speculative_tokens
        self.row_of = np.full(self.max_num_reqs, -1)  # by a request's place in vLLM's own table
        self.real_batch: Any = None  # vLLM also runs batches of no request, and a draft model's
        self.used: Callable[[], list[int]] = list  # gives each row's slots after the last step
        self.lone_prompt: LonePrompt | None = None  # once it has graphs

    def get_additional_cg_support(self) -> tuple[AttentionCGSupport, str]:
        return AttentionCGSupport.UNIFORM_BATCH, "sdm_ops's recurrent layers"

    def take_orders(self, orders: Orders) -> None:
        self.orders = orders
        self.shared.apply(orders.changes)

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        super().add_request(req_index, new_req_data)
        self.row_of[req_index] = self.orders.rows.get(new_req_data.req_id, -1)

    def preprocess_state(self, input_batch: Any, *_: Any) -> None:
        self.real_batch = input_batch

    def is_lone_prompt(self, tokens: int) -> bool:
        """Whether the coming step, if it is of one request, can run in that kind of graph."""
        snapshots = [x for of_request in self.orders.snapshots.values() for x in of_request]
        fits = self.lone_prompt is not None and self.lone_prompt.fits(tokens, snapshots)
        return fits and tokens > self.decode_tokens

    def _describe(self, batch: Any, is_full_graph: bool, is_lone_prompt: bool) -> None:
        """vLLM puts the requests with few tokens first."""
        count, lengths, offsets = (
            batch.num_reqs,
            batch.num_scheduled_tokens,
            batch.query_start_loc_np,
        )
        is_real = batch is self.real_batch
        rows = self.row_of[batch.idx_mapping_np[:count]].tolist() if is_real else [-1] * count
        decodes = int((lengths[:count] <= self.decode_tokens).sum())
        self.shared.list_decode_rows(rows[:decodes] if is_real else [])

        self.shared.decodes = None
        if decodes:
            requests, tokens = decodes, int(offsets[decodes])
            longest = int(lengths[:decodes].max())
            if is_full_graph:
                requests, tokens = batch.num_reqs_after_padding, batch.num_tokens_after_padding
                longest = batch.max_query_len or longest
            ragged = (
                self.shared.decode_rows[:requests],
                batch.query_start_loc[: requests + 1],
                longest,
            )
            self.shared.decodes = Piece(slice(tokens), *ragged)
        snapshots = self.orders.snapshots if is_real else {}
        prompts = [
            Prompt(
                rows[i], int(offsets[i]), int(offsets[i + 1]), snapshots.get(batch.req_ids[i], ())
            )
            for i in range(decodes, count)
        ]
        padded_tokens = batch.num_tokens_after_padding
        if is_lone_prompt and self.lone_prompt is not None:
            self.shared.prompts = self.lone_prompt.pieces(prompts[0], padded_tokens)
        else:
            self.shared.prompts = cut_prompts(prompts, padded_tokens, self.device)

    def prepare_attn(
        self, input_batch: Any, cudagraph_mode: CUDAGraphMode, *others: Any, **options: Any
    ) -> dict[str, Any]:
        is_full_graph = cudagraph_mode == CUDAGraphMode.FULL
        is_captured = options.get("for_capture", False)  # a full graph too, but with no mode
        is_lone = input_batch.num_reqs == 1 and self.is_lone_prompt(input_batch.num_tokens)
        self._describe(input_batch, is_full_graph, is_lone and (is_full_graph or is_captured))
        return super().prepare_attn(input_batch, cudagraph_mode, *others, **options)

    def _accept(self, piece: Piece, num_sampled: Tensor) -> None:
        """A request keeps all its tokens but the drafts, and the drafts before its last sample."""
        batch, count = self.real_batch, len(self.shared.listed_rows)
        certain = batch.num_scheduled_tokens[:count]
        if batch.num_draft_tokens_per_req is not None:
            certain = certain - batch.num_draft_tokens_per_req[:count]
        (commit,) = to_device([[*certain.tolist(), *[0] * (len(piece.rows) - count)]], self.device)
        commit[:count] += (num_sampled[:count] - 1).clamp(min=0)
        for layer in self.shared.layers:
            layer.accept(piece, commit)

    def postprocess_state(self, idx_mapping: Tensor, num_sampled: Tensor, *_: Any) -> None:
        if self.shared.decodes is not None and self.decode_tokens > 1:
            self._accept(self.shared.decodes, num_sampled)
        used, ranks = self.shared.used(), get_tp_group()
        if ranks.world_size > 1:  # each has its own heads, and the same capacity
            used = ranks.all_gather(used[None], 0).amax(0)
        self.used, self.orders, self.real_batch = _start_reading(used), _NO_ORDERS, None
