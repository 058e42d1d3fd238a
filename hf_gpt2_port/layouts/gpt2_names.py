"""Hugging Face's own names, which nanoGPT and its kin use for transposed matrices."""

from hf_gpt2_port.layouts.layout import TRANSPOSE, Layout, Tensors, best_fit
from hf_gpt2_port.layouts.masks import CAUSAL_MASKS

# The leading dot matters: c_attn.bias is a real bias.
MASKS = [(r"\.attn\.(bias|masked_bias)$", CAUSAL_MASKS)]
IN_TRANSFORMER = (r"^(?!lm_head|score)", "transformer.")

CONV1D = (
    Layout([IN_TRANSFORMER], drops=MASKS),
    Layout([], drops=MASKS),
    Layout([IN_TRANSFORMER, (r"^lm_head", "lm_head.decoder")], drops=MASKS),
)
LINEAR = (
    Layout([IN_TRANSFORMER], [TRANSPOSE], MASKS, optional_qkv_bias=True),
    Layout([], [TRANSPOSE], MASKS, optional_qkv_bias=True),
)


def is_linear(tensors: Tensors) -> bool | None:
    """Whether the matrices are [out, in]. None if these are not GPT-2's names."""
    if not best_fit(CONV1D, tensors).is_good:
        return None
    for ending in ("c_attn.weight", "c_fc.weight"):  # both widen
        for key, tensor in tensors.items():
            if key.endswith(ending) and len(tensor.shape) == 2:
                return tensor.shape[0] > tensor.shape[1]
    return None
