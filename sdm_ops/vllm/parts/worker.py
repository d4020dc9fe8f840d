"""vLLM's worker, which also allocates the pools, and passes messages to and from the scheduler."""

from collections.abc import Callable
from typing import Any

from vllm.platforms import current_platform
from vllm.v1.outputs import AsyncModelRunnerOutput

from .budget import pool_size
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
