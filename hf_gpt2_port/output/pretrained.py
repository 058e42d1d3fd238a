"""A Checkpoint as transformers' config and model, and the folder that save_pretrained writes."""

import errno
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from weakref import WeakValueDictionary

import torch
from accelerate import init_empty_weights
from safetensors import SafetensorError
from torch import Tensor
from transformers import (
    GenerationConfig,
    GPT2Config,
    GPT2ForSequenceClassification,
    GPT2LMHeadModel,
)
from transformers.initialization import no_init_weights
from transformers.utils import logging

from hf_gpt2_port import progress
from hf_gpt2_port.checkpoint import EMBEDDING, LM_HEAD, Checkpoint, stored_name
from hf_gpt2_port.errors import PortError, some
from hf_gpt2_port.memory import dense, reusing_memory
from hf_gpt2_port.output.configs import generation_entries, model_entries
from hf_gpt2_port.tensors import LazyTensor
from hf_gpt2_port.tokenization.writing import write_json, write_tokenizer

Model = GPT2LMHeadModel | GPT2ForSequenceClassification


class _Deferred(Tensor):
    """Stands in for a tensor until save_pretrained, to write its shard, asks for it contiguous.

    That keeps one shard in memory, and not the model. If transformers ever saved differently, it
    would meet a tensor without data and raise.
    """

    compute: Callable[[], Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
        return self.compute()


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


def save_folder(checkpoint: Checkpoint, folder: Path, max_shard_size: int) -> None:
    # config.json takes its dtype from these. It must hold every tensor, or loading would round.
    dtype, tensors = checkpoint.dtype, checkpoint.tensors
    model = build_model(checkpoint, {n: _empty(t, dtype) for n, t in tensors.items()})
    in_shard: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
    with progress.bar("Writing", sum(tensor.nbytes for tensor in tensors.values())) as bar:

        def deferred(tensor: LazyTensor) -> Tensor:
            def compute() -> Tensor:
                bar.update(tensor.nbytes)
                values = dense(tensor.load())
                if values.untyped_storage().data_ptr() in in_shard:  # safetensors refuses sharing
                    values = values.clone()
                return in_shard.setdefault(values.untyped_storage().data_ptr(), values.detach())

            placeholder = _empty(tensor, tensor.dtype).as_subclass(_Deferred)
            placeholder.compute = compute
            return placeholder

        state = {stored_name(name): deferred(tensor) for name, tensor in tensors.items()}
        try:
            with reusing_memory():
                model.save_pretrained(folder, state_dict=state, max_shard_size=max_shard_size)
        except SafetensorError as error:
            number = re.search(r"os error (\d+)", str(error))
            code = int(number[1]) if number else errno.EIO
            raise OSError(code, os.strerror(code)) from error
    if not checkpoint.settings.has_usual_attention_scale:
        # transformers 4 honours that only in its eager attention, and saving leaves this key out.
        config = json.loads((folder / "config.json").read_bytes())
        write_json(folder / "config.json", config | {"_attn_implementation": "eager"}, indent=2)
    for weights in folder.glob("*.safetensors"):  # written as 0600, whatever the umask
        shutil.copymode(folder / "config.json", weights)
    sizes = checkpoint.sizes
    write_tokenizer(checkpoint.vocabulary, folder, sizes.vocab_size, sizes.n_positions)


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


def _empty(tensor: LazyTensor, dtype: torch.dtype) -> Tensor:
    return torch.empty(tensor.shape, dtype=dtype, device="meta")
