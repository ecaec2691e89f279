"""A small config for each program and model type. Its values differ from the class's defaults, so that removing a key shows."""

from dataclasses import dataclass, field, replace

SLIDING = "sliding_attention"
FULL = "full_attention"
LINEAR = "linear_attention"


@dataclass(frozen=True)
class Case:
    program: str
    model_type: str
    # The text model's keys.
    keys: dict
    # For a multimodal config: the model type in its `text_config`, and the keys at its top level.
    text_type: str | None = None
    outer: dict = field(default_factory=dict)
    # Keys that the class does not declare, and that the model reads all the same.
    undeclared: tuple = ()
    # Keys whose value here makes no difference to the model.
    inert: tuple = ()
    # Patterns for the names of the variants that the class accepts and the program may refuse.
    refuses: tuple = ()
    # Patterns for those that transformers rejects and the program runs, in the one way that they can be meant.
    tolerates: tuple = ()
    # Whether to try every RoPE scaling. One case does for each way of reading the RoPE keys.
    every_scaling: bool = False
    # Whether another case has the same keys and program.
    repeats: bool = False
    # Whether a `tie_word_embeddings` in `text_config` serves when the top level has none, as for a family's text-only class.
    tied_by_text: bool = False
    # For a drafter, its target's program and config. A draft head shares the config with its target.
    target_program: str | None = None
    target: dict | None = None

    def __str__(self):
        return f"{self.program}-{self.model_type}"

    def config(self):
        if self.text_type is None:
            return {"model_type": self.model_type, **self.keys, **self.outer}
        return {"model_type": self.model_type, **self.outer, "text_config": {"model_type": self.text_type, **self.keys}}


def without(keys, *names):
    return {name: value for name, value in keys.items() if name not in names}


def with_wrapper(case, model_type):
    """A text model's case, and the same under its multimodal config, whose own `tie_word_embeddings` is the one that counts."""
    wrapped = replace(
        case,
        model_type=model_type,
        text_type=case.model_type,
        outer={"tie_word_embeddings": False},
        inert=(*case.inert, "text_config.tie_word_embeddings"),
        repeats=True,
    )
    return [case, wrapped]


# With 64 heads, every class's default number of KV heads divides them, and its default width gives heads that hipc can run.
SIZES = {
    "vocab_size": 96,
    "max_position_embeddings": 640,
    "hidden_size": 1024,
    "num_hidden_layers": 2,
    "num_attention_heads": 64,
    "intermediate_size": 48,
}
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 700.0}}
PARTIAL_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 700.0, "partial_rotary_factor": 0.5}}
DECODER = {
    **SIZES,
    **ROPE,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rms_norm_eps": 1e-3,
    "hidden_act": "relu",
    "tie_word_embeddings": True,
}
BIASES = {"attention_bias": True, "mlp_bias": True}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1, "layer_types": [SLIDING, FULL]}

GPT2 = {
    "vocab_size": 96,
    "n_positions": 640,
    "n_embd": 192,
    "n_layer": 2,
    "n_head": 4,
    "n_inner": 48,
    "activation_function": "relu",
    "layer_norm_epsilon": 1e-3,
    "scale_attn_weights": False,
    "scale_attn_by_inverse_layer_idx": True,
    "tie_word_embeddings": False,
}
NEOX = {
    **SIZES,
    **PARTIAL_ROPE,
    "num_attention_heads": 16,
    "hidden_act": "relu",
    "layer_norm_eps": 1e-3,
    "attention_bias": False,
    "use_parallel_residual": False,
    "tie_word_embeddings": True,
}
COHERE = {
    **without(DECODER, "rms_norm_eps"),
    "layer_norm_eps": 1e-3,
    "logit_scale": 0.75,
    "use_qk_norm": True,
    "attention_bias": True,
    "tie_word_embeddings": False,
}
GRANITE = {
    **DECODER,
    **BIASES,
    "attention_multiplier": 0.2,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
DEEPSEEK = {
    **DECODER,
    "num_hidden_layers": 5,
    "attention_bias": True,
    "n_routed_experts": 6,
    "n_shared_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "first_k_dense_replace": 2,
    "moe_layer_freq": 2,
    "norm_topk_prob": True,
}
QWEN3_MOE = {
    **DECODER,
    "num_hidden_layers": 4,
    "attention_bias": True,
    "use_sliding_window": True,
    "sliding_window": 24,
    "num_experts": 12,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "norm_topk_prob": True,
    "decoder_sparse_step": 2,
    "mlp_only_layers": [3],
}

GEMMA = {
    **without(DECODER, "hidden_act"),
    "num_attention_heads": 16,
    "hidden_activation": "relu",
    "tie_word_embeddings": False,
    "sliding_window": 24,
    "layer_types": [SLIDING, FULL],
    "final_logit_softcapping": 8.0,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 300.0},
        FULL: {"rope_type": "linear", "rope_theta": 700.0, "factor": 2.0},
    },
}
GEMMA3 = {**GEMMA, "query_pre_attn_scalar": 24, "sliding_window_pattern": 1}
GEMMA4_UNIFIED = {
    **GEMMA,
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, FULL, SLIDING, SLIDING],
    "global_head_dim": 64,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "num_kv_shared_layers": 1,
    "use_double_wide_mlp": True,
}
GEMMA4 = {
    **GEMMA4_UNIFIED,
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": 262144 + 32,
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 16,
}
# An assistant must fit its target, so it has the defaults for the sizes that they share.
GEMMA4_ASSISTANT = {
    **without(GEMMA, "final_logit_softcapping", "num_key_value_heads", "max_position_embeddings"),
    "vocab_size": 262144,
    "head_dim": 256,
    "global_head_dim": 512,
    "layer_types": [SLIDING, SLIDING],
}
NO_PER_LAYER_INPUT = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}

