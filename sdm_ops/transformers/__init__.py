"""Runs Hugging Face models on these ops. docs/transformers.md is its reference.

Importing this package registers "sdm_ops" as an `attn_implementation` and as an
`experts_implementation`. Each part depends on other internals of transformers, so each is bound on
its own, and a release that lacks one breaks only that part.
"""

import contextlib
from typing import TYPE_CHECKING, Any

from transformers import AttentionInterface, AttentionMaskInterface

from .. import stored
from ..runtime.private_names import bind

__all__ = ["PagedCache", "use_fp8_linear", "use_gated_delta"]
__getattr__ = stored.names_that_left(__name__)


def _part(path: str) -> Any:
    return bind(f"{__name__}.{path}", "transformers")


if TYPE_CHECKING:
    from .cache import PagedCache
    from .delta import use_gated_delta
    from .fp8 import use_fp8_linear
else:
    PagedCache, use_fp8_linear = _part("cache:PagedCache"), _part("fp8:use_fp8_linear")
    use_gated_delta = _part("delta:use_gated_delta")

AttentionInterface.register("sdm_ops", _part("attention:attend"))
AttentionMaskInterface.register("sdm_ops", _part("mask:make_mask"))
for _table in ("moe:ALL_EXPERTS_FUNCTIONS", "finegrained_fp8:ALL_FP8_EXPERTS_FUNCTIONS"):
    with contextlib.suppress(AttributeError):  # transformers then refuses the name itself
        bind(f"transformers.integrations.{_table}").register(
            "sdm_ops", _part("experts:run_experts")
        )
