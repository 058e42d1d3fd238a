"""A Checkpoint as transformers' config and model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from accelerate import init_empty_weights
from torch import Tensor
from transformers import (
    GenerationConfig,
    GPT2Config,
    GPT2ForSequenceClassification,
    GPT2LMHeadModel,
)
from transformers.initialization import no_init_weights
from transformers.utils import logging

from hf_gpt2_port.checkpoint import EMBEDDING, LM_HEAD, Checkpoint, stored_name
from hf_gpt2_port.errors import PortError, some
from hf_gpt2_port.output.configs import generation_entries, model_entries

Model = GPT2LMHeadModel | GPT2ForSequenceClassification


def model_class(checkpoint: Checkpoint) -> type[Model]:
    return GPT2ForSequenceClassification if checkpoint.is_classifier else GPT2LMHeadModel


def build_model(checkpoint: Checkpoint, tensors: Mapping[str, Tensor]) -> Model:
    """The model takes `tensors` as they are: nothing is initialised or copied."""
    with init_empty_weights(), no_init_weights():
        model = model_class(checkpoint)(GPT2Config(**model_entries(checkpoint)))
    state = {stored_name(name): tensor for name, tensor in tensors.items()}
    result = model.load_state_dict(state, strict=False, assign=True)
    is_tied = checkpoint.head_name == EMBEDDING
    missing = [key for key in result.missing_keys if not (is_tied and key == LM_HEAD)]
    if missing or result.unexpected_keys:
        raise PortError(
            f"This version of transformers has other GPT-2 tensors than expected: "
            f"{some([*missing, *result.unexpected_keys])}. Install one that setup.cfg allows."
        )
    model.tie_weights()
    if not checkpoint.is_classifier:
        model.generation_config = GenerationConfig(**generation_entries(checkpoint))
    model.train(False)
    return model


@contextmanager
def quiet_transformers() -> Iterator[None]:
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
