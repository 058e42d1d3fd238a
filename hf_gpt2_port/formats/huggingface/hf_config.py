"""The keys of transformers' config.json, in every release from 2019 on."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hf_gpt2_port.errors import not_gpt2
from hf_gpt2_port.formats.toolkit import Record, Schema, Source
from hf_gpt2_port.formats.toolkit.settings import whole_number
from hf_gpt2_port.model.checkpoint import DROPOUTS, Settings, Sizes

KEYS = {name: name for name in (*Sizes.__annotations__, "n_head", *Settings.__annotations__)}
# transformers sets these last, so they override the keys that they stand for.
ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}
# Until 2023 these had no file of their own.
GENERATION = (
    r"(max|min)_(length|new_tokens)|do_sample|early_stopping|num_beam(s|_groups)|temperature"
    r"|top_[kp]|(typical|min)_p|(encoder_)?(repetition_penalty|no_repeat_ngram_size)"
    r"|(exponential_decay_)?length_penalty|diversity_penalty|bad_words_ids|num_return_sequences"
    r"|output_scores|return_dict_in_generate|forced_[be]os_token_id|remove_invalid_values"
    r"|(begin_)?suppress_tokens|(epsilon|eta)_cutoff"
)
HARMLESS = (
    # Bookkeeping, and what other code here reads.
    r"_.*|.*_version|name_or_path|model_type|architectures|auto_map|(torch_)?dtype|tokenizer_class",
    r"n_ctx|n_special|tie_word_embeddings|\w+_token_ids?|task_specific_params|prefix",
    # Heads and tasks.
    r"id2label|label2id|num_labels|problem_type|finetuning_task|summary_\w+|loss_type",
    r"(classifier|hidden)_dropout|predict_special_tokens|is_decoder|tie_encoder_decoder",
    # How it is run or trained, to the same result.
    r"initializer_range|use_cache|output_\w+|return_(dict|tuple)|torchscript|use_bfloat16",
    r"gradient_checkpointing|reorder_and_upcast_attn|chunk_size_feed_forward|attn_implementation",
    r"tf_legacy_loss|xla_device|cross_attention_hidden_size|unsloth_\w+|transformers\.js_config",
    *ALIASES,
    GENERATION,
)
SCHEMA = Schema(
    KEYS,
    "|".join(HARMLESS),
    {"is_causal": True, "add_cross_attention": False, "is_encoder_decoder": False},
)
STOCK_CLASSES = re.compile(
    r"(TF|Flax|FSDP)?GPT2(Model|LMHeadModel|DoubleHeadsModel|HeadWithValueModel|ForSequenceClassification)"
)
WELL_KNOWN = {"bert": "BERT", "llama": "Llama", "gpt_neo": "GPT-Neo", "gpt_neox": "GPT-NeoX"}


def read_config(source: Source) -> dict[str, Any]:
    """Return the config.json beside the weights, if it is one of transformers'."""
    config = source.json("config.json")
    return config if config.keys() & {"model_type", *KEYS, *ALIASES} else {}


def require_gpt2(source: Source, config: Mapping[str, Any]) -> None:
    """Refuse a config that names another architecture, or code of its own."""
    kind = config.get("model_type", "gpt2")
    if kind not in ("gpt2", "gpt2-ja"):  # rinna's trainer gives its stock model that name
        name = WELL_KNOWN.get(kind, kind) if isinstance(kind, str) else "unknown"
        raise not_gpt2(source.origin, f"the architecture {name}, by its config")
    if config.get("auto_map"):
        raise not_gpt2(source.origin, "custom modelling code, by its config (auto_map)")


def has_own_head(config: Mapping[str, Any]) -> bool:
    """Tell whether the weights must include a head besides the embedding."""
    is_headless = config.get("architectures") == ["GPT2Model"]
    return config.get("tie_word_embeddings") in (False, 0) and not is_headless


def record(source: Source, config: Mapping[str, Any], schema: Schema = SCHEMA) -> Record:
    """Return the config as transformers would understand it."""
    is_file = config is read_config(source)
    where = source.beside("config.json") if is_file else f"config of {source.origin}"
    require_gpt2(source, config)
    if not config:
        return Record(where, config, schema)
    # pytorch-pretrained-bert had no dropout, wrote no model_type, and counted added tokens apart.
    defaults = dict.fromkeys(DROPOUTS, 0.1 if "model_type" in config else 0.0)
    effective = {"activation_function": "gelu_new", **defaults, **config}
    effective |= {key: config[alias] for alias, key in ALIASES.items() if alias in config}
    counts = (whole_number(where, key, config.get(key) or 0) for key in ("vocab_size", "n_special"))
    classes = config.get("architectures")
    # A subclass shows in nothing but its name, and pruned heads in a key that is usually empty.
    unusual = ["pruned_heads"] * bool(config.get("pruned_heads"))
    if isinstance(classes, list) and not all(STOCK_CLASSES.fullmatch(str(c)) for c in classes):
        unusual.append("architectures")
    harmless = rf"(?!({'|'.join(unusual)})$)({schema.harmless}|pruned_heads)"
    return Record(
        where, config, replace(schema, harmless=harmless), effective | {"vocab_size": sum(counts)}
    )


def records_without_scales(source: Source) -> list[Record]:
    """Return the config as the TensorFlow and Flax models read it: they ignored two settings."""
    keys = {name: key for name, key in KEYS.items() if not name.startswith("scale_")}
    schema = replace(SCHEMA, honoured=keys, harmless=rf"{SCHEMA.harmless}|scale_attn_\w+")
    return [record(source, read_config(source), schema)]
