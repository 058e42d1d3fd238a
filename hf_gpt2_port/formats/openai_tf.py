"""OpenAI's TensorFlow model, as released or saved by gpt-2-simple, nshepperd or transformer-lm."""

from dataclasses import replace
from pathlib import Path

from hf_gpt2_port.checkpoint import Checkpoint
from hf_gpt2_port.containers.pickles import fields
from hf_gpt2_port.containers.tf_index import current_prefix
from hf_gpt2_port.formats.base import Format, RunFiles, Source
from hf_gpt2_port.formats.settings import TRAINING, Record, Schema
from hf_gpt2_port.formats.sp_model import find_sp_model
from hf_gpt2_port.layouts.importing import import_tensors
from hf_gpt2_port.layouts.layout import BLOCK_MATRICES, Layout, leading_axis
from hf_gpt2_port.tokenization.byte_level import OPENAI_NAMES, find_byte_level
from hf_gpt2_port.tokenization.vocabulary import GPT2_VOCAB_SIZE, Vocabulary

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


def read(source: Source) -> Checkpoint:
    checkpoint = import_tensors(source.origin, source.tensors, [LAYOUT])
    is_gpt2 = checkpoint.sizes.vocab_size == GPT2_VOCAB_SIZE and not _transformer_lm_params(source)
    return replace(checkpoint, implies_gpt2_tokenizer=is_gpt2)


def records(source: Source) -> list[Record]:
    if path := _transformer_lm_params(source):
        params = source.files.json(path)
        return [Record(path, fields(params.get("hparams")), SCHEMA), Record(path, params, TRAINING)]
    return [Record(source.beside("hparams.json"), source.json("hparams.json"), SCHEMA)]


def tokenizer(source: Source, checkpoint: Checkpoint) -> Vocabulary | None:
    own = find_byte_level(source.path, OPENAI_NAMES, source.files) if source.path else None
    return own or find_sp_model(source, _transformer_lm_params(source), checkpoint)


def _transformer_lm_params(source: Source) -> Path | None:
    """That trainer keeps params.json in the run's folder, and the bundles in checkpoints/."""
    if source.path is None or source.beside("hparams.json"):
        return None
    in_run = any(folder.name == "checkpoints" for folder in source.folders)
    return source.beside("params.json") or (source.beside("../params.json") if in_run else None)


FORMAT = Format(
    "openai-tf",
    [LAYOUT],
    claims=lambda source: source.fits([LAYOUT]),
    read=read,
    tokenizer=tokenizer,
    run_files=RunFiles(
        "TensorFlow",
        [r"(?P<run>[^/]+?)(-(?P<step>\d+))?\.index"],
        is_current=lambda path: current_prefix(path.with_name("checkpoint")) == path.stem,
    ),
    records=records,
)
