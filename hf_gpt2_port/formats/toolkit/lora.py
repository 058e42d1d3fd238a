"""Give each of an adapter's tensors its place in a model, whatever format that came from."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from hf_gpt2_port.errors import MERGE_IT, CheckpointError, grouped
from hf_gpt2_port.formats.toolkit import gpt2_names
from hf_gpt2_port.formats.toolkit.format import Format
from hf_gpt2_port.formats.toolkit.layout import TRANSPOSE
from hf_gpt2_port.formats.toolkit.lora_names import ORIGINAL, Factors, factors_of
from hf_gpt2_port.formats.toolkit.peft_config import PeftConfig, read_peft_config
from hf_gpt2_port.formats.toolkit.source import Source
from hf_gpt2_port.model.checkpoint import EMBEDDING, HEADS, LM_HEAD, LORA, Draft
from hf_gpt2_port.model.tensors import LazyTensor
from hf_gpt2_port.plumbing.memory import allocate
from hf_gpt2_port.transforms.folds import with_lora

CHECK_THE_BASE = "Check that this is the base that it was trained on."
QUERY_AND_VALUE = (
    "the two adapters of each c_attn are the query's and the value's, as in loralib's example"
)
# A slab of an update stays in the processor's cache until it has been added.
VALUES_AT_ONCE = 2**18


@dataclass(frozen=True)
class Place:
    """One of GPT-2's tensors, or one of the `parts` that lie side by side in it."""

    name: str
    part: int = 0
    parts: int = 1


class Places:
    """Finds tensors by Hugging Face's names and by those of the model's own trainer."""

    def __init__(self, draft: Draft, format: Format | None) -> None:
        own = format.layouts if format and format.takes_lora else ()
        plain = [layout for layout in own if all(step is TRANSPOSE for step in layout.steps)]
        self._places: dict[str, Place] = {}
        for layout in (*gpt2_names.CONV1D, *plain):
            for name in (*draft.tensors, *HEADS):
                keys = layout.native_names(name)
                held = draft.head_name if name == LM_HEAD and draft.is_classifier else name
                for part, key in enumerate(keys):
                    self._places.setdefault(key, Place(held, part, len(keys)))

    def find(self, origin: str, keys: Sequence[str]) -> dict[str, Place]:
        """Return the place of each key, whatever its prefix, or refuse those that have none."""
        found: dict[str, Place] = {}
        for key in keys:
            ends = (key.split(".", n)[-1] for n in range(key.count(".") + 1))
            if (
                place := next(filter(None, map(self._places.get, ends)), None)
            ) and place not in found.values():
                found[key] = place
        if lost := [key for key in keys if key not in found]:
            raise CheckpointError(
                f"The adapter in {origin} has tensors with no place in the model: {grouped(lost)}.",
                f"{CHECK_THE_BASE} If it is: {MERGE_IT}",
            )
        return found


def with_factors(draft: Draft, source: Source, format: Format | None) -> Draft:
    """Fold in a source's LoRA matrices at their recorded scale, or leave them for --lora-scale."""
    origin, given = source.origin, source.options.get("lora_scale")
    layers = {f"{name}.weight": f for name, f in factors_of(origin, source.renamed).items()}
    places = Places(draft, format).find(origin, list(layers))
    if originals := [key for key in source.renamed if ORIGINAL in key]:
        draft = draft.noting("dropped", f"what trained copies replace: {grouped(originals)}")
    if any(2 * each.up.shape[1] == each.down.shape[0] for each in layers.values()):
        draft = draft.noting("assumptions", QUERY_AND_VALUE)
    if config := read_peft_config(source):
        _require_every_block(draft, config, list(places.values()))
        return _at_recorded_scales(draft, config, layers, places, given)
    if len({each.up.shape[1] for each in layers.values()}) > 1:
        raise CheckpointError(
            f"{origin} has LoRA adapters of several ranks, so no one scale can be right for all.",
            "Put its adapter_config.json beside it.",
        )
    updates = {name + LORA: t for name, t in _updates(draft, origin, layers, places).items()}
    scale = None if given is None else float(given)
    return replace(draft, unfolded={**draft.unfolded, **updates}, lora_scale=scale)


