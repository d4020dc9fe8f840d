"""vLLM's worker, which also allocates the pools, and passes messages to and from the scheduler."""

import math
from collections.abc import Callable
from typing import Any

from vllm.platforms import current_platform
from vllm.v1.outputs import AsyncModelRunnerOutput

from .budget import pool_size
from .lone_prompt import LonePrompt, add_full_graphs
from .messages import ORDERS, ReportingOutput

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as Worker
else:
    from vllm.v1.worker.gpu_worker import Worker

_TAG = "kv_cache"  # which sleep discards, and does not copy to the host


class _Reporting(AsyncModelRunnerOutput):
    def __init__(self, output: AsyncModelRunnerOutput, used: Callable[[], list[int]]) -> None:
        self.output, self.used = output, used

    def get_output(self) -> ReportingOutput:
        return ReportingOutput.of(self.output.get_output(), self.used())

    def get_kv_connector_output(self) -> Any:
        return self.output.get_kv_connector_output()


class HybridWorker(Worker):
    @property
    def _shared(self) -> Any:
        return self.model_runner.get_model().shared

    def load_model(self, **options: Any) -> None:
        super().load_model(**options)
        with self._maybe_get_memory_pool_context(tag=_TAG):
            self._shared.allocate(pool_size(self.vllm_config), self.device)
        self.model_runner.model_memory_usage += sum(pool.nbytes for pool in self._shared.pools)
        # Another attention back end may not allow a prompt in a graph.
        config = self.vllm_config
        if not config.attention_config.backend and config.parallel_config.data_parallel_size == 1:
            self._run_lone_prompts_in_graphs()

    def _run_lone_prompts_in_graphs(self) -> None:
        """vLLM plans its graphs anew with each cache: once to measure memory, and once to serve."""
        runner, initialize = self.model_runner, self.model_runner.initialize_kv_cache

        def initialize_kv_cache(*arguments: Any, **options: Any) -> Any:
            result = initialize(*arguments, **options)
            groups, state = runner.kv_cache_config.kv_cache_groups, runner.model_state
            block = math.lcm(*(group.block_size for group in groups))
            tail_tokens = block if self.vllm_config.cache_config.enable_prefix_caching else 0
            state.lone_prompt = LonePrompt(tail_tokens, self.device)
            add_full_graphs(runner.cudagraph_manager, state.is_lone_prompt)
            return result

        runner.initialize_kv_cache = initialize_kv_cache

    def wake_up(self, tags: list[str] | None = None) -> None:
        """Before it slept, the scheduler gave up every row."""
        super().wake_up(tags)
        if tags is None or _TAG in tags:
            self._shared.clear()

    def execute_model(self, scheduler_output: Any) -> Any:
        if (orders := getattr(scheduler_output, ORDERS, None)) is not None:
            self.model_runner.model_state.take_orders(orders)
        return super().execute_model(scheduler_output)

    def sample_tokens(self, grammar_output: Any) -> Any:
        if (output := super().sample_tokens(grammar_output)) is None:
            return None
        used = self.model_runner.model_state.used
        if isinstance(output, AsyncModelRunnerOutput):
            return _Reporting(output, used)
        return ReportingOutput.of(output, used())
