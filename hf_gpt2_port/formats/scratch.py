"""The GPTModel of "Build a Large Language Model (From Scratch)", and its variants."""

import re
from dataclasses import replace
from pathlib import Path

import torch

from hf_gpt2_port.checkpoint import DROPOUTS, GPT2_ROWS, Checkpoint
from hf_gpt2_port.errors import CheckpointError
from hf_gpt2_port.formats.base import Format, Source
from hf_gpt2_port.formats.settings import Record, Schema
from hf_gpt2_port.layouts.importing import import_tensors
from hf_gpt2_port.layouts.layout import TRANSPOSE, Layout, Tensors, best_fit
from hf_gpt2_port.layouts.masks import CAUSAL_MASKS
from hf_gpt2_port.tensors import LazyTensor

NAMES = [
    (r"^wte", "tok_emb"),
    (r"^wpe", "pos_emb"),
    (r"^h\.", "trf_blocks."),
    (r"ln_([12])", r"norm\1"),
    (r"^ln_f", "final_norm"),
    (r"mlp\.c_fc", "ff.layers.0"),
    (r"mlp\.c_proj", "ff.layers.2"),
]
SEPARATE_QKV = [(r"attn\.c_attn", "att.W_{query,key,value}"), (r"attn\.c_proj", "att.out_proj")]
FUSED_QKV = [(r"attn\.c_attn", "att.qkv"), (r"attn\.c_proj", "att.proj")]
OWN_NORM = [(r"(norm\d?)\.weight$", r"\1.scale"), (r"(norm\d?)\.bias$", r"\1.shift")]
KEYS = {
    "vocab_size": "vocab_size",
    "n_positions": "context_length",
    "n_embd": "emb_dim",
    "n_layer": "n_layers",
    "n_head": "n_heads",
    **dict.fromkeys(DROPOUTS, "drop_rate"),
}
# ctx_len is context_length in the book's early drafts, and the tensors show both of these.
SCHEMA = Schema(KEYS, harmless="qkv_bias|ctx_len")


def _layouts(head: str) -> list[Layout]:
    return [
        Layout(
            [*NAMES, *attention, *norms, (rf"^{head}(?=\.weight)|^lm_head(?=\.bias)", "out_head")],
            [TRANSPOSE],
            [(r"\.att\.mask$", CAUSAL_MASKS)],
            optional_qkv_bias=True,
        )
        for attention in (SEPARATE_QKV, FUSED_QKV)
        for norms in (OWN_NORM, [])
    ]


LAYOUTS, CLASSIFIER_LAYOUTS = _layouts("lm_head"), _layouts("score")


def read(source: Source) -> Checkpoint:
    base, updates = _split_lora(source)
    layouts = CLASSIFIER_LAYOUTS if _is_classifier(base) else LAYOUTS
    checkpoint = import_tensors(source.origin, base, layouts, needs_head=True)
    if updates:
        zeros = {key: LazyTensor.zeros(t.shape, t.dtype) for key, t in base.items()}
        fit = best_fit(layouts, base)
        adapted = {
            name: fit.layout.to_hf(name, [updates.get(key, zeros[key]) for key in keys])
            for name in checkpoint.tensors
            if updates.keys() & (keys := [fit.prefix + k for k in fit.layout.native_names(name)])
        }
        checkpoint = replace(checkpoint, lora=adapted)
    return replace(
        checkpoint,
        implies_gpt2_tokenizer=checkpoint.sizes.vocab_size in GPT2_ROWS,
        reads_padding=checkpoint.is_classifier,
    )


def records(source: Source) -> list[Record]:
    """The book saves no settings, but its readers do, and our export names them as the weights."""
    file = config_name(source.path) if source.path else ""
    entries = {f"{key} of {source.origin}": source.entry(key) for key in ("config", "cfg")}
    return [
        *(Record(where, v, SCHEMA) for where, v in entries.items() if SCHEMA.sizes_in(v) > 1),
        Record(source.beside(file), source.json(file), SCHEMA),
    ]


def config_name(weights: Path) -> str:
    return f"{weights.stem}.config.json"


def _without_lora(tensors: Tensors) -> dict[str, LazyTensor]:
    """With LoRA, each Linear X becomes X.linear, X.lora.A [in, rank] and X.lora.B [rank, out]."""
    return {
        re.sub(r"\.linear\.(?=weight$|bias$)", ".", key): tensor
        for key, tensor in tensors.items()
        if not key.endswith((".lora.A", ".lora.B"))
    }


def _split_lora(source: Source) -> tuple[dict[str, LazyTensor], dict[str, LazyTensor]]:
    tensors, base = source.tensors, _without_lora(source.tensors)
    wrapped = (re.fullmatch(r"(.*)\.(lora\.[AB]|linear\.weight)", key) for key in tensors)
    updates = {}
    for layer in dict.fromkeys(match[1] for match in wrapped if match):
        weight, down, up = (
            tensors.get(f"{layer}.{n}") for n in ("linear.weight", "lora.A", "lora.B")
        )
        if not (weight and down and up and _multiplies_to(down, up, weight)):
            raise CheckpointError(
                f"In {source.origin}, {layer} lacks one of linear.weight, lora.A and lora.B, or "
                "their shapes disagree. Save the state dict of the whole model."
            )
        updates[f"{layer}.weight"] = _update(down, up)
    return base, updates


def _multiplies_to(down: LazyTensor, up: LazyTensor, weight: LazyTensor) -> bool:
    if len(down.shape) != 2 or len(up.shape) != 2 or down.shape[1] != up.shape[0]:
        return False
    return weight.shape == (up.shape[1], down.shape[0])


def _update(down: LazyTensor, up: LazyTensor) -> LazyTensor:
    shape = (up.shape[1], down.shape[0])
    return LazyTensor(shape, torch.float64, lambda: up.load().double().T @ down.load().double().T)


def _is_classifier(tensors: Tensors) -> bool:
    prefix = best_fit(LAYOUTS, tensors).prefix
    head, embedding = (tensors.get(f"{prefix}{name}.weight") for name in ("out_head", "tok_emb"))
    if head is None or embedding is None or head.shape[:1] >= embedding.shape[:1]:
        return False
    return f"{prefix}out_head.bias" in tensors or 2 * sum(head.shape[:1]) < embedding.shape[0]


FORMAT = Format(
    "scratch",
    LAYOUTS,
    claims=lambda source: best_fit(LAYOUTS, _without_lora(source.tensors)).is_good,
    read=read,
    records=records,
    schema=SCHEMA,
    activation_classes=("GELU",),
)
