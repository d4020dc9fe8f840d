"""`PagedCache`: a transformers cache whose keys and values lie in pages."""

from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin, LinearAttentionLayer

from ...attention.ops import append_kv
from ...runtime.torch_internals import LazyTensor
from .refusal import Refusal

_MAX_STATES = 4  # convolutions or recurrences in one layer


class Pages(LazyTensor):
    """Stands for the keys or values `[B, Hkv, length, D]`. Our attention reads the pages in place.

    Any other use gathers them, as a model with a latent cache does to expand it.
    """

    pool: Tensor  # [pages, 1, Hkv, D]
    table: Tensor  # [B, length]

    def __new__(cls, pool: Tensor, table: Tensor) -> "Pages":
        (B, length), (_, _, heads, size) = table.shape, pool.shape
        pages = cls.of_shape((B, heads, length, size), like=pool)
        pages.pool, pages.table = pool, table
        return pages

    def compute(self) -> Tensor:
        return self.pool[self.table, 0].transpose(1, 2).contiguous()


def pools_and_table(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Those of `Pages`, or else of a copy."""
    if isinstance(key, Pages) and isinstance(value, Pages) and key.table is value.table:
        return key.pool, value.pool, key.table
    B, _, length, _ = key.shape
    k_pool, v_pool = (x.transpose(1, 2).flatten(0, 1)[:, None].contiguous() for x in (key, value))
    table = torch.arange(B * length, device=key.device, dtype=torch.int32)
    return k_pool, v_pool, table.view(B, length)


def _refuse(name: str) -> NoReturn:
    raise Refusal(
        "sdm_ops PagedCache: expected a model that caches keys, values and recurrent states, "
        f"got one that needs its cache's .{name}"
    )


class PagedLayer(LinearAttentionLayer, CacheLayerMixin):
    """Pages hold one token each and never change, so that beams can share them.

    The cache does not know its model, so any layer may also turn out to hold recurrent states, or
    only those. transformers' own class keeps them.
    """

    is_sliding, is_compileable, supports_early_init = False, False, False
    keys: Tensor
    values: Tensor

    def __init__(self) -> None:
        CacheLayerMixin.__init__(self)
        LinearAttentionLayer.__init__(self, number_of_states=_MAX_STATES)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickles of 0.1.0 have no recurrent states."""
        PagedLayer.__init__(self)
        self.__dict__.update(state)

    def __getattr__(self, name: str) -> Any:
        _refuse(name)

    def used_states(self) -> list[int]:
        flags = (self.is_conv_states_initialized, self.is_recurrent_states_initialized)
        return [i for i in range(_MAX_STATES) if any(flag[i] for flag in flags)]

    @property
    def is_croppable(self) -> bool:
        return not self.used_states() or super().is_croppable

    def _start_pages(self, key_states: Tensor, value_states: Tensor) -> None:
        given = (key_states, value_states)
        self.keys, self.values = (x.new_empty(0, 1, x.shape[1], x.shape[3]) for x in given)
        self.table = key_states.new_empty(len(key_states), 0, dtype=torch.int32)
        self.used, self.is_initialized = 0, True

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        if not self.is_initialized:
            self._start_pages(key_states, value_states)
        B, _heads, T, _size = key_states.shape
        if len(self.table) != B:
            raise ValueError(f"PagedCache: expected a batch of {len(self.table)}, got {B}")
        end = self.used + B * T
        if end > len(self.keys):
            more = (0, 0) * 3 + (0, end + end // 4 - len(self.keys))
            self.keys, self.values = F.pad(self.keys, more), F.pad(self.values, more)
        slots = torch.arange(self.used, end, device=self.keys.device, dtype=torch.int32)
        k, v = (x.detach().transpose(1, 2).flatten(0, 1) for x in (key_states, value_states))
        append_kv(self.keys, self.values, k, v.to(k.dtype), slots)
        self.table, self.used = torch.cat([self.table, slots.view(B, T)], 1), end
        return Pages(self.keys, self.table), Pages(self.values, self.table)

    def get_seq_length(self) -> int:
        return self.table.shape[1] if self.is_initialized else 0

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def reset(self) -> None:
        PagedLayer.__init__(self)

    def crop(self, tokens_to_remove: int) -> None:
        """Takes the count as a negative number, as transformers gives it."""
        if used := self.used_states():
            self.number_of_states = len(used)
            super().crop(tokens_to_remove)
        if self.is_initialized and tokens_to_remove:
            self.table = self.table[:, :tokens_to_remove]

    def batch_select_indices(self, indices: Tensor) -> None:
        LinearAttentionLayer.reorder_cache(self, indices)
        if self.is_initialized:
            self.table = self.table[indices.to(self.table.device)]

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        states = [*self.conv_states.values(), *self.recurrent_states.values()]
        held = [self.table] if self.is_initialized else [x for x in states if x is not None]
        if held:
            self.batch_select_indices(torch.arange(len(held[0])).repeat_interleave(repeats))


class _Layers(list[PagedLayer]):
    """Grows to any layer that a model asks for."""

    recording: dict[str, Any] | None = None  # the options of `activate_past_recording`

    def __getitem__(self, index: Any) -> Any:
        while isinstance(index, int) and len(self) <= index:
            self.append(layer := PagedLayer())
            if self.recording is not None:
                layer.activate_past_recording(**self.recording)
        return super().__getitem__(index)


class PagedCache(Cache):
    """A `past_key_values` for `attn_implementation="sdm_ops"`. It grows as it is filled.

    Its pages hold one token each, so beams share their prefix, and a rejected draft costs only an
    edit of the page table. It also keeps the recurrent states of a hybrid model.

    Raises:
        ValueError: Once a model asks it for anything else, such as an index of its keys.
    """

    layers: _Layers

    def __init__(self) -> None:
        super().__init__(layers=_Layers())

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickles of 0.1.0 have a plain list of layers."""
        self.__dict__.update(state)
        if not isinstance(self.layers, _Layers):
            self.layers = _Layers(self.layers)

    def __getattr__(self, name: str) -> Any:
        _refuse(name)

    def _attention_layer(self, index: int) -> PagedLayer | None:
        """Models ask layer 0 for the length, even if it has no keys."""
        candidates = self.layers[index : index + 1 if index else None]
        return next((layer for layer in candidates if layer.is_initialized), None)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        layer = self._attention_layer(layer_idx or 0)
        return layer.get_seq_length() if layer else 0

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self.get_seq_length(layer_idx) + query_length, 0

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return -1

    def has_previous_state(
        self, layer_idx: int | None = None, state_idx: int | None = None
    ) -> bool:
        layers = self.layers if layer_idx is None else [self.layers[layer_idx]]
        asked = range(_MAX_STATES) if state_idx is None else [state_idx]
        return any(layer.has_previous_state[i] for layer in layers for i in asked)

    def activate_past_recording(self, **options: Any) -> None:
        self.layers.recording = options
        super().activate_past_recording(**options)

    def is_recording_past(self, layer_idx: int) -> bool:
        return self.layers[layer_idx].record_past

    def reset(self) -> None:
        self.layers = _Layers()

    def update_indexer(self, *_: Any, **__: Any) -> NoReturn:
        _refuse("update_indexer")

    def update_compressed_states(self, *_: Any, **__: Any) -> NoReturn:
        _refuse("update_compressed_states")

    get_compression_tail = update_compressed_states
