"""Decide, from contents alone, which format a source is in."""

import re

from hf_gpt2_port.errors import (
    RUN_IT,
    USE_THE_ORIGINAL,
    CheckpointError,
    grouped,
    named_like,
    not_gpt2,
    some,
    unsupported,
)
from hf_gpt2_port.formats import plugins
from hf_gpt2_port.formats.huggingface import hf_config
from hf_gpt2_port.formats.huggingface.folder import RUN_FILES
from hf_gpt2_port.formats.registry import all_formats, loaded, named
from hf_gpt2_port.formats.toolkit.accounting import RENAME_IT, native_names
from hf_gpt2_port.formats.toolkit.format import Format
from hf_gpt2_port.formats.toolkit.gpt2_names import SIDE_HEADS
from hf_gpt2_port.formats.toolkit.layout import best_fit
from hf_gpt2_port.formats.toolkit.source import Source

FOREIGN_TENSORS = {
    r"token_?type_embeddings|(^|[./])pooler[./]|attention[./]self[./]query": "the layers of BERT",
    r"self_attn\.o_proj|layers\.\d+\.attention\.wq": "the layers of Llama",
    r"attn\.attention\.[qkv]_proj": "the layers of GPT-Neo",
    r"(^|\.)(gpt_neox|embed_in)\.": "the layers of GPT-NeoX",
    r"(^|\.)tokens_embed\.": "the post-norm layers of the first GPT",
    r"EncDecAttention|inter_attention|crossattention": "cross-attention, as in T5",
    r"rotary|(^|[._])rope([._]|$)|inv_freq|freqs_cis": "rotary positions",
    r"(?i)rms_?(norm|_\d)": "RMSNorm",
    r"gate_proj|\.c_fc2\.|\.w3\.|\.fc3\.": "a gated MLP",
    r"\.experts\.": "a mixture of experts",
}
# GPT-2 by name, and by nothing that could be folded.
OTHER_TRAINERS = {
    r"^newslm/": "the layers of Grover or gpt2-ml, with norms on the residual stream",
    r"transformer\.\d+\.self_attn\.linear_layers\.": "the norms of UER, with their own epsilon",
}
QUANTISERS = {
    r"\.(absmax|quant_map|quant_state\.\w+|SCB|weight_format)$": "bitsandbytes",
    r"\.(qweight|qzeros)$": "GPTQ or AWQ",
}
DEQUANTISE_IT = (
    f"{USE_THE_ORIGINAL} If that is gone, load this one in transformers, call model.dequantize(), "
    "and save the result with save_pretrained."
)
# --model runs only PyTorch code, so it is no advice for these.
OTHER_FRAMEWORKS = {
    r"/vars/\d+$": (
        "Keras",
        "With Keras 3, set KERAS_BACKEND=torch, load the model in Python, and pass it to "
        "hf_gpt2_port.convert(model, 'out/'), which runs it to prove the result.",
    ),
    r"[./]kernel(:0)?$": (
        "Flax or TensorFlow",
        "Copy its weights into a PyTorch module that computes the same, and pass that to "
        "hf_gpt2_port.convert(module, 'out/').",
    ),
}
OTHER_HEADS = {
    "classifier.weight": "a token-classification model",
    "qa_outputs.weight": "a question-answering model",
}


def detect(source: Source) -> Format:
    """Return the format that the user names, or else the only one that recognises the source."""
    _refuse_other_architectures(source)
    source.notices.extend(loaded()[1].values())
    if name := source.options.get("format"):
        return named(name)
    claiming = claimants(source)
    if not claiming:
        _refuse_by_surroundings(source)
        raise CheckpointError("\n  ".join([*_unrecognised(source), *dict.fromkeys(source.notices)]))
    choices = " or ".join(f"--format {format.name}" for format in claiming)
    if len(claiming) > 1 and any(format.package for format in claiming):
        raise CheckpointError(f"{source.origin} fits several formats. Pass {choices}.")
    # Those of ours that tie differ only in their GELU, so being told that, or a run, settles it.
    is_settled = source.options.get("activation") or source.is_renamed or source.is_live
    if len(claiming) == 1 or is_settled:
        return claiming[0]
    raise CheckpointError(
        f"{source.origin} does not show which trainer wrote it, and the candidates do not "
        f"all compute the same GELU. {RUN_IT}\n  Or, if it is one of them, unchanged, pass "
        f"{choices}. If only the activation may differ, pass --activation."
    )


