"""Other ways to write a case's config. Each generator gives pairs of a name and a config."""

import copy

from config_cases import FULL, LINEAR, SLIDING, without
from config_classes import class_of, text_of

ABSENT = object()

# What chooses the program, and what a class has no default for.
FIXED = ("model_type", "architectures", "text_config", "dflash_config")
# The keys that `layer_types` is derived from.
LAYER_KEYS = (
    "num_hidden_layers",
    "sliding_window_pattern",
    "full_attention_interval",
    "max_window_layers",
    "sliding_window",
    "use_sliding_window",
)
OLDER_LAYER_TYPES = {FULL: ("attention", "qwen_sparse_attention"), LINEAR: ("mamba",)}
TRAINED = "original_max_position_embeddings"
SHARE = "partial_rotary_factor"
SCALINGS = {
    "default": {},
    "linear": {"factor": 4.0},
    "llama3": {"factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, TRAINED: 80},
    "yarn": {"factor": 4.0, TRAINED: 80},
    "proportional": {SHARE: 0.25},
    "dynamic": {"factor": 4.0},
}


def edited(config, path, value):
    config = copy.deepcopy(config)
    table = config
    for name in path[:-1]:
        table = table[name]
    if value is ABSENT:
        table.pop(path[-1], None)
    else:
        table[path[-1]] = value
    return config


def with_text(config, **changes):
    """The config with these changes to its text model's keys."""
    prefix = ("text_config",) if "text_config" in config else ()
    for name, value in changes.items():
        config = edited(config, (*prefix, name), value)
    return config


def entries(table, prefix=()):
    """The path and value of each key that may be edited, at any depth."""
    for name, value in table.items():
        if name not in FIXED:
            yield (*prefix, name), value
        if isinstance(value, dict) and name != "dflash_config":
            yield from entries(value, (*prefix, name))


def name_of(config, path):
    """A key's dotted path. It starts with `text_config` only if the top level has such a key too."""
    is_plain = path[0] == "text_config" and path[1] not in config
    return ".".join(path[1:] if is_plain else path)


def removals(config):
    for path, _ in entries(config):
        yield f"no {name_of(config, path)}", edited(config, path, ABSENT)
        # A class checks the types of its own keys only. A null in a RoPE table fails later, in the model.
        if "rope_parameters" not in path[:-1]:
            yield f"null {name_of(config, path)}", edited(config, path, None)


def other_values(config):
    for path, value in entries(config):
        if isinstance(value, bool):
            yield f"other {name_of(config, path)}", edited(config, path, not value)
        elif isinstance(value, int | float):
            yield f"other {name_of(config, path)}", edited(config, path, 2 * value or 16)


def aliases(config):
    text = text_of(config)
    for pair in class_of(text["model_type"]).attribute_map.items():
        written, alias = pair if pair[0] in text else reversed(pair)
        yield f"alias {alias} for {written}", with_text(config, **{written: ABSENT, alias: text[written]})
        yield f"alias {alias} beside {written}", with_text(config, **{alias: 2 * text[written]})


def layer_types(config):
    text = text_of(config)
    if "layer_types" not in text:
        return
    derived = with_text(config, layer_types=ABSENT, num_hidden_layers=12)
    yield "derived layer types", derived
    for name in LAYER_KEYS:
        if name in text:
            yield f"derived layer types with no {name}", with_text(derived, **{name: ABSENT})
    if "max_window_layers" in text:
        yield "derived layer types of many layers", with_text(derived, max_window_layers=ABSENT, num_hidden_layers=30)
    for kind, spellings in OLDER_LAYER_TYPES.items():
        for older in spellings:
            # Only a family with an indexer has this one.
            applies = older != "qwen_sparse_attention" or "indexer_budget" in text
            if applies and kind in text["layer_types"]:
                respelled = [older if found == kind else found for found in text["layer_types"]]
                yield f"layer type {older}", with_text(config, layer_types=respelled)
    if "global_head_dim" in text:
        yield "null per_layer_config", with_text(config, per_layer_config=None)
        full_layers = (1, text["num_hidden_layers"] - 1)
        overrides = {f"{layer:02}": {"head_dim": text["global_head_dim"]} for layer in full_layers}
        yield "per_layer_config", with_text(config, per_layer_config=overrides)


def table_spellings(kind, table):
    """Ways to write one RoPE table, each with the keys that go to the top level."""
    yield "in full", table, {}
    yield "with type", without(table, "rope_type") | {"type": kind}, {}
    yield "with both types", table | {"type": "linear"}, {}
    yield "with no type", without(table, "rope_type"), {}
    yield "with rope_theta outside", without(table, "rope_theta"), {"rope_theta": 900.0}
    if TRAINED in table:
        yield "with no trained context", without(table, TRAINED), {}
        yield "with the trained context outside", without(table, TRAINED), {TRAINED: 160}
        yield "with two trained contexts", table, {TRAINED: 160}
    if kind == "default":
        yield "with two thetas", table, {"rope_theta": 900.0}
        yield "with older thetas", without(table, "rope_theta"), {"rotary_emb_base": 900.0, "rope_local_base_freq": 200.0}
    if kind == "default" or SHARE in table:
        yield "with the share outside", without(table, SHARE), {SHARE: 0.75}
        yield "with two shares", table, {SHARE: 0.75}
    if kind == "default":
        yield "with a null share outside", without(table, SHARE), {SHARE: None}
        yield "with rotary_pct", without(table, SHARE), {"rotary_pct": 0.75}


def ropes(config, kinds):
    own = text_of(config).get("rope_parameters")
    if own is None:
        return
    is_nested = FULL in own
    plain = without(own[FULL] if is_nested else own, "factor")
    bare = with_text(config, rope_parameters=ABSENT)

    def placed(table):
        return own | {FULL: table} if is_nested else table

    for kind in kinds:
        whole = plain | SCALINGS[kind] | {"rope_type": kind}
        for name, table, outside in table_spellings(kind, whole):
            yield f"{kind} rope_parameters {name}", with_text(bare, rope_parameters=placed(table), **outside)
            # Both places lead to the same code, so the older one takes only one of the scalings.
            if kind == "linear":
                yield f"{kind} rope_scaling {name}", with_text(bare, rope_scaling=table, **outside)
        yield f"{kind} rope_scaling beside rope_parameters", with_text(config, rope_scaling=without(whole, "rope_theta"))
    for name, nothing in (("empty", {}), ("null", None)):
        yield f"{name} rope_scaling beside rope_parameters", with_text(config, rope_scaling=nothing)
        yield f"{name} rope_parameters with rope_theta", with_text(bare, rope_parameters=nothing, rope_theta=900.0)
    if is_nested:
        yield "rope_scaling for each layer type", with_text(bare, rope_scaling=own)
        local = own | {SLIDING: without(own[SLIDING], "rope_theta")}
        yield "rope_local_base_freq", with_text(bare, rope_parameters=local, rope_local_base_freq=200.0)


def every_variant(case):
    config = case.config()
    yield "as it is", config
    yield "other is_causal", with_text(config, is_causal=False)
    for generator in (removals, other_values, aliases, layer_types):
        yield from generator(config)
    yield from ropes(config, SCALINGS if case.every_scaling else ["default"])
    if not case.every_scaling:
        # It shows that the program gives the shared code its table and its context.
        wanted = "yarn rope_parameters with no trained context"
        yield from ((name, variant) for name, variant in ropes(config, ["yarn"]) if name == wanted)


def variants(case):
    """Those of a case. One that `repeats` another takes only what may depend on the model type: the defaults, and the top level."""
    for name, config in every_variant(case):
        is_outer = name.split()[-1].removeprefix("text_config.") in case.outer
        if not case.repeats or is_outer or name.startswith(("as it is", "no ")):
            yield name, config