def _at_recorded_scales(
    draft: Draft,
    config: PeftConfig,
    layers: Mapping[str, Factors],
    places: Mapping[str, Place],
    given: float | None,
) -> Draft:
    groups: dict[float, dict[str, Factors]] = {}
    ranks = {key.removesuffix(".weight"): factors.up.shape[1] for key, factors in layers.items()}
    for name, scale in config.scales(ranks, given).items():
        groups.setdefault(scale, {})[f"{name}.weight"] = layers[f"{name}.weight"]
    for scale, group in groups.items():
        draft = with_lora(draft, _updates(draft, config.where, group, places), scale)
    return replace(draft, lora_scale=min(groups) if len(groups) == 1 else None)


def _require_every_block(draft: Draft, config: PeftConfig, places: list[Place]) -> None:
    """Refuse a base with more blocks than the adapter's, or an adapter that has lost a layer."""
    parts = [replace(p, name=p.name.split(".", 2)[2]) for p in places if p.name.startswith("h.")]
    fewest, blocks = min(map(parts.count, set(parts)), default=0), draft.sizes.n_layer
    if config.adapts_every_block and 0 < fewest < blocks:
        raise CheckpointError(
            f"{config.where} adapts every block, but its tensors are for {fewest} and "
            f"{draft.origin} has {blocks}.",
            "Check that the adapter is whole, and that this is the base that it was trained on.",
        )


def _updates(
    draft: Draft, origin: object, layers: Mapping[str, Factors], places: Mapping[str, Place]
) -> dict[str, LazyTensor]:
    """Return what is added to each of GPT-2's tensors, at a scale of one."""
    parts: dict[str, dict[int, Factors]] = {}
    for key, factors in layers.items():
        place = places[key]
        shape = draft.tensors.get(place.name, draft.tensors[EMBEDDING]).shape
        out, inputs = (shape if place.name in HEADS else shape[::-1]) if len(shape) == 2 else (0, 0)
        thirds = (
            _thirds(factors) if place.name.endswith("c_attn.weight") and place.parts == 1 else {}
        )
        split, count = (thirds, 3) if thirds else ({place.part: factors}, place.parts)
        for each in split.values():
            rank = each.up.shape[1]
            if (each.down.shape, each.up.shape) != ((rank, inputs), (out // count, rank)):
                raise CheckpointError(
                    f"In {origin}, the adapter of {key} has the shapes {list(factors.down.shape)} "
                    f"and {list(factors.up.shape)}, but in {draft.origin} that matrix has "
                    f"{inputs} inputs and {out // place.parts} outputs.",
                    CHECK_THE_BASE,
                )
        parts.setdefault(place.name, {}).update(split)
    return {
        name: _product(name, draft.tensors.get(name, draft.tensors[EMBEDDING]).shape, each)
        for name, each in parts.items()
    }


def _thirds(factors: Factors) -> dict[int, Factors]:
    """Split loralib's MergedLinear, which stacks an adapter for each projection that has one."""
    (rows, rank), stacked = factors.up.shape, factors.down.shape[0]
    parts = {2 * rank: (0, 2), 3 * rank: (0, 1, 2)}.get(stacked, ())
    if not parts or rows % len(parts):
        return {}
    size = rows // len(parts)
    return {
        part: Factors(
            factors.down.narrowed(0, n * rank, rank), factors.up.narrowed(0, n * size, size)
        )
        for n, part in enumerate(parts)
    }


def _product(name: str, shape: tuple[int, ...], parts: Mapping[int, Factors]) -> LazyTensor:
    def load_slabs() -> Iterator[torch.Tensor]:
        down = torch.cat([each.down.load().double() for each in parts.values()])
        up, at = torch.zeros(shape[name not in HEADS], len(down), dtype=torch.float64), 0
        for part, each in parts.items():
            rows, rank = each.up.shape
            up[part * rows : (part + 1) * rows, at : at + rank] = each.up.load()
            at += rank
        left, right = (up, down) if name in HEADS else (down.T, up.T)
        for some in left.split(-(-VALUES_AT_ONCE // shape[1])):
            yield torch.mm(some, right, out=allocate((len(some), shape[1]), torch.float64))

    return LazyTensor.of_slabs(shape, torch.float64, load_slabs)
