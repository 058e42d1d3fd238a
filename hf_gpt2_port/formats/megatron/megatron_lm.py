"""NVIDIA/Megatron-LM from 2020 on, and Megatron Core, with its ranks merged."""

from dataclasses import replace
from typing import Any

from hf_gpt2_port.errors import not_gpt2, unsupported
from hf_gpt2_port.formats.megatron import ranks
from hf_gpt2_port.formats.megatron.layouts import LAYOUTS
from hf_gpt2_port.formats.toolkit import Format, Record, RunFiles, Schema, Source
from hf_gpt2_port.formats.toolkit.accounting import import_tensors
from hf_gpt2_port.formats.toolkit.format import gpt2_rows
from hf_gpt2_port.formats.toolkit.settings import whole_number, with_activation
from hf_gpt2_port.formats.toolkit.source import follow
from hf_gpt2_port.model.checkpoint import Draft
from hf_gpt2_port.model.vocabulary import Vocabulary
from hf_gpt2_port.tokenization.byte_level import looks_like_merges, read_byte_level

KEYS = {
    "vocab_size": "padded_vocab_size",
    "n_positions": "max_position_embeddings",
    "n_embd": "hidden_size",
    "n_layer": "num_layers",
    "n_inner": "ffn_hidden_size",
    "n_head": "num_attention_heads",
    "layer_norm_epsilon": "layernorm_epsilon",
    "embd_pdrop": "hidden_dropout",
    "resid_pdrop": "hidden_dropout",
    "attn_pdrop": "attention_dropout",
}
# Arguments that change the arithmetic, with the value at which they do not.
# apply_query_key_layer_scaling is not one: the layer undoes it again.
GPT2_ARGUMENTS = {
    "apply_residual_connection_post_layernorm": False,
    "use_rotary_position_embeddings": False,
    "add_position_embedding": True,
    "position_embedding_type": "learned_absolute",
    "normalization": "LayerNorm",
    "swiglu": False,
    "apply_layernorm_1p": False,
    "qk_layernorm": False,
    "group_query_attention": False,
    "layernorm_zero_centered_gamma": False,
    "multi_latent_attention": False,
    "softmax_type": "vanilla",
    "qk_l2_norm": False,
    "quick_geglu": False,
    "use_mup": False,
    "use_te_activation_func": False,
    "num_experts": 1,
}
SCHEMA = Schema(
    KEYS,
    # Kernels, other models' arguments, and the details of what GPT2_ARGUMENTS switches off.
    harmless=r".*_fusion|(dino|retro|retriever|moe|rotary|rope|dsa|mup|inference|rl)_.*"
    r"|qk_pos_emb_head_dim|apply_query_key_layer_scaling"
    r"|openai_gelu|squared_relu|norm_epsilon",  # which are honoured apart
    fixed=GPT2_ARGUMENTS,
    is_training=True,
)
# By their switches, in the order that the MLP of 2023 has.
ACTIVATIONS = {
    "openai_gelu": "gelu_new",
    "onnx_safe": "gelu",
    "squared_relu": "relu2",
    "bias_gelu_fusion": "gelu_new",
}
OTHER_SPELLINGS = {
    ".layernorm_qkv.": "a Megatron-LM checkpoint with Transformer Engine's whole layers",
    "model0.": "a Megatron-LM checkpoint with an interleaved pipeline",
}
USE_NVIDIAS = "Use NVIDIA's own tools for it."


def _claims(source: Source) -> bool:
    is_megatron = "iteration" in source.state.beside or _has(source, "language_model.")
    is_legacy = _has(source, ".query_key_value.weight") or _has(source, ".layernorm_qkv.")
    return (is_megatron and is_legacy) or _is_core(source)


def _has(source: Source, part: str) -> bool:
    return any(part in key for key in source.tensors)


def _is_core(source: Source) -> bool:
    return _has(source, ".self_attention.linear_qkv.weight")


