"""Run a layout over a state dict, and account for every tensor in it."""

import re
from collections import Counter
from collections.abc import Sequence

from hf_gpt2_port.errors import MERGE_IT, RUN_IT, CheckpointError, grouped, named_like
from hf_gpt2_port.formats.toolkit.layout import Fit, Layout, best_fit
from hf_gpt2_port.formats.toolkit.masks import CAUSAL_MASKS, require_causal
from hf_gpt2_port.model.checkpoint import (
    EMBEDDING,
    HEAD_BIAS,
    HEADS,
    LM_HEAD,
    PROJECTIONS,
    SCORE,
    Draft,
    Notes,
    Sizes,
)
from hf_gpt2_port.model.tensors import FLOAT_DTYPES, LazyTensor, Tensors, dtype_name
from hf_gpt2_port.plumbing import limits

Keys = dict[str, list[str]]  # for each of Hugging Face's names, the trainer's
RENAME_IT = "Without the code, --rename can map the names, but nothing then checks the arithmetic."


def import_tensors(
    origin: str, native: Tensors, layouts: Sequence[Layout], needs_head: bool = False
) -> Draft:
    """Rename and transpose a trainer's tensors by the layout that fits best, and lose none."""
    fit = best_fit(layouts, native)
    body = native_names(fit, native)
    absent_biases = _biases_never_trained(fit.layout, body, native)
    trained = {name: keys for name, keys in body.items() if name not in absent_biases}
    wanted = trained | _beyond_the_body(fit, native, needs_head)
    dropped = _account_for_keys(origin, native, wanted, fit)

    tensors = {n: _convert(origin, fit.layout, n, keys, native) for n, keys in wanted.items()}
    expected = _expected_shapes(origin, tensors, sum(n.endswith("ln_1.weight") for n in body))
    if wrong := [name for name, tensor in tensors.items() if tensor.shape != expected[name]]:
        raise _wrong_shapes(origin, [key for name in wrong for key in wanted[name]], native)
    for name in absent_biases:
        weight = tensors[name.replace(".bias", ".weight")]
        tensors[name] = LazyTensor.zeros(expected[name], weight.dtype)

    own = {name: tensors.pop(name) for name in (*body, *HEADS) if name in tensors}
    notes = Notes(_steps(fit.layout, wanted, absent_biases), dropped)
    return Draft(origin=origin, tensors=own, unfolded=tensors, notes=notes)


def native_names(fit: Fit, native: Tensors) -> Keys:
    """Return the keys of each tensor of GPT2Model, up to the last block that has any."""
    numbers = {int(n) for key in native for n in re.findall(r"(?<!\d)\d{1,4}(?!\d)", key)}
    block = [name[4:] for name in Sizes(1, 1, 1, 1, 1).shapes() if name.startswith("h.0.")]

    def has_block(number: int) -> bool:
        return any(native.keys() & _spell(fit, f"h.{number}.{part}") for part in block)

    last = next(filter(has_block, sorted(numbers, reverse=True)), 0)
    limits.enforce("The checkpoint", "blocks", last + 1, limits.LAYERS)
    return {name: _spell(fit, name) for name in Sizes(1, 1, 1, last + 1, 1).shapes()}


def _spell(fit: Fit, name: str) -> list[str]:
    return [fit.prefix + key for key in fit.layout.native_names(name)]


def _count(tensors: int) -> str:
    return f"{tensors} tensor{'s' * (tensors != 1)}"


def _biases_never_trained(layout: Layout, body: Keys, native: Tensors) -> list[str]:
    """List a whole kind of bias that was switched off in training. Any other gap is damage."""
    absent = {name for name, keys in body.items() if not native.keys() & keys}
    biases = [name for name in body if name.endswith(".bias")]
    linear = [name for name in biases if "ln_" not in name]
    kinds = [biases, linear, [name for name in linear if "c_attn" not in name]]
    if layout.optional_qkv_bias:
        kinds.append([name for name in biases if "c_attn" in name])
    return next((kind for kind in kinds if set(kind) <= absent), [])


def _beyond_the_body(fit: Fit, native: Tensors, needs_head: bool) -> Keys:
    """Return the heads and extras that are there, or should be. Extras come all or none."""
    extras = fit.layout.extras
    names = [name for name in (*HEADS, HEAD_BIAS, *extras) if native.keys() & _spell(fit, name)]
    if set(names) & set(extras):
        names += extras
    if needs_head and not set(names) & set(HEADS):
        names.append(LM_HEAD)
    return {name: _spell(fit, name) for name in names}