def claimants(source: Source) -> list[Format]:
    """List the formats that recognise a source. A plugin that fails to tell is passed over."""
    claiming = []
    for format in all_formats():
        try:
            claiming += [format] if format.recognises(source) else []
        except Exception as error:
            if format.package is None:
                raise
            source.notices.append(plugins.failure(format.name, format.package, "failed", error))
    return claiming


def _refuse_other_architectures(source: Source) -> None:
    # The config first: some architectures have GPT-2's very names.
    name = source.path.name if source.path else ""
    if any(re.fullmatch(pattern, name) for pattern in RUN_FILES.patterns):
        hf_config.require_gpt2(source, hf_config.read_config(source))
    for pattern, library in QUANTISERS.items():
        if any(map(re.compile(pattern).search, source.tensors)):
            raise unsupported(source.origin, f"a model that {library} has quantised", DEQUANTISE_IT)
    for pattern, seen in OTHER_TRAINERS.items():
        if any(map(re.compile(pattern).search, source.tensors)):
            raise not_gpt2(source.origin, seen)
    for pattern, seen in FOREIGN_TENSORS.items():
        if key := next(filter(re.compile(pattern).search, source.tensors), None):
            raise named_like(source.origin, f"{seen} ({key})")
    for ending, kind in OTHER_HEADS.items():
        key = next((key for key in source.tensors if f".{key}".endswith(f".{ending}")), None)
        if key and named("transformers").recognises(source):
            advice = "Only language models and transformers' sequence classifiers convert."
            raise unsupported(source.origin, f"{kind}, by its head ({key})", advice)
    packed = (
        source.tensors.get(re.sub(r"scales$", "weight", key))
        for key in source.tensors
        if key.endswith(".scales")
    )
    if any(weight and not weight.dtype.is_floating_point for weight in packed):
        advice = f"{USE_THE_ORIGINAL} Or write one with mlx_lm.convert --dequantize."
        raise unsupported(source.origin, "a quantised MLX model", advice)


def _refuse_by_surroundings(source: Source) -> None:
    """Name a container that we do not read, of which an unknown file is only a part."""
    if any((folder.parent / "saved_model.pb").is_file() for folder in source.folders):
        raise unsupported(source.origin, "part of a TensorFlow SavedModel", USE_THE_ORIGINAL)
    if not source.tensors and source.json("metadata.json").get("sharded_backend") == "zarr":
        advice = "Have Megatron save it with --ckpt-format torch_dist."
        raise unsupported(source.origin, "part of a Megatron checkpoint in zarr", advice)


def _unrecognised(source: Source) -> list[str]:
    if not source.tensors:
        entries = some(list(source.state.beside)) or "nothing"
        advice = "Pass the file with the model's weights."
        return [f"{source.origin} holds no tensors, only {entries}. {advice}"]
    if all(any(re.search(head, key) for head, _ in SIDE_HEADS) for key in source.tensors):
        advice = "Pass the model, or the adapter_model file, that it was saved with."
        return [f"{source.origin} holds only a head that changes no logit. {advice}"]
    fits = {f.name: best_fit(f.layouts, source.tensors) for f in all_formats() if f.layouts}
    nearest = max(fits, key=lambda name: fits[name].matches)
    spelled = native_names(fits[nearest], source.tensors).values()
    expected = dict.fromkeys(key for keys in spelled for key in keys)
    unfit = grouped(key for key in source.tensors if key not in expected)
    lines = [f"{source.origin} is in no known format. {RUN_IT}"]
    for pattern, (framework, advice) in OTHER_FRAMEWORKS.items():
        if any(map(re.compile(pattern).search, source.tensors)):
            lines = [f"{source.origin} is a {framework} model with layers of its own. {advice}"]
    if fits[nearest].matches:
        lines.append(f"The nearest is {nearest}. Keys that do not fit it: {unfit}")
        lines.append(
            f"Keys that it would need: {grouped(k for k in expected if k not in source.tensors)}"
        )
    else:
        lines.append(f"Its keys are {unfit}.")
    return [*lines, RENAME_IT]
