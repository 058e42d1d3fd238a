"""mlx-lm: a transformers folder, but with nn.Linear's orientation and arithmetic of its own."""

from dataclasses import replace

from hf_gpt2_port.formats.huggingface import hf_config
from hf_gpt2_port.formats.huggingface.folder import hf_format
from hf_gpt2_port.formats.toolkit import TRANSPOSE, Layout, Record, Source, gpt2_names


def _records(source: Source) -> list[Record]:
    """Return the config as mlx-lm reads it: its GELU is the tanh one, whatever that says."""
    (record,) = hf_config.records_without_scales(source)
    return [replace(record, effective={**record.effective, "activation_function": "gelu_new"})]


FORMAT = hf_format(
    "mlx-lm",
    [Layout([(r"^", "model.")], [TRANSPOSE])],
    can_untie=False,
    records=_records,
    claims=gpt2_names.is_mlx,
)
