"""Opens what earlier releases stored. Nothing else in the package exists for that purpose.

Each part names the release whose format it serves. A pickle names the module of each class, and
holds each object's attributes. Classes are looked up by name here, since their modules import this
one, and since most of them need transformers.
"""

import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .runtime.log import logger

_HERE, _OLD_TRANSFORMERS = __name__, "sdm_ops.integrations.transformers"
# For each module, the names that pickles seek in it, and the modules that hold them now.
_MOVED = {
    # 0.1.0
    "sdm_ops.memory.layer": {
        "_Projection": "sdm_ops.memory.projections:Projection",
        "_Activation": "sdm_ops.memory.scores:Activation",
    },
    "sdm_ops.transformers": {"_PagedLayer": "sdm_ops.transformers.cache:PagedLayer"},
    # 0.2.0
    "sdm_ops.models.cache": {"Prompt": f"{_HERE}:_Prompt"},
}
# The same for modules that are gone, all of 0.2.0.
_GONE = {
    "sdm_ops.integrations": {},
    _OLD_TRANSFORMERS: {},
    f"{_OLD_TRANSFORMERS}.cache": {
        name: f"sdm_ops.transformers.cache:{name}"
        for name in ("PagedCache", "PagedLayer", "_Layers")
    },
    f"{_OLD_TRANSFORMERS}.fp8": {"_dequantize_on_load": f"{_HERE}:dequantize_on_load"},
    f"{_OLD_TRANSFORMERS}.fp8_format": {"_Saver": "sdm_ops.transformers.fp8_format:_Saver"},
    "sdm_ops.hybrid.layers": dict.fromkeys(
        ("HybridLayer", "Attention", "SwiGLU"), "torch.nn:Module"
    ),
}


def _find(path: str) -> Any:
    module, name = path.split(":")
    return getattr(importlib.import_module(module), name)


def names_that_left(module: str) -> Callable[[str], Any]:
    """A `__getattr__` for that module."""

    def find(name: str) -> Any:
        if path := (_MOVED | _GONE)[module].get(name):
            return _find(path)
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return find


def register() -> None:
    for name in _GONE:
        vars(sys.modules.setdefault(name, ModuleType(name)))["__getattr__"] = names_that_left(name)
    # The default `torch.load` opens a checkpoint that holds a config, by its name or by 0.1.0's.
    config = _find("sdm_ops.memory.config:MemoryConfig")
    torch.serialization.add_safe_globals([config, (config, "sdm_ops.memory.layer.MemoryConfig")])


# Layers.


def upgrade_batch_norms(memory: nn.Module, kind: type) -> None:
    """Up to 0.2.0, a memory's batch norms were PyTorch's own."""
    for child in memory.children():
        if type(child) is nn.BatchNorm1d:
            child.__class__ = kind


def dequantize_on_load(layer: nn.Linear, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """0.1.0 also swapped the layers that a model keeps in float32, so it stored them in FP8."""
    weight, scale = f"{prefix}weight", f"{prefix}weight_scale_inv"
    if weight in state and scale in state:
        dequantize = _find("sdm_ops.gemm.reference:dequantize")
        wide = dequantize(state[weight], state.pop(scale).float(), torch.float32)
        state[weight] = wide.to(layer.weight.dtype)


def upgrade_hybrid(model: Any) -> None:
    """0.2.0's layers arrive as bare modules. New ones take over their contents."""
    if "rope_theta" not in vars(model.architecture):
        return
    old = dict(model.named_children())
    with torch.device("meta"):
        model.build(model.config.architecture())
    model.embed_tokens, model.norm = old["embed_tokens"], old["norm"]
    for layer, old_layer in zip(model.layers, old["layers"], strict=True):
        layer.training = old_layer.training
        for name, part in old_layer.named_children():
            vars(getattr(layer, name)).update(vars(part))
    model.layers.training = model.training


def without_ignored_fields(config: dict[str, Any], is_new: Callable[[str], bool]) -> dict[str, Any]:
    """0.2.0 saved fields that it did not know, and its model ignored them. It wrote no auto_map."""
    if "auto_map" in config or "transformers_version" not in config:
        return config
    if ignored := [name for name in config if is_new(name)]:
        logger.warning("This folder's model, from sdm_ops 0.2.0, does not use %s.", ignored)
    return {name: value for name, value in config.items() if name not in ignored}


# Caches.


def _page_table(pages: Tensor, used: int, capacity: int) -> Any:
    table = _find("sdm_ops.attention.growing:PageTable")(len(pages), pages.device)
    table.pages, table.used, table.capacity = pages.int(), used, capacity
    return table


def upgrade_paged_layer(layer: Any) -> None:
    """Up to 0.2.0, the table was a bare tensor."""
    if isinstance(pages := vars(layer).get("table"), Tensor):
        layer.table = _page_table(pages, vars(layer).pop("used"), len(layer.keys))
        layer.length = pages.shape[1]


def upgrade_paged_cache(cache: Any, kind: type) -> None:
    """0.1.0's layers were a plain list."""
    if not isinstance(cache.layers, kind):
        cache.layers = kind(cache.layers)


class _Prompt(NamedTuple):
    """0.2.0's cache from a forward in eval mode held only that forward's inputs."""

    embeddings: Tensor
    live: Tensor
    position_ids: Tensor | None


class _Unfinished:
    """Stands among a cache's states until the model is known."""

    def __init__(self, tensors: Any) -> None:
        self.tensors = tensors

    def select_rows(self, indices: Tensor) -> None:
        self.tensors = [x if x is None else x[indices] for x in self.tensors]


def upgrade_hybrid_cache(cache: Any) -> None:
    """0.2.0 kept each state as a tuple: a pool, or keys and values."""
    if "_states" not in (old := dict(vars(cache))):
        return
    cache.reset()
    for name in ("prompt", "_states", "_page_table", "_used_slots"):
        vars(cache).pop(name, None)
    if (prompt := old["prompt"]) is not None:
        cache.states, cache._columns = [_Unfinished(prompt)], prompt.live.shape[1]
        cache._lengths = cache.next_positions = prompt.live.sum(1)
    elif old["_states"]:
        for tensors in old["_states"]:
            if len(tensors) == 1:
                state = _Unfinished(tensors)
            else:
                state = _find("sdm_ops.hybrid.kinds.attention:KeysAndValues")()
                state.caches = list(tensors)
            cache.states.append(state)
        capacity = max((len(x[0]) for x in old["_states"] if len(x) == 2), default=0)
        cache._tables = {"unknown": _page_table(old["_page_table"], old["_used_slots"], capacity)}
        cache._columns, cache.next_positions = old["_columns"], old["_lengths"]


def finish_hybrid_cache(cache: Any, model: Any) -> None:
    """The rest of that upgrade needs the model: its window and its banks, or its forward."""
    if "unknown" in cache._tables:
        cache._tables = {model.architecture.window_of(0): cache._tables["unknown"]}
        for index, (layer, state) in enumerate(zip(model.layers, cache.states, strict=False)):
            if isinstance(state, _Unfinished):
                memory, growing = layer.memory, _find("sdm_ops.memory.pools.growing:GrowingPool")
                cache.states[index] = banks = memory.new_state()
                bank, writes = memory._bank().detach(), memory.config.num_writes
                banks.growing = growing.from_dense(state.tensors[0], bank, writes)
    if cache.states and isinstance(unfinished := cache.states[0], _Unfinished):
        x, live, position_ids = unfinished.tensors
        with torch.no_grad():
            model.forward(None, live, position_ids, filled := type(cache)(), x)
        vars(cache).update(vars(filled))