def _read(source: Source) -> Draft:
    args, where = source.entry("args"), f"args of {source.origin}"
    _require_supported(source, args, where)
    tensors, steps = ranks.merge(source)
    needs_head = bool(args.get("untie_embeddings_and_output_weights"))
    draft = import_tensors(source.origin, tensors, LAYOUTS, needs_head).noting("steps", *steps)
    if "openai_gelu" in args:  # before that argument, the tanh form was the only one
        draft = with_activation(draft, where, _activation(source, args))
    return draft


def _activation(source: Source, args: dict[Any, Any]) -> str:
    """Follow the order in which Megatron's MLP looks at its switches."""
    order = list(ACTIVATIONS)
    if _is_core(source):  # it keeps the first two, and ignores them
        order = order[2:]
    elif "squared_relu" not in args:  # until that came in 2023, the fused kernel went first
        order = [order[-1], *order[:2]]
    return next((ACTIVATIONS[switch] for switch in order if args.get(switch)), "gelu")


def _records(source: Source) -> list[Record]:
    record = source.entry_record("args", SCHEMA)
    epsilon = record.values.get("norm_epsilon")  # its name from 2023 to 2026
    return [
        record if epsilon is None else replace(record, effective={"layernorm_epsilon": epsilon})
    ]


def _has_gpt2_rows(source: Source, rows: int) -> bool:
    args, where = source.entry("args"), f"args of {source.origin}"
    key = "make_vocab_size_divisible_by"
    multiple = (whole_number(where, key, args.get(key, 128)) or 1) * ranks.width(source)
    is_gpt2 = args.get("tokenizer_type", "GPT2BPETokenizer") == "GPT2BPETokenizer"
    return is_gpt2 and rows == gpt2_rows(multiple)


def _tokenizer(source: Source, draft: Draft) -> Vocabulary | None:
    homes = [f.parent if ranks.RANK.fullmatch(f.name) else f for f in source.folders]
    if not (source.state.is_sharded or homes != source.folders):
        return None
    args, saves = source.entry("args"), homes[0].parent
    tokens, merges = (
        follow(args.get(k), [saves, saves.parent]) for k in ("vocab_file", "merge_file")
    )
    tokens = [path for path in tokens if path.suffix == ".json"]
    merges = [path for path in merges if looks_like_merges(path)]
    return (
        read_byte_level(tokens[0], merges[0], source.files, source.split_pattern)
        if tokens and merges
        else None
    )


def _require_supported(source: Source, args: dict[Any, Any], where: str) -> None:
    if args.get("num_unique_layers") not in (None, args.get("num_layers")):
        raise not_gpt2(where, "shared layers (num_unique_layers)")
    sizes: list[Any] = [
        args.get(key) for key in ("kv_channels", "num_attention_heads", "hidden_size")
    ]
    if all(type(size) is int for size in sizes) and sizes[0] * sizes[1] != sizes[2]:
        raise not_gpt2(where, f"heads of {sizes[0]} channels that do not add up to its width")
    for part, variant in OTHER_SPELLINGS.items():
        if _has(source, part):
            raise unsupported(source.origin, variant, USE_NVIDIAS)
    if not (_has(source, "language_model.") or _is_core(source)):
        raise unsupported(source.origin, "a flat Megatron-LM checkpoint, as in 2019", USE_NVIDIAS)


FORMAT = Format(
    "megatron",
    LAYOUTS,
    claims=_claims,
    read=_read,
    records=_records,
    takes_lora=False,
    tokenizer=_tokenizer,
    assumes_gpt2_tokenizer=_has_gpt2_rows,
    run_files=RunFiles(
        "megatron",
        [
            r"((iter_(?P<step>\d+)|release)/)?mp_rank_\d+(_\d+)?/model_(optim_)?rng\.pt",
            r"(iter_(?P<step>\d+)|release)/\.metadata",
        ],
        ranks.is_current,
    ),
)
