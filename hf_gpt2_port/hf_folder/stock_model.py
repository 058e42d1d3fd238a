"""A Checkpoint as transformers' config and model."""

from collections.abc import Iterator, Mapping
from logging import ERROR

import torch
from torch import Tensor
from transformers import (
    GenerationConfig,
    GPT2Config,
    GPT2ForSequenceClassification,
    GPT2LMHeadModel,
)
from transformers.activations import ACT2FN
from transformers.utils import logging

from hf_gpt2_port.errors import PortError, parsing, some
from hf_gpt2_port.hf_folder.configs import generation_entries, model_entries
from hf_gpt2_port.model.checkpoint import EMBEDDING, LM_HEAD, Checkpoint, stored_name
from hf_gpt2_port.plumbing import host
from hf_gpt2_port.plumbing.memory import on_meta_device

Model = GPT2LMHeadModel | GPT2ForSequenceClassification


@host.shared
def quiet_transformers() -> Iterator[None]:
    """Turn off the logs and progress bars of transformers."""
    logger = logging.get_logger()
    level = logger.level
    logger.setLevel(ERROR)
    # The public switch would also change the Hub client's bars, for good.
    had_bars, logging._tqdm_active = logging._tqdm_active, False
    yield
    logging._tqdm_active = had_bars
    logger.setLevel(level)


def model_class(checkpoint: Checkpoint) -> type[Model]:
    """Return the class of transformers that holds this model."""
    return GPT2ForSequenceClassification if checkpoint.is_classifier else GPT2LMHeadModel


def attention(checkpoint: Checkpoint) -> str:
    """Name the attention to use. From 4.42 to 5.3, only eager honours another scale."""
    return "sdpa" if checkpoint.settings.has_usual_attention_scale else "eager"


def build_model(checkpoint: Checkpoint, tensors: Mapping[str, Tensor]) -> Model:
    """Load `tensors` into a stock model, uncopied, and refuse a missing or unexpected key."""
    if (name := checkpoint.settings.activation_function) not in ACT2FN:
        raise PortError(f"This version of transformers lacks the activation {name}. Upgrade it.")
    entries = model_entries(checkpoint)
    entries["attn_implementation"] = attention(checkpoint)
    with host.patching, on_meta_device():
        model = model_class(checkpoint)(GPT2Config(**entries))
    state = {stored_name(name): tensor for name, tensor in tensors.items()}
    result = model.load_state_dict(state, strict=False, assign=True)
    is_tied = checkpoint.head_name == EMBEDDING
    missing = [key for key in result.missing_keys if not (is_tied and key == LM_HEAD)]
    if missing or result.unexpected_keys:
        raise PortError(
            f"This version of transformers has other GPT-2 tensors than expected: "
            f"{some([*missing, *result.unexpected_keys])}. Install one that setup.cfg allows."
        )
    with host.patching:  # from_pretrained, on another thread, turns tying off
        model.tie_weights()
    if not tensors[EMBEDDING].is_meta:
        _fill_masks(model)
    if not checkpoint.is_classifier:
        model.generation_config = _generation_config(checkpoint)
    model.train(False)
    return model


def _fill_masks(model: Model) -> None:
    """Give values to the masks that attention keeps, and never saves, up to 5.1."""
    for name, empty in list(model.get_submodule("transformer.h.0.attn").named_buffers()):
        is_mask = name == "bias"
        value = torch.ones(empty.shape, dtype=torch.bool).tril() if is_mask else torch.tensor(-1e4)
        for block in model.transformer.h:
            block.get_submodule("attn").register_buffer(name, value, persistent=False)


def _generation_config(checkpoint: Checkpoint) -> GenerationConfig:
    with parsing(f"The generation config of {checkpoint.origin}", "one that transformers accepts"):
        config = GenerationConfig(**generation_entries(checkpoint))
        # As from_pretrained does. Otherwise saving refuses, say, a temperature with no do_sample.
        config._original_object_hash = hash(config)
    return config
