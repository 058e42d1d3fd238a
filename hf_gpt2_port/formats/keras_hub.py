"""keras-hub presets and .keras files, whose config.json and tokenizer.json are Keras configs."""

from typing import Any

from hf_gpt2_port.containers.pickles import fields
from hf_gpt2_port.errors import not_gpt2
from hf_gpt2_port.formats.toolkit import Format, Layout, Record, RunFiles, Schema, Source
from hf_gpt2_port.formats.toolkit.layout import merge_heads
from hf_gpt2_port.formats.toolkit.settings import shown, with_head_count
from hf_gpt2_port.model.checkpoint import DROPOUTS, Draft
from hf_gpt2_port.model.vocabulary import Vocabulary
from hf_gpt2_port.tokenization.byte_level import KERAS_NAMES, find_byte_level, with_prefix_space

LAYOUT = Layout(
    [
        (r"^wte", "reversible_embedding"),
        (r"^wpe", "position_embedding"),
        (r"^ln_f", "layer_normalization"),
        (r"^h\.0\.", "transformer_decoder/"),
        (r"^h\.(\d+)\.", r"transformer_decoder_\1/"),
        (r"ln_1", "_self_attention_layer_norm"),
        (r"ln_2", "_feedforward_layer_norm"),
        (r"attn\.c_attn", "_self_attention_layer/{query,key,value}_dense"),
        (r"attn\.c_proj", "_self_attention_layer/output_dense"),
        (r"mlp\.c_fc", "_feedforward_intermediate_dense"),
        (r"mlp\.c_proj", "_feedforward_output_dense"),
        (r"\.weight$", "/vars/0"),
        (r"\.bias$", "/vars/1"),
    ],
    [
        merge_heads(r"\.c_attn\.", -2, "merged the heads of query, key and value"),
        merge_heads(r"attn\.c_proj\.weight", 0, "merged the heads of the output"),
    ],
    [(r"(^|/)optimizer/", "optimizer state")],
)
KEYS = {
    "vocab_size": "vocabulary_size",
    "n_positions": "max_sequence_length",
    "n_embd": "hidden_dim",
    "n_layer": "num_layers",
    "n_inner": "intermediate_dim",
    "n_head": "num_heads",
    **dict.fromkeys(DROPOUTS, "dropout"),
}
NAMES_IN_A_TASK = (
    "assets/preprocessor/tokenizer/vocabulary.json",
    "assets/preprocessor/tokenizer/merges.txt",
)
SCHEMA = Schema(KEYS, harmless="name|trainable|dtype")


def _backbone(source: Source) -> dict[str, Any]:
    """Return a preset's config or, from the task that a .keras file holds, its backbone's."""
    config = source.json("config.json")
    return _part(config, "backbone") if config.get("class_name") == "GPT2CausalLM" else config


def _part(config: dict[str, Any], name: str) -> dict[str, Any]:
    return fields(fields(config.get("config")).get(name))


def _read(source: Source) -> Draft:
    if (kind := _backbone(source).get("class_name", "GPT2Backbone")) != "GPT2Backbone":
        raise not_gpt2(source.beside("config.json"), f"the class {shown(kind)}")
    draft = FORMAT.read_tables(source)
    heads = next(t.shape[1] for k, t in source.tensors.items() if k.endswith("query_dense/vars/0"))
    return with_head_count(draft, heads, f"The kernels have {heads} heads")


def _records(source: Source) -> list[Record]:
    config = fields(_backbone(source).get("config"))
    return [Record(source.beside("config.json"), config, SCHEMA)]


def _tokenizer(source: Source, draft: Draft) -> Vocabulary | None:
    if source.path is None:
        return None
    config = source.json("tokenizer.json")
    if not (found := find_byte_level(source.path, KERAS_NAMES, source.files, source.split_pattern)):
        found = find_byte_level(source.path, NAMES_IN_A_TASK, source.files, source.split_pattern)
        config = _part(_part(source.json("config.json"), "preprocessor"), "tokenizer")
    return (
        with_prefix_space(found, fields(config.get("config")).get("add_prefix_space") is True)
        if found
        else None
    )


FORMAT: Format = Format(
    "keras-hub",
    [LAYOUT],
    read=_read,
    tokenizer=_tokenizer,
    run_files=RunFiles("keras-hub", [r"model(_\d+)?\.weights\.(h5|json)", r"task\.weights\.h5"]),
    records=_records,
)
