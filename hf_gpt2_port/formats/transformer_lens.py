"""TransformerLens's HookedTransformer, which keeps an axis for the heads."""

import math
from functools import partial
from typing import Any

import torch

from hf_gpt2_port.containers.pickles import fields
from hf_gpt2_port.errors import damaged, not_gpt2
from hf_gpt2_port.formats.toolkit import (
    CAUSAL_MASKS,
    Draft,
    Format,
    Layout,
    LazyTensor,
    Record,
    Schema,
    Source,
    Step,
)
from hf_gpt2_port.formats.toolkit.accounting import import_tensors, native_names
from hf_gpt2_port.formats.toolkit.layout import TRANSPOSE_HEAD, merge_heads
from hf_gpt2_port.formats.toolkit.settings import (
    as_number,
    asking_for_activation,
    asking_unless_ignored,
    malformed,
    shown,
    with_head_count,
)
from hf_gpt2_port.model.checkpoint import EMBEDDING, HEAD_BIAS
from hf_gpt2_port.transforms.folds import with_scaled_queries


def _inputs_first(tensor: LazyTensor) -> LazyTensor:
    heads, width, size = tensor.shape
    return LazyTensor((width, heads, size), tensor.dtype, lambda: tensor.load().transpose(0, 1))


LAYOUT = Layout(
    [
        (r"^wte\.weight", "embed.W_E"),
        (r"^wpe\.weight", "pos_embed.W_pos"),
        (r"^h\.", "blocks."),
        (r"ln_([12])", r"ln\1"),
        (r"^ln_f", "ln_final"),
        (r"(ln\w+)\.(w|b)\w+", r"\1.\2"),
        (r"(\w+)\.weight", r"W_\1"),
        (r"(\w+)\.bias", r"b_\1"),
        (r"c_attn", "{Q,K,V}"),
        (r"(?<=attn\.._)c_proj", "O"),
        (r"c_fc", "in"),
        (r"c_proj", "out"),
        (r"^(._)lm_head", r"unembed.\1U"),
    ],
    [
        Step(r"c_attn\.weight", _inputs_first, None, "put each head's inputs first"),
        merge_heads(r"\.c_attn\.", -2, "merged the heads of query, key and value"),
        merge_heads(r"attn\.c_proj\.weight", 0, "merged the heads of the output"),
        TRANSPOSE_HEAD,
    ],
    [(r"\.attn\.mask$", CAUSAL_MASKS), (r"\.attn\.IGNORE$", "the score of hidden positions")],
)
SCHEMA = Schema(
    {
        "vocab_size": "d_vocab",
        "n_positions": "n_ctx",
        "n_embd": "d_model",
        "n_layer": "n_layers",
        "n_inner": "d_mlp",
        "n_head": "n_heads",
        "activation_function": "act_fn",
        "layer_norm_epsilon": "eps",
        "scale_attn_weights": "use_attn_scale",
        "scale_attn_by_inverse_layer_idx": "scale_attn_by_inverse_layer_idx",
    },
    # Switches that are off, or whose effect shows in the tensors, and their details.
    harmless=r"rotary_\w+|NTK_\w+|yarn_\w+|normalization_type|attn_scale|\w+_soft_cap",
    fixed={
        "attention_dir": "causal",
        "positional_embedding_type": "standard",
        "parallel_attn_mlp": False,
        "final_rms": False,
        "post_embedding_ln": False,
        "attn_scores_soft_cap": -1,
        "output_logits_soft_cap": -1,
    },
    is_training=True,
)


def _config(source: Source) -> dict[Any, Any]:
    """Return the HookedTransformerConfig of a whole module, or one saved beside the weights."""
    held = (fields(fields(module).get("cfg")) for module in source.state.modules.values())
    configs = (*held, *map(fields, source.state.beside.values()), source.json("config.json"))
    return next((config for config in configs if {"d_model", "d_head"} <= config.keys()), {})


def _bare_norms(source: Source) -> dict[str, LazyTensor]:
    """Return ones and zeros for the norms, if none of them has a tensor."""
    names = native_names(LAYOUT.fit(source.tensors), source.tensors)
    keys = {key: name.endswith("weight") for name, (key, *_) in names.items() if "ln_" in name}
    embedding = source.tensors.get(names[EMBEDDING][0])
    if keys.keys() & source.tensors.keys() or embedding is None or len(embedding.shape) != 2:
        return {}
    full = partial(torch.full, embedding.shape[1:], dtype=embedding.dtype)
    return {
        key: LazyTensor(embedding.shape[1:], embedding.dtype, partial(full, int(is_scale)))
        for key, is_scale in keys.items()
    }


def _read(source: Source) -> Draft:
    norms, config = _bare_norms(source), _config(source)
    draft = import_tensors(source.origin, source.tensors | norms, [LAYOUT], needs_head=True)
    if HEAD_BIAS not in draft.unfolded:
        raise damaged(source.origin, "it has no unembed.b_U, which every HookedTransformer has")
    heads = next(t.shape[0] for key, t in source.tensors.items() if key.endswith(".attn.W_Q"))
    draft = with_head_count(draft, heads, f"The tensors have {heads} heads")
    kind = config.get("normalization_type", "LN")
    if kind not in ("LN", "LNPre"):
        raise not_gpt2(source.origin, f"normalization_type={shown(kind)}")
    if norms:
        draft = draft.noting("steps", "gave the norms a scale of one and a bias of zero")
        draft = draft if kind == "LNPre" else _asking_about_norms(draft, source)
    draft = _with_its_scale(draft, config)
    return asking_for_activation(draft, f"{source.origin} does not record its act_fn.")


def _asking_about_norms(draft: Draft, source: Source) -> Draft:
    return asking_unless_ignored(
        draft,
        source.options,
        "normalization_type",
        f"{source.origin} has no tensors for its norms, and does not record why. TransformerLens "
        "has none for a LayerNorm after fold_ln, for an RMSNorm after it, or for no norms at all.",
        "the norms are LayerNorms (LNPre)",
    )


def _with_its_scale(draft: Draft, config: dict[Any, Any]) -> Draft:
    """Fold in attn_scale, which the scores are divided by. Its default of -1 means GPT-2's."""
    assert draft.n_head
    recorded, usual = config.get("attn_scale", -1), math.sqrt(draft.sizes.n_embd / draft.n_head)
    scale = as_number(recorded)
    if scale == -1 or math.isclose(scale, usual) or not config.get("use_attn_scale", True):
        return draft
    if not 0 < scale < math.inf:
        raise malformed(draft.origin, "attn_scale", recorded, "a positive number")
    return with_scaled_queries(draft, usual / scale)


FORMAT = Format(
    "transformer-lens",
    [LAYOUT],
    claims=lambda source: any(key.endswith("blocks.0.attn.W_Q") for key in source.tensors),
    read=_read,
    records=lambda source: [Record(f"the config of {source.origin}", _config(source), SCHEMA)],
)
