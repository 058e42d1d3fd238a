"""A folder like those of OpenAI's release, written by TensorFlow itself."""

import errno
import os
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import torch

from hf_gpt2_port import host
from hf_gpt2_port.checkpoint import Checkpoint
from hf_gpt2_port.errors import UsageError
from hf_gpt2_port.formats import openai_tf
from hf_gpt2_port.targets.base import Target
from hf_gpt2_port.tokenization.byte_level import OPENAI_NAMES
from hf_gpt2_port.tokenization.vocabulary import BYTE_LEVEL
from hf_gpt2_port.tokenization.writing import as_long_as, write_byte_level, write_json

LOG_LEVEL = "TF_CPP_MIN_LOG_LEVEL"


def require_tensorflow() -> None:
    if find_spec("tensorflow") is None:
        raise UsageError(
            "Writing openai-tf needs TensorFlow, which is not installed. In a checkout of "
            "hf-gpt2-port, run: pip install '.[tensorflow]'"
        )


@host.shared
def _quiet_import() -> Iterator[None]:
    was_set = LOG_LEVEL in os.environ
    os.environ.setdefault(LOG_LEVEL, "3")
    yield
    if not was_set:
        del os.environ[LOG_LEVEL]


def write(checkpoint: Checkpoint, path: Path) -> None:
    with _quiet_import():
        import tensorflow as tf

    sizes = checkpoint.sizes
    native = dict(sorted(openai_tf.LAYOUT.to_native(checkpoint.tensors).items()))  # as a Saver does
    try:
        with tf.device("CPU"):
            tf.raw_ops.SaveV2(
                prefix=str(path.with_suffix("")),
                tensor_names=list(native),
                shape_and_slices=[""] * len(native),
                tensors=[tf.constant(tensor.owned().numpy()) for tensor in native.values()],
            )
    except tf.errors.OpError as error:
        code = errno.ENOSPC if isinstance(error, tf.errors.ResourceExhaustedError) else errno.EIO
        raise OSError(code, os.strerror(code)) from error
    keys = ("model_checkpoint_path", "all_model_checkpoint_paths")
    path.with_name("checkpoint").write_text("".join(f'{key}: "{path.stem}"\n' for key in keys))
    values = vars(sizes) | vars(checkpoint.settings)
    hparams = {key: values[name] for name, key in openai_tf.KEYS.items()}
    write_json(path.with_name("hparams.json"), hparams, indent=2)
    vocabulary = checkpoint.vocabulary
    if vocabulary and vocabulary.kind == BYTE_LEVEL:
        ids = as_long_as(vocabulary, sizes.vocab_size)["model"]["vocab"]
        write_byte_level(vocabulary, path.parent, OPENAI_NAMES, ids)


def instructions(checkpoint: Checkpoint, path: Path) -> str:
    folder = path.parent.resolve()
    return (
        "# for OpenAI's scripts, and gpt-2-simple's model_dir; hparams.json has the rest\n"
        f"models_dir={str(folder.parent)!r}, model_name={folder.name!r}"
    )


TARGET = Target(
    "openai-tf",
    "model.ckpt.index",
    write,
    instructions,
    (torch.float32,),
    tokenizer_kind=BYTE_LEVEL,
    is_one_file=False,
    require_installed=require_tensorflow,
)