def _account_for_keys(origin: str, native: Tensors, wanted: Keys, fit: Fit) -> tuple[str, ...]:
    """Refuse a key that is missing or unknown, and describe those that a rule drops."""
    known = dict.fromkeys(key for keys in wanted.values() for key in keys)
    rules = {
        key: next((rule for pattern, rule in fit.layout.drops if re.search(pattern, key)), None)
        for key in native
        if key not in known
    }
    unknown = {key: native[key] for key, rule in rules.items() if not rule}
    _require_complete(origin, [key for key in known if key not in native], unknown, fit)
    for key in (key for key, rule in rules.items() if rule == CAUSAL_MASKS):
        require_causal(origin, key, native[key])
    return tuple(f"{rule} ({_count(n)})" for rule, n in Counter(rules.values()).items())


def _steps(layout: Layout, wanted: Keys, absent_biases: list[str]) -> tuple[str, ...]:
    steps = [s.summary for s in layout.steps if any(s in layout.steps_for(n) for n in wanted)]
    if any(len(keys) > 1 for keys in wanted.values()):
        steps.append("joined the query, key and value projections")
    if absent_biases:
        steps.append(f"filled {len(absent_biases)} biases that the model does not have with zeros")
    return tuple(steps)


def _require_complete(origin: str, missing: list[str], unknown: Tensors, fit: Fit) -> None:
    if not missing and not unknown:
        return
    if missing == _spell(fit, "wpe.weight") and not unknown:
        raise named_like(origin, f"rotary or computed positions, with no {missing[0]}")
    lines = [f"{origin} does not have the tensors of a GPT-2. {RUN_IT}"]
    if missing:
        lines.append(f"Missing, {_count(len(missing))}: {grouped(missing)}")
    if unknown:
        lines.append(f"Unknown, {_count(len(unknown))}: {grouped(unknown)}")
    norm_biases = _spell(fit, "ln_f.bias") + _spell(fit, "h.0.ln_1.bias")
    advice = _advice(missing, unknown)
    if set(norm_biases) <= set(missing) and not unknown:
        advice = "Norms without a bias suggest RMSNorm, which stock GPT-2 cannot compute."
    raise CheckpointError("\n  ".join(lines), advice)


def _advice(missing: list[str], unknown: Tensors) -> str:
    """Give a next step that cannot lose anything that was trained."""
    if not unknown:
        return "Nothing is filled in from elsewhere: use a complete checkpoint."
    if any("lora" in key.lower() for key in unknown):
        return f"These are trained parts of an adapter that is not plain LoRA. {MERGE_IT}"
    if missing:
        return RENAME_IT
    if all(not t.dtype.is_floating_point and not t.shape for t in unknown.values()):
        return "These are whole numbers. If they only count steps, drop them: --rename '^NAME$='."
    return (
        "They may have been trained, and stock GPT-2 has no place for them. Merge them into the "
        "other weights with the code that added them, or use a converter for that architecture."
    )


def _convert(
    origin: str, layout: Layout, name: str, keys: list[str], native: Tensors
) -> LazyTensor:
    for key in keys:
        if native[key].dtype not in FLOAT_DTYPES:
            raise CheckpointError(
                f"In {origin}, {key} holds {dtype_name(native[key].dtype)} values. "
                "Quantised weights are not supported: use the floating-point checkpoint."
            )
    try:
        return layout.to_hf(name, [native[key] for key in keys])
    except ValueError as error:
        raise _wrong_shapes(origin, keys, native) from error


def _expected_shapes(origin: str, tensors: Tensors, n_layer: int) -> dict[str, tuple[int, ...]]:
    def length(name: str, axis: int) -> int:
        shape = tensors[name].shape if name in tensors else ()
        found = shape[axis] if shape else 0
        limits.enforce(origin, f"entries along an axis of {name}", found, limits.AXIS_LENGTH)
        return found or -1  # no shape has -1, so an empty tensor is reported as wrong

    width, rows = length("ln_f.weight", 0), length(EMBEDDING, 0)
    inner = length("h.0.mlp.c_fc.weight", -1)
    shapes = Sizes(rows, length("wpe.weight", 0), width, n_layer, inner).shapes()
    outputs = length(SCORE, 0) if SCORE in tensors else rows
    shapes |= {LM_HEAD: (rows, width), SCORE: (outputs, width), HEAD_BIAS: (outputs,)}
    if PROJECTIONS[0] in tensors:
        narrow = length(EMBEDDING, -1)
        shapes |= {name: (shapes[name][0], narrow) for name in (EMBEDDING, "wpe.weight")}
        sizes = [(width, narrow), (width,), (narrow, width), (narrow,)]
        shapes |= dict(zip(PROJECTIONS, sizes, strict=True))
        shapes |= dict.fromkeys(HEADS, (-1,))
    if SCORE in tensors:
        shapes[LM_HEAD] = (-1,)  # a model has one head
    return shapes


def _wrong_shapes(origin: str, keys: list[str], native: Tensors) -> CheckpointError:
    shapes = grouped(f"{key} {list(native[key].shape)}" for key in keys)
    return CheckpointError(
        f"In {origin}, these shapes do not fit the rest of the model: {shapes}.",
        f"{RUN_IT}\n  Or check that it is a plain GPT-2, and that --format, if given, is the "
        "right one.",
    )
