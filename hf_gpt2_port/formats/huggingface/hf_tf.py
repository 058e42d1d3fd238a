"""tf_model.h5, from transformers before version 5."""

from hf_gpt2_port.formats.huggingface.folder import hf_format
from hf_gpt2_port.formats.toolkit import Layout
from hf_gpt2_port.formats.toolkit.gpt2_names import SIDE_HEADS
from hf_gpt2_port.formats.toolkit.layout import leading_axis

LAYOUTS = [
    Layout(
        [
            (r"^(wte)\.weight", rf"\1.{tokens}"),
            (r"^(wpe)\.weight", rf"\1.{positions}"),
            (r"(ln_[12f])\.weight$", r"\1.gamma"),
            (r"(ln_[12f])\.bias$", r"\1.beta"),
            (r"\.", "/"),
            (r"^h/", "h_._"),
            (r"$", ":0"),
        ],
        [leading_axis(r"\.c_\w+\.bias$", "dropped the leading axis of the Conv1D biases")],
        SIDE_HEADS,
    )
    for tokens, positions in [("embeddings",) * 2, ("weight", "embeddings"), ("weight",) * 2]
]


FORMAT = hf_format("transformers-tf", LAYOUTS, can_untie=False)
