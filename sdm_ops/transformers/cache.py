"""`PagedCache`: a transformers cache whose keys and values lie in pages."""

from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin, LinearAttentionLayer

from .. import stored
from ..attention.growing import PageTable, resized, writable
from ..attention.ops import append_kv
from ..runtime.autograd import without_gradient
from .pages import Pages, Reach
from .refusal import Refusal

_MAX_STATES = 4  # convolutions or recurrences in one layer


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
        self.length, self.reach = 0, Reach()
        self.settled = 0  # the length after the last crop

    def __setstate__(self, state: dict[str, Any]) -> None:
        PagedLayer.__init__(self)
        self.__dict__.update(state)
        stored.upgrade_paged_layer(self)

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
        self.table, self.is_initialized = PageTable(len(key_states), key_states.device), True

    def make_states_writable(self) -> None:
        """transformers writes its states in place, and they may date from inference mode."""
        tables: list[Any] = [self.conv_states, self.recurrent_states, vars(self)]
        for held in tables:
            for name, x in held.items():
                if isinstance(x, Tensor):
                    held[name] = writable(x)

    def _columns_to_keep(self) -> int | None:
        """Those in the window, and any more that a crop of drafts would bring back into it."""
        if not self.reach.span:
            return None
        return self.reach.span - 1 + (self.length - self.settled if self.record_past else 0)

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        if not self.is_initialized:
            self._start_pages(key_states, value_states)
        B, _heads, T, _size = key_states.shape
        if (rows := len(self.table.pages)) != B:
            raise ValueError(f"PagedCache: expected a batch of {rows}, got {B}")
        keep = self._columns_to_keep()
        resize = self.table.make_room(T, self.length, keep)
        if resize is not None and resize.kept is not None:
            self.reach.freed = max(self.reach.freed, self.length - (keep or 0))
        self.keys, self.values = resized(self.keys, resize), resized(self.values, resize)
        self.length += T
        columns = torch.arange(self.length - T, self.length, device=self.keys.device)
        slots = self.table.assign(columns.expand(B, T), self.length).flatten()
        k, v = (x.detach().transpose(1, 2).flatten(0, 1) for x in (key_states, value_states))
        append_kv(self.keys, self.values, k, v.to(k.dtype), slots)
        table = self.table.pages[:, : self.length]
        return tuple(
            without_gradient("PagedCache", partial(Pages, pool, table, self.reach), [states])
            for pool, states in ((self.keys, key_states), (self.values, value_states))
        )

    def get_seq_length(self) -> int:
        return self.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def reset(self) -> None:
        PagedLayer.__init__(self)

    def crop(self, tokens_to_remove: int) -> None:
        """Takes the count as a negative number, as transformers gives it."""
        if used := self.used_states():
            self.number_of_states = len(used)
            super().crop(tokens_to_remove)
        if tokens_to_remove:
            self.length = len(range(self.length)[:tokens_to_remove])
        self.settled = self.length

    def batch_select_indices(self, indices: Tensor) -> None:
        LinearAttentionLayer.reorder_cache(self, indices)
        if self.is_initialized:
            self.table.select_rows(indices)

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        states = [*self.conv_states.values(), *self.recurrent_states.values()]
        held = [self.table.pages] if self.is_initialized else [x for x in states if x is not None]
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
        found = super().__getitem__(index)
        if isinstance(found, PagedLayer):
            found.make_states_writable()
        return found


class PagedCache(Cache):
    """A `past_key_values` for `attn_implementation="sdm_ops"`. It grows as it is filled.

    Its pages hold one token each, so beams share their prefix, and a rejected draft costs only an
    edit of the page table. It frees the pages that have left a sliding window, and also keeps the
    recurrent states of a hybrid model.

    Raises:
        ValueError: Once a model asks it for anything else, such as an index of its keys.
    """

    layers: _Layers

    def __init__(self) -> None:
        super().__init__(layers=_Layers())

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        stored.upgrade_paged_cache(self, _Layers)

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
