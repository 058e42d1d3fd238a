"""`load`: the model that `convert` would write, in memory."""

from typing import TYPE_CHECKING, Unpack

from hf_gpt2_port.operations.pipeline import prepare
from hf_gpt2_port.operations.session import Session, reading
from hf_gpt2_port.options import AnySource, LoadOptions
from hf_gpt2_port.plumbing.arguments import checked

if TYPE_CHECKING:
    from hf_gpt2_port.hf_folder.stock_model import Model


@checked
def load(source: AnySource, **options: Unpack[LoadOptions]) -> "Model":
    """Return a GPT2LMHeadModel or GPT2ForSequenceClassification in evaluation mode.

    It owns its memory, so the source may change or go afterwards. `device_map` places it as
    that of from_pretrained does.
    """
    with reading(source, options) as session:
        model = _built(session)
    if (device_map := options.get("device_map")) is None:
        return model
    from hf_gpt2_port.hf_folder.placing import placed

    return placed(model, device_map)


def _built(session: Session) -> "Model":
    checkpoint = prepare(session, for_transformers=True, needs_tokenizer=False).checkpoint
    from hf_gpt2_port.hf_folder.stock_model import build_model, quiet_transformers

    dtype = checkpoint.dtype
    tensors = {name: tensor.to(dtype).owned() for name, tensor in checkpoint.tensors.items()}
    with quiet_transformers():
        return build_model(checkpoint, tensors)
