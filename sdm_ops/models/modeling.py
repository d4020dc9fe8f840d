"""The hybrid as transformers models."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel, initialization
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.utils import can_return_tuple

from .. import stored
from ..common.decays import initial_decays
from ..delta.layer import GatedDeltaNet
from ..delta.norm import GatedRMSNorm
from ..hybrid.architecture import bad_field
from ..hybrid.batch import Batch, Documents
from ..hybrid.config import FIELDS, InstalledCode, SDMHybridConfig
from ..hybrid.decoder import Decoder, HybridLayer, without_weight_decay
from ..hybrid.kinds import kinds_of
from ..memory.layer import SparseDeltaMemory
from ..memory.projections import Projection, init_normal
from ..runtime.autograd import without_gradient
from .cache import SDMHybridCache
from .documents import (
    Layout,
    bad_input,
    has_layout,
    read_layout,
    require_one_document,
    require_whole_rows,
)
from .state import SDMHybridState

# Newer releases of transformers call `past_key_values` this. A forward takes either name.
_OUTPUT_FIELDS = {field.name for field in dataclasses.fields(CausalLMOutputWithPast)}
_CACHE = "cache" if "cache" in _OUTPUT_FIELDS else "past_key_values"

# The fields that a model follows when they are edited after it was built.
_EDITABLE = {
    "sliding_window", "layer_types", "rope_parameters", "max_position_embeddings", "pool_dtype",
    "tie_word_embeddings",
}  # fmt: skip
_OF_MEMORIES = "memory_layers", "memory_placement"


@dataclasses.dataclass
class ModelOutputWithState(BaseModelOutputWithPast):
    state: SDMHybridState | None = None


@dataclasses.dataclass
class CausalLMOutputWithState(CausalLMOutputWithPast):
    state: SDMHybridState | None = None


class SDMHybridPreTrainedModel(InstalledCode, PreTrainedModel):
    config: SDMHybridConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules = [HybridLayer.__name__]  # noqa: RUF012
    _supports_sdpa = _supports_flex_attn = True  # either name is taken, and the model chooses

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        """The functions of `initialization`, and here of `nn.init` too, spare what was loaded."""
        if isinstance(module, SparseDeltaMemory):
            A_log, dt_bias = initial_decays(module.A_log, module.config.A_init_range)
            initialization.copy_(module.A_log, A_log)
            initialization.copy_(module.dt_bias, dt_bias)
            if module.memory is not None:
                init_normal(module.memory, module.config.dim)
        elif isinstance(module, GatedDeltaNet):
            for name, value in module.initial_values().items():
                initialization.copy_(getattr(module, name), value)
        elif isinstance(module, Projection | GatedRMSNorm):
            module.reset_parameters()
        elif isinstance(module, nn.Embedding):
            # Training soon outweighs smaller embeddings with a part that all tokens share. They
            # then select the same few slots, and a memory learns to recall later.
            std = max(self.config.initializer_range, module.embedding_dim**-0.5)
            initialization.normal_(module.weight, std=std)
        else:
            super()._init_weights(module)

    def no_weight_decay(self) -> set[str]:
        """The names of each `A_log` and `dt_bias`, which an optimiser should not decay."""
        return without_weight_decay(self)

    def save_pretrained(self, *arguments: Any, **options: Any) -> Any:
        """Refuses a config that has been edited to describe another model."""
        for module in self.modules():
            if isinstance(module, SDMHybridModel):
                module.follow_config()
        return super().save_pretrained(*arguments, **options)


class SDMHybridModel(SDMHybridPreTrainedModel, Decoder):
    """The hybrid without its output layer.

    Args:
        config: An `SDMHybridConfig`.

    Example:
        >>> config = SDMHybridConfig(vocab_size=9, hidden_size=128, num_hidden_layers=1)
        >>> SDMHybridModel(config)(torch.tensor([[1, 2, 3]])).last_hidden_state.shape
        torch.Size([1, 3, 128])
    """

    _gradient_checkpointing_func: Callable[..., Tensor]
    post_init: Callable[[], None]

    def __init__(self, config: SDMHybridConfig) -> None:
        super().__init__(config)
        self.build(config.architecture())
        self.gradient_checkpointing = False
        self.post_init()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        stored.upgrade_hybrid(self)

    def follow_config(self) -> None:
        """Takes up any edit of the config, or refuses one that the modules do not match."""
        if all(getattr(self.config, name) == getattr(self.architecture, name) for name in FIELDS):
            return
        edited = self.config.architecture()
        # The vocabulary may have been resized and layers removed, with the config edited to match.
        built = {name: getattr(self.architecture, name) for name in FIELDS} | {
            "vocab_size": self.embed_tokens.weight.shape[0],
            "num_hidden_layers": len(self.layers),
        }
        indices = range(edited.num_hidden_layers)
        kinds = [[kind.attribute for kind in kinds_of(edited, i)] for i in indices]
        same_memories = all(getattr(edited, name) == built[name] for name in _OF_MEMORIES)
        if kinds == [layer.mixer_names for layer in self.layers]:
            built |= {name: getattr(edited, name) for name in _OF_MEMORIES}
        elif len(kinds) == len(self.layers) and same_memories:
            expected = "to keep the linear_attention layers with which the model was built"
            raise bad_field("layer_types", expected, edited.layer_types)
        for name, value in built.items():
            if name not in _EDITABLE and getattr(edited, name) != value:
                expected = f"to stay {value!r}, with which the model was built"
                raise bad_field(name, expected, getattr(edited, name))
        self.follow(edited)

    def _run(
        self, x: Tensor, batch: Batch, cache: Any, keeps_all: bool, carries: Any = None
    ) -> list[Tensor]:
        """The final hidden states, and with `keeps_all` each layer's input before them."""
        inputs = []

        def call_layer(layer: HybridLayer, x: Tensor, *others: Any) -> Tensor:
            if keeps_all:
                inputs.append(x)
            if self.gradient_checkpointing and self.training and batch.requests is None:
                return self._gradient_checkpointing_func(layer.__call__, x, *others)
            return layer(x, *others)

        x = self.run_layers(x, batch, carries if cache is None else cache.states, call_layer)
        if cache is not None:
            cache.is_being_written = False
        return [*inputs, self.norm(x)]

    def _run_rows(self, x: Tensor, cache: SDMHybridCache | None, keeps_all: bool) -> list[Tensor]:
        """The training path, where each row is one document. It fills `cache`, which is new."""
        requests = None
        if cache is not None:
            packing = read_layout(x, None, None, {}, past=0).packing
            requests = cache.extend(self, packing, packing.positions())
        return self._run(x, Batch.of_rows(self.architecture, x, requests), cache, keeps_all)

    def _run_documents(
        self, x: Tensor, layout: Layout, cache: SDMHybridCache | None, keeps_all: bool
    ) -> list[Tensor]:
        """The training path with padding or documents. `cache` gets each row's last document."""
        packing, requests = layout.packing, None
        documents, first_tokens = layout.documents()
        positions = layout.position_ids
        if positions is None:
            tokens = torch.arange(len(first_tokens), device=x.device)
            positions = packing.unpack((tokens - first_tokens)[None])
        if cache is not None:
            starts = packing.unpack(first_tokens[None]).where(packing.live, -1)
            is_last = packing.live & (starts == starts.amax(1, keepdim=True))
            requests = cache.extend(self, packing, positions, is_last)
        batch = Batch(self.architecture, packing.pack(positions), documents, requests)
        return [packing.unpack(y) for y in self._run(packing.pack(x), batch, cache, keeps_all)]

    def _run_from(
        self, x: Tensor, state: SDMHybridState, keeps_all: bool
    ) -> tuple[list[Tensor], SDMHybridState]:
        """The training path, where each row goes on from `state`."""
        B, T, _ = x.shape
        carries = state._carries(self, B)
        positions = state.lengths[:, None] + torch.arange(T, device=x.device)
        batch = Batch(self.architecture, positions, Documents(None))
        return self._run(x, batch, None, keeps_all, carries), state._advanced(carries, T)

    def _continue(
        self, x: Tensor, layout: Layout, cache: SDMHybridCache, keeps_all: bool
    ) -> list[Tensor]:
        """The serving path. A backward that reaches its results raises."""
        packing, positions = layout.packing, layout.position_ids
        if positions is None:
            earlier = cache.next_positions
            positions = packing.positions() + (0 if earlier is None else earlier[:, None])
        with torch.no_grad():
            requests = cache.extend(self, packing, positions)
            batch = Batch(self.architecture, packing.pack(positions), None, requests)
            states = self._run(packing.pack(x), batch, cache, keeps_all)
        if not torch.is_grad_enabled():
            return [packing.unpack(y) for y in states]
        name, sources = "A forward that is given a cache", [x, *self.parameters()]
        return [without_gradient(name, partial(packing.unpack, y), sources) for y in states]

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: SDMHybridCache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        cache: SDMHybridCache | None = None,
        state: SDMHybridState | None = None,
        return_state: bool = False,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        """As Mistral's. Given a cache, its backward raises. It gives no attention weights.

        With `return_state`, the result has an `SDMHybridState`. The rows go on from a `state`.
        """
        if (input_ids is None) == (inputs_embeds is None):
            raise bad_input("input_ids or inputs_embeds", "alone", "both or neither")
        if kwargs.get("output_attentions"):
            raise bad_input("output_attentions", "off, since no weights are formed", True)
        cache = past_key_values if cache is None else cache
        if cache is not None and not isinstance(cache, SDMHybridCache):
            raise bad_input(_CACHE, "to be an SDMHybridCache", type(cache).__name__)
        if cache is not None and self.training and torch.is_grad_enabled():
            raise bad_input(
                _CACHE, "only in eval mode, since it has no gradient", "one in training"
            )
        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states
        self.follow_config()
        x = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds

        if state is not None or return_state:
            if cache is not None or not isinstance(state, SDMHybridState | None):
                got = "a cache" if cache is not None else type(state).__name__
                raise bad_input("state", "to be an SDMHybridState, and with no cache", got)
            require_whole_rows(attention_mask, position_ids, kwargs)
            states, state = self._run_from(
                x, state or SDMHybridState(self, x), output_hidden_states
            )
        elif cache is not None:
            stored.finish_hybrid_cache(cache, self)
            cache.check(self, len(x))
            layout = read_layout(x, attention_mask, position_ids, kwargs, cache.get_seq_length())
            require_one_document(layout, attention_mask, cache.next_positions)
            states = self._continue(x, layout, cache, output_hidden_states)
        else:
            wants_cache = self.config.use_cache if use_cache is None else use_cache
            cache = SDMHybridCache() if wants_cache and not self.training else None
            if has_layout(attention_mask, position_ids, kwargs):
                layout = read_layout(x, attention_mask, position_ids, kwargs, past=0)
                states = self._run_documents(x, layout, cache, output_hidden_states)
            else:
                states = self._run_rows(x, cache, output_hidden_states)
        hidden_states = tuple(states) if output_hidden_states else None
        found = {"last_hidden_state": states[-1], "hidden_states": hidden_states, _CACHE: cache}
        if return_state:
            return ModelOutputWithState(**found, state=state)
        return BaseModelOutputWithPast(**found)


