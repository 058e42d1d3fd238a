"""keras-hub presets. Their config.json and tokenizer.json are Keras configs, despite the names."""

from hf_gpt2_port.containers.pickles import fields
from hf_gpt2_port.errors import not_gpt2, unsupported
from hf_gpt2_port.formats.toolkit import Format, Layout, Record, RunFiles, Schema, Source, Step
from hf_gpt2_port.formats.toolkit.settings import with_head_count
from hf_gpt2_port.model.checkpoint import DROPOUTS, Draft
from hf_gpt2_port.model.tensors import LazyTensor
from hf_gpt2_port.model.vocabulary import Vocabulary
from hf_gpt2_port.tokenization.byte_level import KERAS_NAMES, find_byte_level, with_prefix_space


def _merge_heads(tensor: LazyTensor) -> LazyTensor:
    *rest, heads, size = tensor.shape
    return tensor.reshaped(*rest, heads * size)


def _merge_input_heads(tensor: LazyTensor) -> LazyTensor:
    heads, size, width = tensor.shape
    return tensor.reshaped(heads * size, width)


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
        Step(r"\.c_attn\.", _merge_heads, None, "merged the heads of query, key and value"),
        Step(r"attn\.c_proj\.weight", _merge_input_heads, None, "merged the heads of the output"),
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
SCHEMA = Schema(KEYS, harmless="name|trainable|dtype")


def _read(source: Source) -> Draft:
    where, config = source.beside("config.json"), source.json("config.json")
    if config.get("class_name", "GPT2Backbone") != "GPT2Backbone":
        raise not_gpt2(where, f"the class {config['class_name']!r}")
    if source.beside("model.weights.json"):
        raise unsupported(
            source.origin, "a sharded keras-hub preset", "Save it with max_shard_size=None."
        )
    draft = FORMAT.read_tables(source)
    heads = next(t.shape[1] for k, t in source.tensors.items() if k.endswith("query_dense/vars/0"))
    return with_head_count(draft, heads, f"The kernels have {heads} heads")


def _records(source: Source) -> list[Record]:
    config = fields(source.json("config.json").get("config"))
    return [Record(source.beside("config.json"), config, SCHEMA)]


def _tokenizer(source: Source, draft: Draft) -> Vocabulary | None:
    found = find_byte_level(source.path, KERAS_NAMES, source.files) if source.path else None
    config = fields(source.json("tokenizer.json").get("config"))
    return with_prefix_space(found, config.get("add_prefix_space") is True) if found else None


FORMAT: Format = Format(
    "keras-hub",
    [LAYOUT],
    read=_read,
    tokenizer=_tokenizer,
    run_files=RunFiles("keras-hub", [r"model(_\d+)?\.weights\.h5", r"task\.weights\.h5"]),
    records=_records,
)
