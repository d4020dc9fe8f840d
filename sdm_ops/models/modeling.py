"""The hybrid as transformers models."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel, initialization
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.utils import can_return_tuple

from ..hybrid.config import SDMHybridConfig
from ..hybrid.layers import Decoder, HybridLayer, Mixer, Rotation, without_weight_decay
from ..hybrid.packing import Packing
from ..hybrid.training import TrainingMixer
from ..memory.layer import SparseDeltaMemory
from ..memory.projections import Projection, init_normal, initial_decays
from ..runtime.checks import error_message
from .cache import Prompt, SDMHybridCache

# Newer releases of transformers call `past_key_values` this. A forward takes either name.
_OUTPUT_FIELDS = {field.name for field in dataclasses.fields(CausalLMOutputWithPast)}
_CACHE = "cache" if "cache" in _OUTPUT_FIELDS else "past_key_values"


def _error(name: str, expected: str, got: object) -> ValueError:
    return ValueError(error_message("SDMHybridModel", name, expected, got))


def _checked_prompt(
    x: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None, past: int
) -> Prompt:
    B, T, _ = x.shape
    if attention_mask is None:
        live = torch.ones(B, T, dtype=torch.bool, device=x.device)
    elif attention_mask.shape != (B, past + T):
        raise _error("attention_mask", f"of shape {[B, past + T]}", list(attention_mask.shape))
    else:
        live = attention_mask[:, past:] != 0
    if position_ids is not None and position_ids.shape != (B, T) and position_ids.shape != (1, T):
        raise _error("position_ids", f"of shape {[B, T]}", list(position_ids.shape))
    return Prompt(x, live, None if position_ids is None else position_ids.expand(B, T))


class SDMHybridPreTrainedModel(PreTrainedModel):
    config: SDMHybridConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules = [HybridLayer.__name__]  # noqa: RUF012
    _supports_sdpa = _supports_flex_attn = True  # either name is taken, and the model chooses
    _is_stateful = True  # so `generate` refuses drafts, which would need a crop

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        """The functions of `initialization`, and here of `nn.init` too, spare what was loaded."""
        if isinstance(module, SparseDeltaMemory):
            A_log, dt_bias = initial_decays(module.A_log, module.config.A_init_range)
            initialization.copy_(module.A_log, A_log)
            initialization.copy_(module.dt_bias, dt_bias)
            if module.memory is not None:
                init_normal(module.memory, module.config.dim)
        elif isinstance(module, Projection):
            module.reset_parameters()
        else:
            super()._init_weights(module)

    def no_weight_decay(self) -> set[str]:
        """The names of each memory's `A_log` and `dt_bias`, which an optimiser should not decay."""
        return without_weight_decay(self)


