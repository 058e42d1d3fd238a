"""The config and tokenizer files that all of transformers' formats have beside their weights."""

from collections.abc import Mapping
from dataclasses import fields as dataclass_fields
from dataclasses import replace
from typing import Any

from hf_gpt2_port.checkpoint import DROPOUTS, SCORE, Checkpoint, Settings, Sizes
from hf_gpt2_port.errors import not_gpt2
from hf_gpt2_port.formats.base import RunFiles, Source
from hf_gpt2_port.formats.recorded import apply_recorded, whole_number
from hf_gpt2_port.tokenization.pretrained import find_pretrained
from hf_gpt2_port.tokenization.vocabulary import GPT2_VOCAB_SIZE, Vocabulary

KEYS = {field.name: field.name for kind in (Sizes, Settings) for field in dataclass_fields(kind)}
TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
SAMPLING = {
    "do_sample": bool,
    **dict.fromkeys(("temperature", "top_p", "repetition_penalty"), float),
    **dict.fromkeys(("top_k", "num_beams", "no_repeat_ngram_size", "max_new_tokens"), int),
}
WELL_KNOWN = {"bert": "BERT", "llama": "Llama", "gpt_neo": "GPT-Neo", "gpt_neox": "GPT-NeoX"}
TOKENIZER_FILES = ("tokenizer_config.json", "vocab.txt", "spiece.model", "tokenizer.model")
WEIGHT_FILES = {
    "model": "safetensors",
    "pytorch_model": "bin",
    "tf_model": "h5",
    "flax_model": "msgpack",
}
RUN_FILES = RunFiles(
    "transformers",
    [
        *(
            rf"(checkpoint-(?P<step>\d+)/)?{stem}(-\d+-of-\d+)?\.{suffix}(\.index\.json)?"
            for stem, suffix in WEIGHT_FILES.items()
        ),
        r"epoch=\d+-step=(?P<step>\d+)\.ckpt",
    ],
)


def read_config(source: Source) -> dict[str, Any]:
    config = source.json("config.json")
    return config if config.keys() & {"model_type", *KEYS} else {}


def require_gpt2(source: Source, config: Mapping[str, Any]) -> None:
    kind = config.get("model_type", "gpt2")
    if kind != "gpt2":
        name = WELL_KNOWN.get(kind, kind) if isinstance(kind, str) else "unknown"
        raise not_gpt2(source.origin, f"the architecture {name}, by its config")
    if config.get("auto_map"):
        raise not_gpt2(source.origin, "custom modelling code, by its config (auto_map)")


def has_own_head(config: Mapping[str, Any]) -> bool:
    is_headless = config.get("architectures") == ["GPT2Model"]
    return config.get("tie_word_embeddings") is False and not is_headless


def apply_config(
    checkpoint: Checkpoint, source: Source, config: Mapping[str, Any], *, scales: bool = True
) -> Checkpoint:
    """`scales` is whether the source's implementation honoured the attention-scale settings."""
    where = source.beside("config.json") or source.origin
    require_gpt2(source, config)
    if config:
        rows = whole_number(where, "vocab_size", config.get("vocab_size") or 0)
        # In 2019, added tokens were counted apart.
        rows += whole_number(where, "n_special", config.get("n_special") or 0)
        config = {"activation_function": "gelu_new", **config, "vocab_size": rows}
        # pytorch-pretrained-bert had no dropout, and wrote no model_type.
        config = dict.fromkeys(DROPOUTS, 0.1 if "model_type" in config else 0.0) | config
    else:
        checkpoint = replace(checkpoint, activation_basis="assumed")
    keys = {name: key for name, key in KEYS.items() if scales or not name.startswith("scale_")}
    checkpoint = apply_recorded(checkpoint, where, config, **keys)

    rows, generation = checkpoint.sizes.vocab_size, source.json("generation_config.json")
    ids = _token_ids(config, rows)
    has_other_tokenizer = any(map(source.beside, TOKENIZER_FILES))
    ends_like_gpt2 = ids.get("eos_token_id", GPT2_VOCAB_SIZE - 1) == GPT2_VOCAB_SIZE - 1
    is_gpt2 = rows == GPT2_VOCAB_SIZE and ends_like_gpt2 and not has_other_tokenizer
    return replace(
        _as_it_was_padded(checkpoint, source),
        config=ids | _classes(checkpoint, config),
        generation=_sampling(generation) | _token_ids(generation, rows),
        implies_gpt2_tokenizer=is_gpt2,
    )


def tokenizer(source: Source, checkpoint: Checkpoint) -> Vocabulary | None:
    return find_pretrained(source.path, source.files) if source.path else None


def _classes(checkpoint: Checkpoint, config: Mapping[str, Any]) -> dict[str, Any]:
    carried: dict[str, Any] = {}
    labels = config.get("id2label")
    if checkpoint.is_classifier and isinstance(labels, dict):
        numbers = range(checkpoint.tensors[SCORE].shape[0])
        names = [labels.get(str(n), labels.get(n)) for n in numbers]
        if all(isinstance(name, str) for name in names):
            carried["id2label"] = dict(enumerate(names))
    if config.get("problem_type") in ("regression", "multi_label_classification"):
        carried["problem_type"] = config["problem_type"]
    return carried


def _sampling(generation: Mapping[str, Any]) -> dict[str, Any]:
    sampling = {k: v for k, v in generation.items() if type(v) is SAMPLING.get(k)}
    if sampling.get("do_sample"):
        return sampling
    # transformers will not save these without it.
    return {k: v for k, v in sampling.items() if k not in ("temperature", "top_p", "top_k")}


def _as_it_was_padded(checkpoint: Checkpoint, source: Source) -> Checkpoint:
    """A classifier with no attention mask is how we write the book's."""
    settings = source.json("tokenizer_config.json") if checkpoint.is_classifier else {}
    if settings.get("model_input_names") != ["input_ids"]:
        return checkpoint
    length = settings.get("model_max_length")
    is_known = type(length) is int and 0 < length < checkpoint.sizes.n_positions
    return replace(checkpoint, reads_padding=True, padded_length=length if is_known else None)


def _token_ids(values: Mapping[str, Any], rows: int) -> dict[str, Any]:
    """Old configs keep 50256 whatever the vocabulary's size, and that crashes generate."""

    def is_valid(value: Any) -> bool:
        return all(
            type(n) is int and 0 <= n < rows for n in (value if type(value) is list else [value])
        )

    return {key: values[key] for key in TOKEN_IDS if is_valid(values.get(key))}
