"""karpathy/minGPT: an untied head, and a config.json that is not transformers'."""

from hf_gpt2_port.formats.karpathy import evidence
from hf_gpt2_port.formats.toolkit import gpt2_names
from hf_gpt2_port.formats.toolkit.format import Format
from hf_gpt2_port.formats.toolkit.layout import TRANSPOSE, Layout, leading_axis
from hf_gpt2_port.formats.toolkit.masks import CAUSAL_MASKS
from hf_gpt2_port.formats.toolkit.records import TRAINING, Record, Schema
from hf_gpt2_port.formats.toolkit.source import Source
from hf_gpt2_port.model.checkpoint import DROPOUTS, Draft

# Until June 2022, with the erf GELU. Many projects copied this one.
EARLY = Layout(
    [
        (r"^wte", "tok_emb"),
        (r"^wpe\.weight", "pos_emb"),
        (r"^h\.", "blocks."),
        (r"ln_([12])", r"ln\1"),
        (r"attn\.c_attn", "attn.{query,key,value}"),
        (r"attn\.c_proj", "attn.proj"),
        (r"mlp\.c_fc", "mlp.0"),
        (r"mlp\.c_proj", "mlp.2"),
        (r"^lm_head", "head"),
    ],
    [TRANSPOSE, leading_axis(r"^wpe", "dropped the leading axis of the position embedding")],
    [(r"\.attn\.mask$", CAUSAL_MASKS)],
)
SCHEMA = Schema(evidence.KEYS | {name: name for name in DROPOUTS}, harmless="model_type")
# With a preset, config.json has only its name.
PRESETS = {
    name: dict(zip(("n_layer", "n_head", "n_embd"), sizes, strict=True))
    for name, sizes in {
        "gpt-nano": (3, 3, 48),
        "gpt-micro": (4, 4, 128),
        "gpt-mini": (6, 6, 192),
        "gopher-44m": (8, 16, 512),
        "openai-gpt": (12, 12, 768),
        "gpt2": (12, 12, 768),
        "gpt2-medium": (24, 16, 1024),
        "gpt2-large": (36, 20, 1280),
        "gpt2-xl": (48, 25, 1600),
    }.items()
}


def _claims(source: Source) -> bool:
    if not evidence.has_their_names(source):
        return source.fits([EARLY])
    seen = evidence.gather(source)
    if seen.has_settings:
        return seen.has_biases and bool(seen.model_section)
    return seen.has_biases and seen.has_masks  # it always stores them


def _read(source: Source) -> Draft:
    draft = FORMAT.read_tables(source)
    if source.fits([EARLY]):
        return draft.with_settings(activation_function="gelu")
    is_its_own = not source.state.key or evidence.gather(source).model_section  # a bare state dict
    return draft if is_its_own else evidence.asking_if_copied(draft, source, "minGPT")


def _records(source: Source) -> list[Record]:
    where, model = source.beside("config.json"), evidence.gather(source).model_section
    preset = PRESETS.get(str(model.get("model_type")), {})
    unset = {key: size for key, size in preset.items() if model.get(key) is None}
    sections = source.json("config.json") if model else {}
    return [Record(where, model, SCHEMA, unset), Record(where, sections, TRAINING)]


FORMAT: Format = Format(
    "mingpt",
    (*gpt2_names.LINEAR, EARLY),
    needs_head=True,
    claims=_claims,
    read=_read,
    records=_records,
    schema=SCHEMA,
    activation_classes=("NewGELU",),
)