class SDMHybridForCausalLM(SDMHybridPreTrainedModel, GenerationMixin):
    """The hybrid language model.

    Padding reaches no other token, and no packed document reaches the next. Documents may be marked
    by `position_ids` that start again, by `cu_seq_lens_q`, by `seq_idx` or by numbers in the mask.

    Args:
        config: An `SDMHybridConfig`.

    Example:
        >>> memory = {"slots_per_head": 64, "num_writes": 4, "num_reads": 4}
        >>> config = SDMHybridConfig(
        ...     vocab_size=9, hidden_size=128, num_hidden_layers=2, memory_layers=[1], memory=memory
        ... )
        >>> model, prompt = SDMHybridForCausalLM(config).eval(), torch.tensor([[1, 5]])
        >>> model.generate(prompt, min_new_tokens=3, max_new_tokens=3).shape
        torch.Size([1, 5])
    """

    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}  # noqa: RUF012

    def __init__(self, config: SDMHybridConfig) -> None:
        super().__init__(config)
        self.model = SDMHybridModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def _prepare_attention_mask_for_generation(
        self, inputs_tensor: Tensor, generation_config: Any, *others: Any, **named: Any
    ) -> Tensor:
        """An assistant that is given no mask has no padding, though its tokens may look like it."""
        guessed = super()._prepare_attention_mask_for_generation(
            inputs_tensor, generation_config, *others, **named
        )
        return torch.ones_like(guessed) if generation_config.is_assistant else guessed

    def _prepare_cache_for_generation(
        self, generation_config: Any, model_kwargs: dict[str, Any], *others: Any, **named: Any
    ) -> None:
        mask = model_kwargs.get("attention_mask")
        if mask is not None and not mask[..., -1].all():  # `generate` would go on from the padding
            raise bad_input("attention_mask", "padded on the left in generate", "right padding")
        is_default = generation_config.cache_implementation in (None, "dynamic")
        if generation_config.use_cache and is_default and model_kwargs.get(_CACHE) is None:
            model_kwargs[_CACHE] = SDMHybridCache()
            if generation_config.is_assistant:
                model_kwargs[_CACHE].activate_past_recording()
        else:
            super()._prepare_cache_for_generation(generation_config, model_kwargs, *others, **named)

    def _assisted_decoding(self, *arguments: Any, **options: Any) -> Any:
        """transformers leaves the cache recording, so that later tokens would pile up as drafts."""
        try:
            return super()._assisted_decoding(*arguments, **options)
        finally:
            if isinstance(cache := options.get(_CACHE), SDMHybridCache):
                cache.is_recording = False

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: SDMHybridCache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        cache: SDMHybridCache | None = None,
        state: SDMHybridState | None = None,
        return_state: bool = False,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """As Mistral's. Given a cache, its backward raises. It gives no attention weights.

        With `return_state`, the result has an `SDMHybridState`. The rows go on from a `state`.
        """
        outputs = self.model(
            input_ids, attention_mask, position_ids, past_key_values, inputs_embeds, use_cache,
            output_hidden_states, cache, state, return_state, return_dict=True, **kwargs,
        )  # fmt: skip
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits, loss = self.lm_head(outputs.last_hidden_state[:, kept]), None
        if labels is not None:
            loss = self.loss_function(logits, labels, vocab_size=self.config.vocab_size, **kwargs)
        found = {"loss": loss, "logits": logits, "hidden_states": outputs.hidden_states}
        if return_state:
            return CausalLMOutputWithState(**found, state=outputs.state)
        return CausalLMOutputWithPast(**found, **{_CACHE: getattr(outputs, _CACHE)})
