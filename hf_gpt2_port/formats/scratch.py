"""The GPTModel of "Build a Large Language Model (From Scratch)", and its variants."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from hf_gpt2_port.containers.torch_writing import save_torch
from hf_gpt2_port.formats.toolkit.accounting import import_tensors
from hf_gpt2_port.formats.toolkit.export import Export, without_unused_biases
from hf_gpt2_port.formats.toolkit.format import Format, if_rounded_rows
from hf_gpt2_port.formats.toolkit.layout import TRANSPOSE, Layout, best_fit
from hf_gpt2_port.formats.toolkit.masks import CAUSAL_MASKS
from hf_gpt2_port.formats.toolkit.records import Record, Schema
from hf_gpt2_port.formats.toolkit.source import Source
from hf_gpt2_port.model.checkpoint import DROPOUTS, SCORE, Checkpoint, Draft
from hf_gpt2_port.model.tensors import LazyTensor, Tensors
from hf_gpt2_port.plumbing.paths import write_json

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
    "n_head": "n_heads",
    "n_layer": "n_layers",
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


def _read(source: Source) -> Draft:
    layouts = CLASSIFIER_LAYOUTS if _is_classifier(source.tensors) else LAYOUTS
    draft = import_tensors(source.origin, source.tensors, layouts, needs_head=True)
    return replace(draft, reads_padding=draft.is_classifier)


def _records(source: Source) -> list[Record]:
    """Return the settings that a reader or our export saved. The book itself saves none."""
    file = _config_name(source.path) if source.path else ""
    entries = (source.entry_record(key, SCHEMA) for key in ("config", "cfg"))
    return [
        *(e for e in entries if SCHEMA.sizes_in(e.values) > 1),
        source.file_record(file, SCHEMA),
    ]


def _config_name(weights: Path) -> str:
    return f"{weights.stem}.config.json"


def _is_classifier(tensors: Tensors) -> bool:
    prefix = best_fit(LAYOUTS, tensors).prefix
    head, embedding = (tensors.get(f"{prefix}{name}.weight") for name in ("out_head", "tok_emb"))
    if head is None or embedding is None or head.shape[:1] >= embedding.shape[:1]:
        return False
    return f"{prefix}out_head.bias" in tensors or 2 * sum(head.shape[:1]) < embedding.shape[0]


def book_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the dict from which the book's GPTModel builds this model."""
    has_bias = without_unused_biases(checkpoint.tensors, "c_attn.bias") is checkpoint.tensors
    return SCHEMA.values_of(checkpoint) | {"qkv_bias": has_bias}


def book_weights(checkpoint: Checkpoint) -> Tensors:
    """Return the state dict that the book's GPTModel loads strictly. A tied head is one object."""
    layouts = CLASSIFIER_LAYOUTS if checkpoint.is_classifier else LAYOUTS
    state = layouts[0].to_native(without_unused_biases(checkpoint.tensors, "c_attn.bias"))
    state.setdefault("out_head.weight", state["tok_emb.weight"])
    if checkpoint.is_classifier:
        head = checkpoint.tensors[SCORE]
        state["out_head.bias"] = LazyTensor.zeros(head.shape[:1], head.dtype)
    context = checkpoint.sizes.n_positions
    mask = LazyTensor.of(torch.ones(context, context).triu(1))
    return state | {f"trf_blocks.{n}.att.mask": mask for n in range(checkpoint.sizes.n_layer)}


def _write(checkpoint: Checkpoint, path: Path) -> None:
    save_torch(book_weights(checkpoint), path)
    write_json(path.with_name(_config_name(path)), book_config(checkpoint), indent=2)


def _instructions(checkpoint: Checkpoint, path: Path) -> str:
    lines = [f"model = GPTModel({book_config(checkpoint)})"]
    if checkpoint.is_classifier:
        classes, width = checkpoint.tensors[SCORE].shape
        lines.append(f"model.out_head = torch.nn.Linear({width}, {classes})")
    return "\n".join([*lines, f"model.load_state_dict(torch.load({str(path)!r}))"])


FORMAT = Format(
    "scratch",
    LAYOUTS,
    read=_read,
    records=_records,
    schema=SCHEMA,
    assumes_gpt2_tokenizer=if_rounded_rows,
    activation_classes=("GELU",),
    export=Export("model.pth", _write, _instructions, holds_own_head=True),
)
