"""What transformers makes of a config."""

import copy
import dataclasses
import json
import warnings

import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig

transformers.logging.set_verbosity(transformers.logging.CRITICAL)


class DeepseekConfig(PreTrainedConfig):
    """transformers has no class for this family, whose checkpoints bring their own. These are its defaults."""

    model_type = "deepseek"
    vocab_size: int = 102400
    max_position_embeddings: int = 2048
    hidden_size: int = 4096
    num_hidden_layers: int = 30
    num_attention_heads: int = 32
    num_key_value_heads: int | None = 32
    intermediate_size: int = 11008
    rms_norm_eps: float = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    rope_parameters: dict | None = None
    n_routed_experts: int | None = None
    n_shared_experts: int | None = None
    num_experts_per_tok: int | None = None
    moe_intermediate_size: int = 1407
    first_k_dense_replace: int = 0
    moe_layer_freq: int = 1
    norm_topk_prob: bool = False


def class_of(model_type):
    return DeepseekConfig if model_type == DeepseekConfig.model_type else CONFIG_MAPPING[model_type]


def text_of(config):
    return config.get("text_config", config)


def declared_keys(instance, undeclared):
    """The instance as JSON, without the older spellings and unknown keys that it merely carries along."""
    kept = {field.name for field in dataclasses.fields(instance)}
    kept |= {"model_type", "per_layer_config", "is_causal", *instance.attribute_map.values(), *undeclared}
    return {name: value for name, value in instance.to_dict().items() if name in kept}


def has_every_rope_table(explicit):
    """A model with a RoPE table for each layer type cannot be built if one is missing, or has no base."""
    tables = explicit["rope_parameters"] or {}
    return all((tables.get(kind) or {}).get("rope_theta") for kind in explicit["layer_types"])


def resolve(case, config):
    """The fully explicit config that the class makes of this one, or None if transformers rejects it."""
    try:
        with warnings.catch_warnings(action="ignore"):
            instance = class_of(case.model_type).from_dict(copy.deepcopy(config))
        text = instance.get_text_config()
        if getattr(text, "rope_parameters", None):
            # A model does this once more when it computes its frequencies, and by then sees every top-level key.
            text.standardize_rope_params()
    except Exception:  # noqa: BLE001 (the classes reject with errors of many kinds)
        return None

    explicit = declared_keys(text, case.undeclared)
    own_rope = case.keys.get("rope_parameters", {})
    if "full_attention" in own_rope and not has_every_rope_table(explicit):
        return None
    # The class leaves out two values that it would not read back as it holds them.
    if "partial_rotary_factor" in own_rope:
        explicit["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    if "global_head_dim" in case.keys:
        explicit.setdefault("per_layer_config", {})
    if text is not instance:
        explicit = declared_keys(instance, ()) | {"text_config": explicit}
        if case.tied_by_text and "tie_word_embeddings" not in config:
            explicit["tie_word_embeddings"] = text.tie_word_embeddings
    return json.loads(json.dumps(explicit))
