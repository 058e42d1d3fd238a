"""OpenAI's TensorFlow model, as released or saved by gpt-2-simple, nshepperd or transformer-lm."""

import errno
import os
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import torch

from hf_gpt2_port.containers.tf_index import current_prefix
from hf_gpt2_port.errors import UsageError
from hf_gpt2_port.formats.toolkit.export import Export
from hf_gpt2_port.formats.toolkit.format import Format, RunFiles, if_gpt2_rows
from hf_gpt2_port.formats.toolkit.layout import BLOCK_MATRICES, Layout, leading_axis
from hf_gpt2_port.formats.toolkit.records import Record, Schema
from hf_gpt2_port.formats.toolkit.source import Source
from hf_gpt2_port.formats.toolkit.sp_model import find_sp_model, params_records
from hf_gpt2_port.model.checkpoint import Checkpoint, Draft
from hf_gpt2_port.model.vocabulary import BYTE_LEVEL, Vocabulary
from hf_gpt2_port.plumbing import host
from hf_gpt2_port.plumbing.paths import write_json
from hf_gpt2_port.tokenization.byte_level import OPENAI_NAMES, find_byte_level
from hf_gpt2_port.tokenization.writing import as_long_as, write_byte_level

LAYOUT = Layout(
    [
        (r"^(wte|wpe)\.weight$", r"\1"),
        (r"(ln_[12f])\.weight$", r"\1.g"),
        (r"\.weight$", ".w"),
        (r"\.bias$", ".b"),
        (r"^h\.", "h"),
        (r"^", "model."),
        (r"\.", "/"),
    ],
    [leading_axis(BLOCK_MATRICES, "dropped the leading axis of the four matrices of each block")],
    drops=[
        (r"/(Adam|Momentum|RMSProp|Adagrad|adam_[mv]|adafactor_\w+)(_\d+)?$", "optimizer state"),
        (r"(^|/)beta[12]_power(_\d+)?$", "optimizer state"),
        (r"^Variable(_\d+)?$", "unnamed variables, such as accumulated gradients"),
        (r"(^|/)global_step$", "the step counter"),
    ],
)
KEYS = {
    "vocab_size": "n_vocab",
    "n_positions": "n_ctx",
    "n_embd": "n_embd",
    "n_layer": "n_layer",
    "n_head": "n_head",
}
SCHEMA = Schema(KEYS)
LOG_LEVEL = "TF_CPP_MIN_LOG_LEVEL"


def _records(source: Source) -> list[Record]:
    if path := _transformer_lm_params(source):
        return params_records(source, path, SCHEMA)
    return [source.file_record("hparams.json", SCHEMA)]


def _tokenizer(source: Source, draft: Draft) -> Vocabulary | None:
    own = (
        find_byte_level(source.path, OPENAI_NAMES, source.files, source.split_pattern)
        if source.path
        else None
    )
    return own or find_sp_model(source, _transformer_lm_params(source), draft)


def _transformer_lm_params(source: Source) -> Path | None:
    """Find transformer-lm's params.json, which is above its checkpoints/ folder."""
    if source.path is None or source.beside("hparams.json"):
        return None
    in_run = any(folder.name == "checkpoints" for folder in source.folders)
    return source.beside("params.json") or (source.beside("../params.json") if in_run else None)


def _require_tensorflow() -> None:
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


def _write(checkpoint: Checkpoint, path: Path) -> None:
    with _quiet_import():
        import tensorflow as tf

    native = dict(sorted(LAYOUT.to_native(checkpoint.tensors).items()))  # as a Saver does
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
    write_json(path.with_name("hparams.json"), SCHEMA.values_of(checkpoint), indent=2)
    vocabulary = checkpoint.vocabulary
    if vocabulary and vocabulary.kind == BYTE_LEVEL:
        ids = as_long_as(vocabulary, checkpoint.sizes.vocab_size)["model"]["vocab"]
        write_byte_level(vocabulary, path.parent, OPENAI_NAMES, ids)


def _instructions(checkpoint: Checkpoint, path: Path) -> str:
    folder = path.parent.resolve()
    return (
        "# for OpenAI's scripts, and gpt-2-simple's model_dir; hparams.json has the rest\n"
        f"models_dir={str(folder.parent)!r}, model_name={folder.name!r}"
    )


FORMAT = Format(
    "openai-tf",
    [LAYOUT],
    records=_records,
    tokenizer=_tokenizer,
    assumes_gpt2_tokenizer=lambda source, rows: (
        if_gpt2_rows(source, rows) and not _transformer_lm_params(source)
    ),
    run_files=RunFiles(
        "TensorFlow",
        [r"(?P<run>[^/]+?)(-(?P<step>\d+))?\.index"],
        is_current=lambda path: current_prefix(path.with_name("checkpoint")) == path.stem,
    ),
    export=Export(
        "model.ckpt.index",
        _write,
        _instructions,
        (torch.float32,),
        tokenizer_kind=BYTE_LEVEL,
        is_one_file=False,
        require_installed=_require_tensorflow,
    ),
)
