"""flax_model.msgpack, from transformers before version 5."""

from hf_gpt2_port.checkpoint import Checkpoint
from hf_gpt2_port.formats import hf_config, hf_folder
from hf_gpt2_port.formats.base import Format, Source
from hf_gpt2_port.layouts.gpt2_names import IN_TRANSFORMER
from hf_gpt2_port.layouts.importing import import_tensors
from hf_gpt2_port.layouts.layout import TRANSPOSE, Layout, Step
from hf_gpt2_port.tensors import LazyTensor

NAMES = [
    (r"^(wte|wpe)\.weight$", r"\1.embedding"),
    (r"(ln_[12f])\.weight$", r"\1.scale"),
    (r"\.weight$", ".kernel"),
]
# The blocks' kernels are [out, in], but the head is an ordinary Flax Dense, which is [in, out].
HEAD = Step(
    r"^lm_head\.weight$", LazyTensor.transposed, LazyTensor.transposed, "transposed the head"
)
LAYOUTS = [Layout([*NAMES, *prefix], [TRANSPOSE, HEAD]) for prefix in ([IN_TRANSFORMER], [])]


def read(source: Source) -> Checkpoint:
    config = hf_config.read_config(source)
    untied = hf_config.has_own_head(config)
    checkpoint = import_tensors(source.origin, source.tensors, LAYOUTS, needs_head=untied)
    return hf_folder.with_folder_settings(checkpoint, source, config)


FORMAT = Format(
    "transformers-flax",
    LAYOUTS,
    claims=lambda source: source.fits(LAYOUTS),
    read=read,
    tokenizer=hf_folder.tokenizer,
    run_files=hf_folder.RUN_FILES,
    records=hf_config.records_without_scales,
)
