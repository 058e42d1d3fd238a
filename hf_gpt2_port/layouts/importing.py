"""Run a layout over a state dict, and account for every tensor in it."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from hf_gpt2_port import limits
from hf_gpt2_port.checkpoint import EMBEDDING, HEADS, LM_HEAD, SCORE, Checkpoint, Notes, Sizes
from hf_gpt2_port.errors import MERGE_IT, RUN_IT, CheckpointError, not_gpt2, some
from hf_gpt2_port.layouts.layout import Fit, Layout, Tensors, best_fit
from hf_gpt2_port.layouts.masks import CAUSAL_MASKS, require_causal
from hf_gpt2_port.tensors import FLOAT_DTYPES, LazyTensor, dtype_name

# Tensors that some trainers have and GPT-2 has no place for. They are folded in later.
HEAD_BIAS = "lm_head.bias"
PROJECTIONS = ("in_proj.weight", "in_proj.bias", "out_proj.weight", "out_proj.bias")
RENAME_IT = f"Names do not show what a model computes. {RUN_IT} There, --rename is rename=[...]."


def import_tensors(
    origin: str,
    native: Tensors,
    layouts: Sequence[Layout],
    *,
    extras: Sequence[str] = (),
    needs_head: bool = False,
) -> Checkpoint:
    """`extras` names the foldable tensors that this trainer can have.

    With `needs_head`, an absent head is damage, and not a sign that it is tied to the embedding.
    """
    fit = best_fit(layouts, native)
    layout = fit.layout
    body = native_names(fit, native)
    spelled = body | {n: _spell(fit, n) for n in (*HEADS, HEAD_BIAS, *extras)}
    present = {n: keys for n, keys in spelled.items() if any(key in native for key in keys)}
    absent_biases = _biases_never_trained(layout, [n for n in body if n not in present], body)
    wanted = [*(n for n in body if n not in absent_biases), *(n for n in present if n not in body)]
    if present.keys() & set(PROJECTIONS):
        wanted += [name for name in PROJECTIONS if name not in present]
    if needs_head and not present.keys() & set(HEADS):
        wanted.append(LM_HEAD)

    known = {key for name in wanted for key in spelled[name]}
    leftover = {key: _drop_rule(layout, key) for key in native if key not in known}
    missing = [key for name in wanted for key in spelled[name] if key not in native]
    _require_complete(origin, missing, {k: native[k] for k in leftover if not leftover[k]}, fit)
    for key in (key for key, rule in leftover.items() if rule == CAUSAL_MASKS):
        require_causal(origin, key, native[key])

    tensors = {name: _convert(origin, layout, name, spelled[name], native) for name in wanted}
    expected = _expected_shapes(origin, tensors, sum(n.endswith("ln_1.weight") for n in body))
    if wrong := [name for name, tensor in tensors.items() if tensor.shape != expected[name]]:
        raise _wrong_shapes(origin, [key for name in wrong for key in spelled[name]], native)
    for name in absent_biases:
        weight = tensors[name.replace(".bias", ".weight")]
        tensors[name] = LazyTensor.zeros(expected[name], weight.dtype)

    steps = [s.summary for s in layout.steps if any(s in layout.steps_for(n) for n in tensors)]
    if any(len(keys) > 1 for keys in body.values()):
        steps.append("joined the query, key and value projections")
    if absent_biases:
        steps.append(f"filled {len(absent_biases)} biases that the model does not have with zeros")
    dropped = [f"{rule} ({_count(n)})" for rule, n in Counter(leftover.values()).items()]
    checkpoint = Checkpoint(
        origin,
        {name: tensors.pop(name) for name in (*body, *HEADS) if name in tensors},
        notes=Notes(tuple(steps), tuple(dropped)),
    )
    return replace(checkpoint, unfolded=tensors)


def native_names(fit: Fit, native: Tensors) -> dict[str, list[str]]:
    """For each tensor of GPT2Model, its keys. The last block that has any sets the depth."""
    numbers = {int(n) for key in native for n in re.findall(r"(?<!\d)\d{1,4}(?!\d)", key)}
    block = [name[4:] for name in Sizes(1, 1, 1, 1, 1).shapes() if name.startswith("h.0.")]
    last = next(
        (
            number
            for number in sorted(numbers, reverse=True)
            if any(key in native for part in block for key in _spell(fit, f"h.{number}.{part}"))
        ),
        0,
    )
    limits.enforce("The checkpoint", "blocks", last + 1, limits.LAYERS)
    return {name: _spell(fit, name) for name in Sizes(1, 1, 1, last + 1, 1).shapes()}


def grouped(keys: Iterable[str]) -> str:
    """Keys that differ only in their block number, as one entry."""
    groups: dict[str, list[str]] = {}
    for key in keys:
        groups.setdefault(re.sub(r"\d+(?=[./])", "N", key, count=1), []).append(key)
    return some(
        [k[0] if len(k) == 1 else f"{k[0]} (and {len(k) - 1} alike)" for k in groups.values()], 16
    )


def _spell(fit: Fit, name: str) -> list[str]:
    return [fit.prefix + key for key in fit.layout.native_names(name)]


def _count(tensors: int) -> str:
    return f"{tensors} tensor{'s' * (tensors != 1)}"


def _drop_rule(layout: Layout, key: str) -> str | None:
    return next((rule for pattern, rule in layout.drops if re.search(pattern, key)), None)


def _biases_never_trained(layout: Layout, absent: list[str], body: Iterable[str]) -> list[str]:
    """A whole kind of bias can be switched off in training. Any other gap is damage."""
    biases = [name for name in body if name.endswith(".bias")]
    kinds = [biases, [name for name in biases if "ln_" not in name]]
    if layout.optional_qkv_bias:
        kinds.append([name for name in biases if "c_attn" in name])
    return next((kind for kind in kinds if set(kind) <= set(absent)), [])


def _require_complete(origin: str, missing: list[str], unknown: Tensors, fit: Fit) -> None:
    if not missing and not unknown:
        return
    if missing == _spell(fit, "wpe.weight") and not unknown:
        raise not_gpt2(origin, f"no position embedding ({missing[0]}), as with rotary positions")
    lines = [f"{origin} does not have the tensors of a GPT-2."]
    if missing:
        lines.append(f"Missing, {_count(len(missing))}: {grouped(missing)}")
    if unknown:
        lines.append(f"Unknown, {_count(len(unknown))}: {grouped(unknown)}")
    norm_biases = _spell(fit, "ln_f.bias") + _spell(fit, "h.0.ln_1.bias")
    if set(norm_biases) <= set(missing) and not unknown:
        lines.append("Norms without a bias suggest RMSNorm, which stock GPT-2 cannot compute.")
    else:
        lines.append(_advice(missing, unknown))
    raise CheckpointError("\n  ".join(lines))


def _advice(missing: list[str], unknown: Tensors) -> str:
    """Give a next step that cannot lose anything that was trained."""
    if not unknown:
        return "Nothing is filled in from elsewhere: use a complete checkpoint."
    if any("lora" in key.lower() for key in unknown):
        return f"These are LoRA tensors, which are trained. {MERGE_IT}"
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
        f"In {origin}, these shapes do not fit the rest of the model: {shapes}. "
        "Check that it is a plain GPT-2, and that --format, if given, is the right one."
    )
