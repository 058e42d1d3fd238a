"""flax_model.msgpack, from transformers before version 5."""

from hf_gpt2_port.formats.huggingface.folder import hf_format
from hf_gpt2_port.formats.toolkit import TRANSPOSE, Layout
from hf_gpt2_port.formats.toolkit.gpt2_names import IN_TRANSFORMER
from hf_gpt2_port.formats.toolkit.layout import TRANSPOSE_HEAD

NAMES = [
    (r"^(wte|wpe)\.weight$", r"\1.embedding"),
    (r"(ln_[12f])\.weight$", r"\1.scale"),
    (r"\.weight$", ".kernel"),
]
# The blocks' kernels are [out, in], but the head is an ordinary Flax Dense, which is [in, out].
LAYOUTS = [
    Layout([*NAMES, *prefix], [TRANSPOSE, TRANSPOSE_HEAD]) for prefix in ([IN_TRANSFORMER], [])
]


FORMAT = hf_format("transformers-flax", LAYOUTS)
