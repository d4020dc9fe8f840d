"""What the scheduler and the workers tell each other about the banks, beside vLLM's messages."""

import dataclasses
from typing import NamedTuple

from vllm.v1.outputs import ModelRunnerOutput

from ..ledger import Change

ORDERS = "sdm_orders"  # the attribute of a SchedulerOutput. vLLM's warm-up steps have none.


class Snapshot(NamedTuple):
    tokens: int  # of the request's in this step, after which it is taken
    row: int


class Orders(NamedTuple):
    changes: list[Change]  # before the forward, in order
    rows: dict[str, int]  # of the requests that join
    snapshots: dict[str, list[Snapshot]]  # by request, in order


@dataclasses.dataclass(slots=True)
class ReportingOutput(ModelRunnerOutput):
    used: list[int] = dataclasses.field(default_factory=list)  # each row's slots, after the step

    @classmethod
    def of(cls, output: ModelRunnerOutput, used: list[int]) -> "ReportingOutput":
        return cls(**{name: getattr(output, name) for name in _OUTPUT_FIELDS}, used=used)


_OUTPUT_FIELDS = [field.name for field in dataclasses.fields(ModelRunnerOutput) if field.init]
