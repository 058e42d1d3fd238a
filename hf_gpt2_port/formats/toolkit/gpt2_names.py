"""Hugging Face's own names, which nanoGPT and its kin use for transposed matrices."""

from hf_gpt2_port.formats.toolkit.layout import TRANSPOSE, Layout, best_fit
from hf_gpt2_port.formats.toolkit.masks import CAUSAL_MASKS
from hf_gpt2_port.formats.toolkit.source import Source
from hf_gpt2_port.model.checkpoint import MASKS
from hf_gpt2_port.model.tensors import Tensors

# These read the last hidden state beside the language model's head, and change none of its logits.
SIDE_HEADS = [
    (r"(^|[./])v_head[./]summary[./]", "TRL's value head"),
    (r"(^|[./])multiple_choice_head[./]", "the multiple-choice head"),
]
DROPS = [(MASKS, CAUSAL_MASKS), *SIDE_HEADS]
IN_TRANSFORMER = (r"^(?!lm_head|score)", "transformer.")

CONV1D = (
    Layout([IN_TRANSFORMER], drops=DROPS),
    Layout([], drops=DROPS),
    Layout([IN_TRANSFORMER, (r"^lm_head", "lm_head.decoder")], drops=DROPS),
)
LINEAR = (
    Layout([IN_TRANSFORMER], [TRANSPOSE], DROPS, optional_qkv_bias=True),
    Layout([], [TRANSPOSE], DROPS, optional_qkv_bias=True),
)


def is_mlx(source: Source) -> bool:
    """Tell mlx-lm's files, which have these names too, by their header or their config."""
    if "model.wte.weight" not in source.tensors or not is_linear(source.tensors):
        return False
    return source.state.writer == "mlx" or source.json("config.json").get("model_type") == "gpt2"


def is_linear(tensors: Tensors) -> bool | None:
    """Tell whether the matrices are [out, in]. None if these are not GPT-2's names."""
    if not best_fit(CONV1D, tensors).is_good:
        return None
    for ending in ("c_attn.weight", "c_fc.weight"):  # both widen
        for key, tensor in tensors.items():
            if key.endswith(ending) and len(tensor.shape) == 2:
                return tensor.shape[0] > tensor.shape[1]
    return None
