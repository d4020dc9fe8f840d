"""`SDMHybridConfig`. vLLM reads it at every start, so it imports none of transformers' models."""

import copy
import dataclasses
import re
from pathlib import Path
from typing import Any

from huggingface_hub.dataclasses import strict
from transformers.configuration_utils import PreTrainedConfig

from .. import stored
from .architecture import DELTA_FIELDS, Architecture, bad_field

FIELDS = [field.name for field in dataclasses.fields(Architecture)]

# A config may carry any further attributes, but a name with one of these words describes a model.
_MODEL_WORDS = re.compile(
    "attn|attention|causal|window|alibi|rope|rotary|softcap|multiplier|scal(e|ing)|norm|bias|drop|"
    "activation|expert|moe|router|memory|linear_|lora_rank|qk|kv_|_heads|head_dim|layer|residual"
)
_NOT_ABOUT_THE_MODEL = {"ignore_keys_at_rope_validation", "classifier_dropout"}
# The value with which another model's field changes nothing, where that is not None, False or 0.
_NEUTRAL = {"is_causal": True, "use_sliding_window": True}

# A saved folder names this file, so that it also loads where nothing has imported the package.
_LOADER = "sdm_hybrid"
_LOADER_CODE = "from sdm_ops.models import SDMHybridConfig, SDMHybridForCausalLM, SDMHybridModel\n"
_AUTO_MAP = {
    "AutoConfig": f"{_LOADER}.SDMHybridConfig",
    "AutoModel": f"{_LOADER}.SDMHybridModel",
    "AutoModelForCausalLM": f"{_LOADER}.SDMHybridForCausalLM",
}


def _is_unimplemented(kind: type, name: str, value: object) -> bool:
    is_ours = name.startswith("_") or hasattr(kind, name) or name in _NOT_ABOUT_THE_MODEL
    if is_ours or value is None or not _MODEL_WORDS.search(name):
        return False
    if name in _NEUTRAL:
        return value != _NEUTRAL[name]
    return value != 1 if re.search("multiplier|scal", name) else bool(value)


class InstalledCode:
    """For the classes that a saved folder's loader imports."""

    @classmethod
    def register_for_auto_class(cls, *arguments: Any, **options: Any) -> None:
        """transformers would otherwise copy the package's source files into each saved folder."""
        if not cls.__module__.startswith("sdm_ops."):
            super().register_for_auto_class(*arguments, **options)  # type: ignore[misc]


@strict
class SDMHybridConfig(InstalledCode, PreTrainedConfig, Architecture):
    """The shape of a hybrid of grouped-query attention, gated delta nets and sparse delta memory.

    The fields that Mistral's or Llama's config has mean the same here. `hidden_act` must be "silu",
    and `attention_dropout` must be 0.

    Args:
        sliding_window: The keys that a token sees, its own included. `None` is full attention.
        layer_types: "full_attention", "sliding_attention" or "linear_attention", which is a gated
            delta net, for each layer. By default every layer attends by `sliding_window`.
        linear_num_key_heads: Of the gated delta nets. It, `linear_num_value_heads`,
            `linear_key_head_dim`, `linear_value_head_dim` and `linear_conv_kernel_dim` are as in
            Qwen3-Next.
        qk_norm: Whether each head's queries and keys pass through an RMSNorm, as in Qwen3.
        rope_parameters: As in transformers, with the type "default", "linear", "llama3" or "yarn".
        memory_layers: The indices of the layers that have a memory. The default is every fourth.
        memory_placement: With "replace", such a layer has the memory in place of its mixer. With
            "beside" it has both, and adds their results.
        memory: The fields of `MemoryConfig`, but for `dim`, which is `hidden_size`.
        fp8: Whether the feed-forward layers multiply in FP8. Checkpoints keep their wide weights.
        pool_dtype: That of the banks while serving: "float32", which is the default, "float16" or
            "bfloat16".

    Raises:
        ValueError: For a field that is out of range, or that would change the model and is not
            implemented. The message names it.

    Example:
        >>> SDMHybridConfig(num_hidden_layers=8, memory={"slots_per_head": 4096}).memory_layers
        [3, 7]
    """

    model_type = "sdm_hybrid"
    keys_to_ignore_at_inference = ["past_key_values", "cache"]  # noqa: RUF012

    initializer_range: float = 0.02
    use_cache: bool = True
    pad_token_id: int | None = None
    bos_token_id: int | None = 1
    eos_token_id: int | list[int] | None = 2

    def __post_init__(self, **kwargs: Any) -> None:
        self._fill_in_defaults()
        PreTrainedConfig.__post_init__(self, **kwargs)
        self.architecture()

    def __setattr__(self, name: str, value: Any) -> None:
        if _is_unimplemented(type(self), name, value):
            raise bad_field(name, "to be unset, since the model does not implement it", value)
        super().__setattr__(name, value)

    def architecture(self) -> Architecture:
        """A checked copy of the fields as they now stand."""
        return Architecture(**{name: copy.deepcopy(getattr(self, name)) for name in FIELDS})

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        def is_new(name: str) -> bool:
            added = "layer_types", "qk_norm", "memory_placement", *DELTA_FIELDS.values()
            return name in added or _is_unimplemented(cls, name, config_dict[name])

        return super().from_dict(stored.without_ignored_fields(config_dict, is_new), **kwargs)

    def to_dict(self) -> dict[str, Any]:
        return {"auto_map": dict(_AUTO_MAP)} | super().to_dict()

    def save_pretrained(self, save_directory: Any, *arguments: Any, **options: Any) -> None:
        self.architecture()
        (folder := Path(save_directory)).mkdir(parents=True, exist_ok=True)
        (folder / f"{_LOADER}.py").write_text(_LOADER_CODE)
        super().save_pretrained(save_directory, *arguments, **options)
