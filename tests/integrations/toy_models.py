"""Builds any of transformers' causal models at toy size, with random weights."""

import contextlib
import copy
import re
from functools import partial
from unittest import mock

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

MODEL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCABULARY = 128
MAX_PARAMETERS = 16_000_000


def _each(value, names):
    return dict.fromkeys(names.split(), value)


# For whichever of these a configuration has.
SIZES = {
    **_each(VOCABULARY, "vocab_size vocab_size_per_layer_input unpadded_vocab_size"),
    **_each(64, "hidden_size d_model n_embd embed_dim embedding_size emb_dim lru_width"),
    **_each(64, "intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim d_ff"),
    **_each(64, "intermediate_size_mlp dense_intermediate_size shared_intermediate_size dff"),
    **_each(64, "word_embed_proj_dim attention_hidden_size block_ff_dim mlp_intermediate_size"),
    **_each(32, "moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size"),
    **_each(32, "moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank"),
    **_each(16, "head_dim global_head_dim kv_channels attention_head_dim swa_head_dim rotary_dim"),
    **_each(16, "qk_rope_head_dim qk_nope_head_dim v_head_dim index_head_dim o_lora_rank"),
    **_each(16, "linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_head"),
    **_each(16, "hidden_size_per_layer_input mamba_head_dim mamba_headdim laurel_rank"),
    **_each(8, "mamba_n_heads mamba_num_heads n_mamba_heads mamba_d_state ssm_state_size"),
    **_each(8, "mamba_chunk_size chunk_size n_routed_experts num_experts num_local_experts"),
    **_each(8, "moe_num_experts zero_expert_num"),
    **_each(128, "mamba_d_ssm"),
    **_each(4, "num_attention_heads num_key_value_heads n_head n_heads num_heads attention_heads"),
    **_each(4, "decoder_attention_heads encoder_attention_heads linear_num_value_heads"),
    **_each(4, "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers"),
    **_each(4, "swa_num_attention_heads swa_num_key_value_heads linear_num_heads index_topk"),
    **_each(2, "num_experts_per_tok moe_topk moe_k top_k_experts linear_num_key_heads"),
    **_each(2, "index_n_heads o_groups num_kv_shared_layers"),
    **_each(1, "n_group topk_group n_groups mamba_n_groups first_k_dense_replace"),
    **_each(6, "sliding_window attention_window_size"),
    **_each(256, "max_position_embeddings n_positions max_seq_len"),
    **_each(0, "pad_token_id"),
    **_each(1, "bos_token_id eos_token_id decoder_start_token_id"),
}
_NEEDED = re.compile("heads$|head_dim$|experts")  # where a default of None does not build

_TWO_KINDS = ["linear_attention", "full_attention"] * 2
_ZAMBA = dict(attention_head_dim=32, attention_hidden_size=128)
SPECIAL = {
    "bamba": dict(attn_layer_indices=[1, 3]),
    "dots1": dict(n_shared_experts=1),
    "granitemoehybrid": dict(layer_types=_TWO_KINDS),
    "jamba": dict(attn_layer_period=2, attn_layer_offset=1),
    "lfm2_moe": dict(layer_types=["conv", "full_attention"] * 2),
    "mamba2": dict(num_heads=8),
    "mimo_v2_flash": dict(num_key_value_heads=2),
    "xmod": dict(default_language="en_XX"),
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA,
    "zaya": dict(num_experts_per_tok=1),
}


def _toy_options(config):
    """Lists with an entry for each layer keep as many kinds of entry as fit."""
    given, depth = config.to_dict(), getattr(config, "num_hidden_layers", None)
    options = {}
    for name, value in given.items():
        if name in SIZES and (isinstance(value, int) or (value is None and _NEEDED.search(name))):
            options[name] = SIZES[name]
        elif isinstance(sub := getattr(config, name, None), PreTrainedConfig):
            options[name] = _toy_options(sub) | {"model_type": sub.model_type}
        elif isinstance(value, list) and len(value) == depth:
            kinds = [x for i, x in enumerate(value) if x not in value[:i]]
            options[name] = [SIZES[name]] * 4 if name in SIZES else (kinds * 4)[:4]
    return options | ({"is_decoder": True} if "is_decoder" in given else {})


def build(model_type, **sizes):
    """On stock attention. It is None where these sizes do not suit the model, or leave it large."""
    with contextlib.suppress(Exception):
        options = _toy_options(AutoConfig.for_model(model_type)) | SPECIAL.get(model_type, {})
        config = AutoConfig.for_model(model_type, **options | sizes)
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(copy.deepcopy(config))
        if sum(p.numel() for p in model.parameters()) <= MAX_PARAMETERS:
            torch.manual_seed(0)
            model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
            return model.float().eval()
    return None


def stock_qwen(model_type, **sizes):
    """With decays that are slow enough for the gated delta layers' states to matter."""
    model = build(model_type, **sizes)
    for name, weight in model.named_parameters():
        if "linear_attn" in name:
            weight.data.normal_(-2 * name.endswith("A_log"), 0.3)
    return model


def load_fp8(model_class, folder, dequantize):
    """On any machine. transformers dequantises where it finds no GPU, and else keeps FP8 layers."""

    def choose(quantizer, *args, **kwargs):
        quantizer.quantization_config.dequantize = dequantize

    with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment", choose):
        return model_class.from_pretrained(folder, attn_implementation="eager")


_WITH_EXPERTS = dict(
    vocab_size=256, hidden_size=128, intermediate_size=128, moe_intermediate_size=128,
    num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=2, num_experts_per_tok=2,
    max_position_embeddings=128, initializer_range=0.05,
)  # fmt: skip
_DEEPSEEK = dict(
    n_routed_experts=4, n_group=1, topk_group=1, first_k_dense_replace=1, kv_lora_rank=32,
    q_lora_rank=32, qk_rope_head_dim=16, qk_nope_head_dim=16, v_head_dim=32,
)  # fmt: skip
EXPERT_MODELS = {
    "qwen3_moe": partial(transformers.Qwen3MoeConfig, **_WITH_EXPERTS, num_experts=4, head_dim=64),
    "deepseek_v3": partial(transformers.DeepseekV3Config, **_WITH_EXPERTS, **_DEEPSEEK),
}
