"""fairseq's transformer_lm, whose embeddings are scaled and whose positions start at 2."""

import math
from dataclasses import replace
from typing import Any

import torch

from hf_gpt2_port.containers.pickles import fields
from hf_gpt2_port.errors import unsupported
from hf_gpt2_port.formats.toolkit import (
    TRANSPOSE,
    Draft,
    Format,
    Layout,
    LazyTensor,
    Record,
    RunFiles,
    Schema,
    Source,
    never,
)
from hf_gpt2_port.formats.toolkit.accounting import import_tensors
from hf_gpt2_port.formats.toolkit.settings import (
    asking_for_activation,
    asking_unless_ignored,
    whole_number,
)
from hf_gpt2_port.formats.toolkit.training import training_numbers
from hf_gpt2_port.model.checkpoint import EMBEDDING
from hf_gpt2_port.model.training import Training
from hf_gpt2_port.plumbing import limits
from hf_gpt2_port.transforms.folds import with_scaled_embedding

LAYOUT = Layout(
    [
        (r"^wte", "embed_tokens"),
        (r"^wpe", "embed_positions"),
        (r"^ln_f", "layer_norm"),
        (r"^lm_head", "output_projection"),
        (r"^h\.", "layers."),
        (r"ln_1", "self_attn_layer_norm"),
        (r"ln_2", "final_layer_norm"),
        (r"attn\.c_attn", "self_attn.{q,k,v}_proj"),
        (r"attn\.c_proj", "self_attn.out_proj"),
        (r"mlp\.c_fc", "fc1"),
        (r"mlp\.c_proj", "fc2"),
        (r"^", "decoder."),
    ],
    [TRANSPOSE],
    [(r"decoder\.(version|embed_positions\._float_tensor)$", "fairseq's bookkeeping")],
)
SCHEMA = Schema(
    {
        "n_embd": "decoder_embed_dim",
        "n_inner": "decoder_ffn_embed_dim",
        "n_head": "decoder_attention_heads",
        "activation_function": "activation_fn",
        "embd_pdrop": "dropout",
        "resid_pdrop": "dropout",
        "attn_pdrop": "attention_dropout",
    },
    # Read here, or the details of what is switched off.
    harmless=r"no_scale_embedding|decoder_learned_pos|adaptive_\w+",
    fixed={
        **dict.fromkeys(("no_decoder_final_norm", "no_token_positional_embeddings"), False),
        **dict.fromkeys(("adaptive_input", "character_embeddings", "layernorm_embedding"), False),
        **dict.fromkeys(("scale_fc", "scale_attn", "scale_heads", "scale_resids"), False),
        "decoder_normalize_before": True,
        "adaptive_softmax_cutoff": None,
        "decoder_xformers_att_config": None,
    },
    is_training=True,
)
FIRST_POSITION = 2
DEFAULT_CONTEXT = 1024
# Its dictionary starts <s> <pad> </s> <unk>. Each text follows the end of the one before or, with
# add_bos_token, an <s>.
SPECIAL_IDS = {"bos_token_id": 2, "eos_token_id": 2, "pad_token_id": 1}
SCALED = "fairseq scaled the embeddings, as it does by default"
OWN_IDS = "ids are those of fairseq's dictionary, where dict.txt starts at 4 and 1 is only padding"


def _settings(source: Source) -> dict[Any, Any]:
    """Return the model's settings, which were among the `args` until 2020."""
    return fields(source.entry("cfg").get("model")) or source.entry("args")


def _records(source: Source) -> list[Record]:
    settings = _settings(source)
    is_unresolved = any(isinstance(value, str) and "${" in value for value in settings.values())
    if source.entry("cfg") and ("decoder_embed_dim" not in settings or is_unresolved):
        advice = "Load it in fairseq and save it again, which writes them as plain values."
        raise unsupported(source.origin, "a file whose settings are OmegaConf objects", advice)
    # The rest of `cfg` is about data, optimizers and generation.
    rest = source.entry_record("cfg", Schema(harmless=".*", is_training=True))
    return [Record(f"the settings of {source.origin}", settings, SCHEMA), rest]


def _read(source: Source) -> Draft:
    settings, tensors = _settings(source), dict(source.tensors)
    prefix = LAYOUT.fit(tensors).prefix
    key, tokens = f"{prefix}decoder.embed_positions.weight", f"{prefix}decoder.embed_tokens.weight"
    step = f"dropped the first {FIRST_POSITION} positions, which fairseq does not use"
    if learned := tensors.get(key):
        rows = max(0, sum(learned.shape[:1]) - FIRST_POSITION)
        tensors[key] = learned.narrowed(0, FIRST_POSITION, rows) if learned.shape else learned
    elif tokens in tensors and not settings.get("decoder_learned_pos"):
        tensors[key] = _sinusoids(_context(source, settings), sum(tensors[tokens].shape[1:]))
        step = "computed the sinusoidal positions, which are not stored"
    needs_head = not settings.get("share_decoder_input_output_embed")
    draft = import_tensors(source.origin, tensors, [LAYOUT], needs_head).noting("steps", step)
    task = fields(source.entry("cfg").get("task")) or settings
    start = {"bos_token_id": 0} if task.get("add_bos_token") else {}
    draft = replace(draft, config=SPECIAL_IDS | start).noting("limits", OWN_IDS)
    if not settings and learned:  # OPT has these names and learned positions, and does not scale
        finding = f"{source.origin} does not record whether fairseq scaled its embeddings."
        draft = asking_unless_ignored(draft, source.options, "no_scale_embedding", finding, SCALED)
    elif not settings:
        draft = draft.noting("assumptions", SCALED)
    if not settings.get("no_scale_embedding"):
        draft = with_scaled_embedding(draft, math.sqrt(draft.tensors[EMBEDDING].shape[1]))
    return asking_for_activation(draft, f"{source.origin} does not record its activation_fn.")


def _training(source: Source, draft: Draft) -> Training:
    history = source.state.beside.get("optimizer_history")
    latest = fields(history[-1]) if isinstance(history, list) and history else {}
    return Training(training_numbers(latest))  # its losses are in bits, so they would mislead


def _context(source: Source, settings: dict[Any, Any]) -> int:
    recorded = settings.get("max_target_positions") or settings.get("tokens_per_sample")
    context = whole_number(source.origin, "max_target_positions", recorded or DEFAULT_CONTEXT)
    limits.enforce(source.origin, "computed positions", context, limits.COMPUTED_POSITIONS)
    return context


def _sinusoids(context: int, width: int) -> LazyTensor:
    """Return all sines, then all cosines, computed in float32 as fairseq computes them."""
    half = width // 2

    def load() -> torch.Tensor:
        rates = (
            torch.arange(half, dtype=torch.float32) * -(math.log(10000) / max(1, half - 1))
        ).exp()
        angles = torch.arange(context, dtype=torch.float32).add(FIRST_POSITION).outer(rates)
        return torch.cat([angles.sin(), angles.cos(), angles.new_zeros(context, width % 2)], 1)

    return LazyTensor((context, width), torch.float32, load)


FORMAT = Format(
    "fairseq",
    [LAYOUT],
    read=_read,
    records=_records,
    assumes_gpt2_tokenizer=never,
    takes_lora=False,
    training=_training,
    run_files=RunFiles(
        "fairseq",
        [r"checkpoint_last\.pt", r"checkpoint_best\.pt", r"checkpoint(_\d+_)?(?P<step>\d+)\.pt"],
    ),
)
