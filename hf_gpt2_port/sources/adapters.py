"""An adapter that is saved apart from its base model, applied to that model."""

import re
from dataclasses import replace

from hf_gpt2_port.errors import MERGE_IT, CheckpointError, UsageError, grouped
from hf_gpt2_port.formats.toolkit.format import Format
from hf_gpt2_port.formats.toolkit.layout import BLOCK_MATRICES
from hf_gpt2_port.formats.toolkit.lora import CHECK_THE_BASE, Place, Places, with_factors
from hf_gpt2_port.formats.toolkit.peft_config import PeftConfig, read_peft_config
from hf_gpt2_port.formats.toolkit.source import Source
from hf_gpt2_port.model.checkpoint import EMBEDDING, HEADS, LM_HEAD, SCORE, Draft
from hf_gpt2_port.model.tensors import FLOAT_DTYPES, LazyTensor, join
from hf_gpt2_port.report import TRACED
from hf_gpt2_port.sources.by_format import noting_the_rest
from hf_gpt2_port.sources.candidates import is_adapter_file
from hf_gpt2_port.sources.detection import claimants
from hf_gpt2_port.transforms.folds import tied

# peft records nothing that would tell.
NOT_QUANTISED = (
    "the adapter was trained on this base as it is stored; a QLoRA adapter was trained on a "
    "quantised copy, and gives somewhat other outputs once it is folded into the unquantised base"
)
CONVERT_BASE_FIRST = (
    "If it was trained on the converted base, convert that first and pass the folder."
)


def is_adapter(source: Source) -> bool:
    """Tell whether a source is an adapter alone: most layers that it adapts are not in it."""
    layers = source.lora_layers
    own = sum(f"{layer}.weight" in source.tensors for layer in layers)
    is_named_so = source.path is not None and is_adapter_file(source.path)
    return is_named_so or (2 * own < len(layers) and not claimants(source))


def with_adapter(draft: Draft, adapter: Source, format: Format | None) -> Draft:
    """Replace the tensors that an adapter has trained whole, and fold in its LoRA matrices."""
    config = read_peft_config(adapter)  # first, since it names what another kind of adapter is
    layers = adapter.lora_layers
    if not layers or not is_adapter(adapter):
        found = "a whole model" if layers else "no LoRA matrices"
        raise CheckpointError(
            f"{adapter.origin} holds {found}.", "Pass the folder in which peft saved the adapter."
        )
    if draft.format == TRACED or draft.has_lora or draft.lora_scale is not None:
        cause = "was traced" if draft.format == TRACED else "has LoRA adapters of its own"
        raise UsageError(
            f"{draft.origin} {cause}, so {adapter.origin} cannot be applied to it.",
            f"{CONVERT_BASE_FIRST} Otherwise: {MERGE_IT}",
        )
    places = Places(draft, format)
    whole = places.find(adapter.origin, list(adapter.tensors))
    adapted = places.find(adapter.origin, [f"{layer}.weight" for layer in sorted(layers)])
    _require_same_meaning(draft, adapter, whole, adapted)
    draft = with_factors(_with_replacements(draft, adapter, whole, config), adapter, format)
    draft = draft.noting("assumptions", NOT_QUANTISED)
    return noting_the_rest(replace(draft, proof=None), adapter)  # what was run is only the base


def _require_same_meaning(
    draft: Draft, adapter: Source, whole: dict[str, Place], adapted: dict[str, Place]
) -> None:
    """Refuse tensors that would mean one thing in the trainer's model and another in GPT-2."""
    is_conv1d = draft.format.startswith("transformers")
    unclear = [k for k, p in whole.items() if re.search(BLOCK_MATRICES, p.name) and not is_conv1d]
    if draft.unfolded:  # folding changes what lies outside the blocks
        unclear += [k for k, place in (whole | adapted).items() if not place.name.startswith("h.")]
    if unclear:
        raise CheckpointError(
            f"{adapter.origin} changes {grouped(unclear)}, which {draft.format} does not store as "
            "transformers does.",
            f"{CONVERT_BASE_FIRST} Otherwise: {MERGE_IT}",
        )


def _with_replacements(
    draft: Draft, adapter: Source, places: dict[str, Place], config: PeftConfig | None
) -> Draft:
    if not places:
        return draft
    tensors, names = dict(draft.tensors), {place.name: key for key, place in places.items()}
    pair = [name for name in (EMBEDDING, LM_HEAD) if name in names]
    if pair and tied(draft).head_name == EMBEDDING:
        # peft loads all but a module's own copy into the one tensor that the two share.
        shared = [names[n] for n in pair if not (config and config.is_own_copy(names[n]))]
        both = adapter.tensors[shared[-1]] if shared else tensors[EMBEDDING]
        tensors |= dict.fromkeys((EMBEDDING, LM_HEAD), both)
    for key, place in places.items():
        tensors[place.name] = _replaced(draft, adapter, key, place, tensors)
    if SCORE in tensors:
        tensors.pop(LM_HEAD, None)
    if tensors.get(LM_HEAD, tensors[EMBEDDING]).shape != tensors[EMBEDDING].shape:
        raise CheckpointError(
            f"{adapter.origin} resizes only one of the embedding and the head of {draft.origin}.",
            "Save it again with save_embedding_layers=True.",
        )
    step = f"took from the adapter: {grouped(names)}"
    return replace(draft, tensors=tensors).noting("steps", step)


def _replaced(
    draft: Draft, adapter: Source, key: str, place: Place, tensors: dict[str, LazyTensor]
) -> LazyTensor:
    new, old = adapter.tensors[key], tensors.get(place.name, tensors[EMBEDDING])
    length = old.shape[-1] // place.parts
    # The vocabulary may have been resized, and a classifier has its own number of rows.
    rows = new.shape[:1] if place.name in (EMBEDDING, *HEADS) else old.shape[:-1]
    if new.shape != (*rows, length) or 0 in new.shape or new.dtype not in FLOAT_DTYPES:
        raise CheckpointError(
            f"In {adapter.origin}, {key} {list(new.shape)} does not fit {draft.origin}.",
            CHECK_THE_BASE,
        )
    parts = (old.narrowed(-1, n * length, length) for n in range(place.parts))
    return join([new if n == place.part else part for n, part in enumerate(parts)], -1)
