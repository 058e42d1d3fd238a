"""tf_model.h5, from transformers before version 5."""

from hf_gpt2_port.checkpoint import Checkpoint
from hf_gpt2_port.formats import hf_config, hf_folder
from hf_gpt2_port.formats.base import Format, Source
from hf_gpt2_port.layouts.importing import import_tensors
from hf_gpt2_port.layouts.layout import Layout, leading_axis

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
    )
    for tokens, positions in [("embeddings",) * 2, ("weight", "embeddings"), ("weight",) * 2]
]


def read(source: Source) -> Checkpoint:
    checkpoint = import_tensors(source.origin, source.tensors, LAYOUTS)
    return hf_folder.with_folder_settings(checkpoint, source, hf_config.read_config(source))


FORMAT = Format(
    "transformers-tf",
    LAYOUTS,
    claims=lambda source: source.fits(LAYOUTS),
    read=read,
    tokenizer=hf_folder.tokenizer,
    run_files=hf_folder.RUN_FILES,
    records=hf_config.records_without_scales,
)
