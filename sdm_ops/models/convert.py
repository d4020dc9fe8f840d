"""`add_memory`: from a pretrained transformer to a hybrid that starts with the same logits."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..hybrid.config import FIELDS, SDMHybridConfig
from ..hybrid.kinds.attention import Attention
from ..hybrid.kinds.memory import Memory
from ..runtime.checks import error_message
from .modeling import SDMHybridForCausalLM

_FAMILIES = ("Llama", "Mistral", "Phi3", "Qwen2", "Qwen3")
_COPIED_FIELDS = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "rms_norm_eps", "rope_parameters", "max_position_embeddings",
    "hidden_act", "attention_dropout", "initializer_range", "pad_token_id", "bos_token_id",
    "eos_token_id",
)  # fmt: skip
# The source's weights decide these.
_FIXED_FIELDS = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "head_dim", "qk_norm", "attention_bias", "mlp_bias",
)  # fmt: skip
# Fields of the source that the hybrid lacks, and the value with which each changes nothing.
_LACKING_FIELDS = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "is_causal": True}
_JOINED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def _refusal(name: str, expected: str, got: object) -> ValueError:
    return ValueError(error_message("add_memory", name, expected, got))


def _check_source(model: Any) -> None:
    known = [f"{family}ForCausalLM" for family in _FAMILIES]
    if type(model).__name__ not in known:
        raise _refusal("model", f"among {known}", type(model).__name__)
    for name, neutral in _LACKING_FIELDS.items():
        if (value := getattr(model.config, name, neutral)) not in (neutral, None):
            raise _refusal(f"the model's {name}", f"to be {neutral}", value)
    for name, module in model.named_modules():
        if name.endswith(("_proj", "lm_head")) and type(module) is not nn.Linear:
            expected = "to be an nn.Linear: merge any adapter, and do not quantise"
            raise _refusal(name, expected, type(module).__name__)
    for name, weight in model.named_parameters():
        if weight.is_meta or type(weight) is not nn.Parameter:
            raise _refusal(name, "to be loaded whole", "an offloaded, sharded or quantised weight")


def _fields_of(model: Any) -> dict[str, Any]:
    """The options are read from the modules, since each family heeds only some of its config."""
    config, layer = model.config, model.model.layers[0]
    fields = {name: copy.deepcopy(getattr(config, name)) for name in _COPIED_FIELDS}
    return fields | dict(
        head_dim=layer.self_attn.head_dim,
        qk_norm=hasattr(layer.self_attn, "q_norm"),
        attention_bias=any(name.endswith("bias") for name, _ in layer.self_attn.named_parameters()),
        mlp_bias=layer.mlp.down_proj.bias is not None,
        tie_word_embeddings=model.lm_head.weight is model.model.embed_tokens.weight,
        sliding_window=None if config.model_type == "llama" else config.sliding_window,
        layer_types=list(config.layer_types) if config.model_type.startswith("qwen") else None,
    )


def _config_for(model: Any, given: dict[str, Any]) -> SDMHybridConfig:
    fields = _fields_of(model)
    for name, value in given.items():
        if name not in FIELDS and not hasattr(SDMHybridConfig, name):
            raise _refusal("each further argument", "to be a field of SDMHybridConfig", name)
        ties_anew = name == "tie_word_embeddings" and value
        if (name in _FIXED_FIELDS or ties_anew) and value != fields[name]:
            raise _refusal(name, f"to stay {fields[name]}, as in the model's weights", value)
    if "sliding_window" in given:
        fields["layer_types"] = None
    elif model.config.model_type == "llama" and getattr(model.config, "sliding_window", None):
        expected = "to be given, since a Llama heeds its own in its cache but not in its mask"
        raise _refusal("sliding_window", expected, "only the model's")
    fields |= dict(memory_placement="beside", dtype=model.dtype)
    return SDMHybridConfig(**fields | given)


def _weight_for(name: str, source: dict[str, Tensor]) -> Tensor:
    """A copy of what the hybrid's weight of this name holds."""
    if name in source:
        return source[name].clone()
    if name.endswith("o_proj.bias"):  # Qwen2 has a bias on its other projections alone
        weight = source[name.replace(".bias", ".weight")]
        return weight.new_zeros(len(weight))
    joined = name.split(".")[-2]
    return torch.cat([source[name.replace(joined, part)] for part in _JOINED[joined]])


def add_memory(
    model: Any, memory_layers: Sequence[int], memory: dict[str, Any] | None = None, **fields: Any
) -> SDMHybridForCausalLM:
    """Makes a hybrid from a pretrained Llama, Mistral, Phi-3, Qwen2 or Qwen3.

    The memories stand beside attention, and their output projections start at zero. So the result
    has the source's logits, unless `fields` change them.

    Args:
        model: A causal language model of one of those families. It is left as it was.
        memory_layers: The indices of the layers that get a memory.
        memory: The fields of `MemoryConfig`, without `dim`.
        **fields: Override the config. `sliding_window` then holds for every layer.

    Returns:
        A model with its own copy of the weights, in the source's dtype and on its first device.

    Raises:
        ValueError: For a model or a field that the hybrid cannot reproduce. The message names it.

    Example:
        >>> from transformers import LlamaConfig, LlamaForCausalLM
        >>> sizes = dict(hidden_size=64, num_attention_heads=2, intermediate_size=64, vocab_size=9)
        >>> llama = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, **sizes))
        >>> hybrid, ids = add_memory(llama, [1], {"slots_per_head": 256}), torch.tensor([[1, 5, 2]])
        >>> torch.allclose(hybrid(ids).logits, llama(ids).logits, atol=1e-5)
        True
    """
    _check_source(model)
    config = _config_for(model, fields | dict(memory_layers=memory_layers, memory=memory))
    with torch.device("meta"):
        hybrid = SDMHybridForCausalLM(config)
    for mixer in hybrid.model.mixers():
        if not isinstance(mixer, Attention):
            mixer.to_empty(device=model.device).reset_parameters()
        if isinstance(mixer, Memory):
            nn.init.zeros_(mixer.Wo.weight)

    source = model.state_dict()
    wanted = [name for name, x in hybrid.named_parameters() if x.is_meta]
    weights = {name: _weight_for(name, source) for name in wanted}
    hybrid.load_state_dict(weights, strict=False, assign=True)
    if config.tie_word_embeddings:
        hybrid.lm_head.weight = hybrid.model.embed_tokens.weight
    hybrid.generation_config = copy.deepcopy(model.generation_config)
    # The hybrid has only its own kind of cache, and a flag would have this rebuilt from its config.
    hybrid.generation_config.update(cache_implementation=None, _from_model_config=False)
    return hybrid.to(model.device, config.dtype).train(model.training)