HYBRID = {
    **DECODER,
    **PARTIAL_ROPE,
    "hidden_act": "silu",
    "layer_types": [LINEAR, FULL],
    "full_attention_interval": 3,
    "linear_conv_kernel_dim": 3,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
HYBRID_MOE = {
    **without(HYBRID, "intermediate_size"),
    "num_key_value_heads": 1,
    "num_experts": 12,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 32,
}
QWEN4 = {
    **HYBRID_MOE,
    "norm_topk_prob": False,
    "output_gate_type": "sigmoid",
    "hc_count": 2,
    "hc_lowrank": 8,
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
    "eos_token_id": 1,
    "ple_layer_ids": [1],
    "ple_embed_dim": 192,
    "ple_conv_kernel_size": 3,
    "ngram_size": 2,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 1100,
    "make_ngram_vocab_size_divisible_by": 512,
    "split_ngram_parts": 4,
}
DFLASH = {
    **without(DECODER, "tie_word_embeddings"),
    **QWEN_WINDOW,
    "vocab_size": 151936,
    "hidden_size": 4096,
    "architectures": ["DFlashDraftModel"],
    "dflash_config": {"mask_token_id": 3, "target_layer_ids": [0, 1], "block_size": 4},
}


# These leave a sliding layer with no window, and transformers then fails to make its mask.
NO_WINDOW = ("no use_sliding_window", "other use_sliding_window", "null sliding_window")
# The class lets these through, and its model then fails.
DEEPSEEK_NULLS = ("null *_size", "null num_*", "null rms_norm_eps", "null hidden_act")
# No built-in program has `dynamic` scaling, or a `proportional` one whose share is not in its table.
UNKNOWN_SCALINGS = ("dynamic *", "proportional * with the share outside")
# Gemma 4 has no YaRN. Its class would take `rope_scaling` for `rope_parameters`, and would give a layer of type `attention` narrow heads.
GEMMA4_REFUSALS = (*UNKNOWN_SCALINGS, "yarn *", "rope_scaling for each layer type", "layer type attention")
GEMMA4_TOLERATED = ("* with rope_theta outside", "null rope_scaling beside rope_parameters")


def decoder(program, model_type, keys, **more):
    """A case of a family whose model reads `head_dim`, whether or not its class declares it."""
    return Case(program, model_type, keys, undeclared=("head_dim",), **more)


def qwen(model_type, keys):
    return decoder(model_type, model_type, keys | QWEN_WINDOW, inert=("max_window_layers",), refuses=NO_WINDOW)


def gemma3():
    # The program does not merge two tables, and refuses a `type` that the class would overlook.
    refuses = (*UNKNOWN_SCALINGS, "null sliding_window", "* rope_scaling beside rope_parameters", "* rope_scaling with type")
    case = Case("gemma3", "gemma3_text", GEMMA3, inert=("sliding_window_pattern",), refuses=refuses, every_scaling=True)
    return with_wrapper(case, "gemma3")


def gemma4(text_type, keys, **more):
    # Experts have no default sizes, and with the default layer types a layer would have no KV cache to share.
    incomplete = ("n* num_experts", "n* top_k_experts", "n* moe_intermediate_size", "n* layer_types")
    case = Case("gemma4", text_type, keys, refuses=(*GEMMA4_REFUSALS, *incomplete), tolerates=GEMMA4_TOLERATED, **more)
    return with_wrapper(case, text_type.removesuffix("_text"))


def assistant(model_type, text_type, keys, width):
    outer = {
        "backbone_hidden_size": width,
        "use_ordered_embeddings": True,
        "num_centroids": 4096,
        "centroid_intermediate_top_k": 2,
        "tie_word_embeddings": False,
    }
    misfits = ("other backbone_hidden_size", "other vocab_size", "other *head_dim", "null per_layer_config")
    return Case(
        "gemma4-assistant",
        model_type,
        keys,
        text_type,
        outer,
        inert=("text_config.tie_word_embeddings", "is_causal"),
        refuses=(*GEMMA4_REFUSALS, *misfits),
        tolerates=(*GEMMA4_TOLERATED, "* *_size_per_layer_input"),
        target={"model_type": text_type, "hidden_size": width, "num_hidden_layers": 2},
        target_program="gemma4",
    )


def hybrid(program, text_type, keys, **more):
    case = Case(program, text_type, keys, inert=("full_attention_interval",), tied_by_text=True, **more)
    return with_wrapper(case, text_type.removesuffix("_text"))


def with_draft_heads(cases):
    """The cases of Qwen3.5, and the same for its draft head, which has no linear attention."""
    linear = tuple(name for name in HYBRID if name.startswith("linear_"))
    heads = [replace(case, program="qwen35-mtp", target_program="qwen35", inert=case.inert + linear, every_scaling=False) for case in cases]
    return cases + heads


CASES = [
    decoder("cohere", "cohere", COHERE, refuses=("null layer_norm_eps", "null logit_scale")),
    decoder("deepseek", "deepseek", DEEPSEEK, refuses=("no num_experts_per_tok", *DEEPSEEK_NULLS)),
    decoder("granite", "granite", GRANITE),
    decoder("llama", "llama", DECODER | BIASES, refuses=UNKNOWN_SCALINGS, every_scaling=True),
    decoder("mistral", "mistral", DECODER | {"sliding_window": 24}),
    decoder("mixtral", "mixtral", DECODER | {"sliding_window": 24, "num_local_experts": 6, "num_experts_per_tok": 3}),
    decoder("olmo2", "olmo2", DECODER | {"attention_bias": True}),
    decoder("phi3", "phi3", DECODER | PARTIAL_ROPE | {"sliding_window": 24}, every_scaling=True),
    decoder("qwen3", "qwen3_moe", QWEN3_MOE),
    qwen("qwen2", DECODER),
    qwen("qwen3", DECODER | {"attention_bias": True}),
    Case("gpt2", "gpt2", GPT2),
    Case("gptneox", "gpt_neox", NEOX, refuses=UNKNOWN_SCALINGS, every_scaling=True),
    *gemma3(),
    *gemma4("gemma4_text", GEMMA4, every_scaling=True),
    *gemma4("gemma4_unified_text", GEMMA4_UNIFIED),
    *with_draft_heads(hybrid("qwen35", "qwen3_5_text", HYBRID, refuses=UNKNOWN_SCALINGS, every_scaling=True)),
    *with_draft_heads(hybrid("qwen35", "qwen3_5_moe_text", HYBRID_MOE)),
    *hybrid("qwen4", "qwen4_exp_text", QWEN4, refuses=("yarn *",), tolerates=("layer type attention",)),
    assistant("gemma4_assistant", "gemma4_text", GEMMA4_ASSISTANT | NO_PER_LAYER_INPUT, 1536),
    assistant("gemma4_unified_assistant", "gemma4_unified_text", GEMMA4_ASSISTANT, 3840),
    Case(
        "dflash",
        "qwen3",
        DFLASH,
        undeclared=("dflash_config",),
        inert=("max_window_layers",),
        refuses=("other vocab_size", "other hidden_size"),
        target={"model_type": "qwen3", "num_hidden_layers": 2},
        target_program="qwen3",
    ),
]