class SDMHybridModel(SDMHybridPreTrainedModel):
    """The hybrid without its output layer.

    Args:
        config: An `SDMHybridConfig`.

    Example:
        >>> config = SDMHybridConfig(vocab_size=9, hidden_size=128, num_hidden_layers=1)
        >>> SDMHybridModel(config)(torch.tensor([[1, 2, 3]])).last_hidden_state.shape
        torch.Size([1, 3, 128])
    """

    def __init__(self, config: SDMHybridConfig) -> None:
        super().__init__(config)
        decoder = Decoder(config.architecture())
        self.architecture = decoder.architecture
        self.embed_tokens = decoder.embed_tokens
        self.layers = decoder.layers
        self.norm = decoder.norm
        self.gradient_checkpointing = False
        self.post_init()

    def _run_layers(
        self, x: Tensor, positions: Tensor, mixers: Sequence[Mixer], keeps_all: bool
    ) -> list[Tensor]:
        """The final hidden states, and with `keeps_all` each layer's input before them."""
        rotation, states = Rotation.at(positions, self.architecture), []
        for layer, mixer in zip(self.layers, mixers, strict=True):
            if keeps_all:
                states.append(x)
            if self.gradient_checkpointing and self.training:
                x = self._gradient_checkpointing_func(layer.__call__, x, rotation, mixer)
            else:
                x = layer(x, rotation, mixer)
        return [*states, self.norm(x)]

    def _run_rows(self, x: Tensor, keeps_all: bool) -> list[Tensor]:
        mixer = TrainingMixer.of_rows(x, self.architecture.sliding_window)
        positions = torch.arange(x.shape[1], device=x.device)[None]
        return self._run_layers(x, positions, [mixer] * len(self.layers), keeps_all)

    def _run_documents(self, prompt: Prompt, keeps_all: bool) -> list[Tensor]:
        packing = Packing.of(prompt.live)
        positions = packing.positions() if prompt.position_ids is None else prompt.position_ids
        mixer = TrainingMixer.of_documents(packing, positions, self.architecture.sliding_window)
        inputs = packing.pack(prompt.embeddings), packing.pack(positions)
        states = self._run_layers(*inputs, [mixer] * len(self.layers), keeps_all)
        return [packing.unpack(x) for x in states]

    @torch.no_grad()
    def _continue(self, cache: SDMHybridCache, prompt: Prompt, keeps_all: bool) -> list[Tensor]:
        if (earlier := cache.prompt) is not None:
            cache.prompt = None
            try:
                self._continue(cache, earlier, keeps_all=False)
            except BaseException:
                cache.reset()
                cache.prompt = earlier
                raise
        (x, live, given), packing = prompt, Packing.of(prompt.live)
        if given is not None and x.shape[1] > 1:
            documents = (packing.document_starts(given) & packing.pack(live)[0]).sum()
            if documents > live.any(1).sum():
                raise _error("position_ids", "of one document a row with a cache", "packed ones")
        mixers, positions = cache._extend(self.layers, self.architecture, x, packing)
        inputs = packing.pack(x), packing.pack(positions if given is None else given)
        return [packing.unpack(x) for x in self._run_layers(*inputs, mixers, keeps_all)]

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
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        """As Mistral's. Given a cache, it has no gradient. It gives no attention weights."""
        if (input_ids is None) == (inputs_embeds is None):
            raise _error("input_ids or inputs_embeds", "alone", "both or neither")
        if kwargs.get("output_attentions"):
            raise _error("output_attentions", "off, since no weights are formed", True)
        cache = past_key_values if cache is None else cache
        if cache is not None and not isinstance(cache, SDMHybridCache):
            raise _error(_CACHE, "to be an SDMHybridCache", type(cache).__name__)
        if cache is not None and self.training and torch.is_grad_enabled():
            raise _error(_CACHE, "only in eval mode, since it has no gradient", "one in training")
        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states
        x = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        past = 0 if cache is None else cache.get_seq_length()
        prompt = _checked_prompt(x, attention_mask, position_ids, past)

        if cache is not None:
            states = self._continue(cache, prompt, output_hidden_states)
        elif attention_mask is None and position_ids is None:
            states = self._run_rows(x, output_hidden_states)
        else:
            states = self._run_documents(prompt, output_hidden_states)
        wants_cache = self.config.use_cache if use_cache is None else use_cache
        if cache is None and wants_cache and not self.training:
            cache = SDMHybridCache(Prompt(x.detach(), prompt.live, prompt.position_ids))
        return BaseModelOutputWithPast(
            last_hidden_state=states[-1],
            hidden_states=tuple(states) if output_hidden_states else None,
            **{_CACHE: cache},
        )


class SDMHybridForCausalLM(SDMHybridPreTrainedModel, GenerationMixin):
    """The hybrid language model.

    Padding, on either side, reaches no other token. Nor does one document reach the next where
    `position_ids` start again.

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

    def _prepare_cache_for_generation(
        self, generation_config: Any, model_kwargs: dict[str, Any], *others: Any, **named: Any
    ) -> None:
        is_default = generation_config.cache_implementation in (None, "dynamic")
        if generation_config.use_cache and is_default and model_kwargs.get(_CACHE) is None:
            model_kwargs[_CACHE] = SDMHybridCache()
        else:
            super()._prepare_cache_for_generation(generation_config, model_kwargs, *others, **named)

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
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """As Mistral's. Given a cache, it has no gradient. It gives no attention weights."""
        outputs = self.model(
            input_ids, attention_mask, position_ids, past_key_values, inputs_embeds, use_cache,
            output_hidden_states, cache, return_dict=True, **kwargs,
        )  # fmt: skip
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits, loss = self.lm_head(outputs.last_hidden_state[:, kept]), None
        if labels is not None:
            loss = self.loss_function(logits, labels, vocab_size=self.config.vocab_size, **kwargs)
        return CausalLMOutputWithPast(
            loss=loss,
            logits=logits,
            hidden_states=outputs.hidden_states,
            **{_CACHE: getattr(outputs, _CACHE)},
        )
