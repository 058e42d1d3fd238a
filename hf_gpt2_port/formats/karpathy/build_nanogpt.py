"""karpathy/build-nanogpt: nanoGPT's tensors, always with biases, but the tanh GELU."""

from dataclasses import replace

from hf_gpt2_port.containers.contents import Opaque
from hf_gpt2_port.formats.karpathy import evidence
from hf_gpt2_port.formats.toolkit import gpt2_names
from hf_gpt2_port.formats.toolkit.format import Format, RunFiles, if_rounded_rows
from hf_gpt2_port.formats.toolkit.records import Record, Schema
from hf_gpt2_port.formats.toolkit.source import Source, meanings
from hf_gpt2_port.formats.toolkit.training import saved_training
from hf_gpt2_port.model.checkpoint import Draft
from hf_gpt2_port.model.training import Training, Validation

SCHEMA = Schema(evidence.KEYS)
VALIDATION_SHARD = "edu_fineweb10B/edufineweb_val_000000.npy"
# It reads 20 batches from the shard's start. Their size is not recorded, and most people lower it.
BATCHES, STOCK_BATCH = 20, 64 * 1024


def _claims(source: Source) -> bool:
    if not evidence.has_their_names(source):
        return False
    seen = evidence.gather(source)
    if seen.config:
        return seen.has_biases and "bias" not in seen.config
    return seen.has_biases and (seen.is_tied or not seen.has_masks) and not seen.has_settings


def _read(source: Source) -> Draft:
    draft, beside = FORMAT.read_tables(source), source.state.beside
    is_its_own = isinstance(beside.get("config"), Opaque) and beside.keys() >= {"step", "val_loss"}
    return draft if is_its_own else evidence.asking_if_copied(draft, source, "build-nanogpt")


def _training(source: Source, draft: Draft) -> Training:
    training = saved_training(source)
    shards = meanings(VALIDATION_SHARD, [folder.parent for folder in source.folders])
    if "val_loss" not in training.recorded or not shards:
        return training
    window, first_ids = draft.sizes.n_positions + 1, BATCHES * STOCK_BATCH
    validation = Validation("val_loss", shards[0], window, BATCHES, first_ids, may_be_shorter=True)
    return replace(training, validation=validation)


FORMAT: Format = Format(
    "build-nanogpt",
    gpt2_names.LINEAR,
    claims=_claims,
    read=_read,
    records=lambda source: [
        Record(f"config of {source.origin}", evidence.gather(source).config, SCHEMA)
    ],
    schema=SCHEMA,
    assumes_gpt2_tokenizer=if_rounded_rows,
    run_files=RunFiles("build-nanogpt", [r"model_(?P<step>\d{5,})\.pt"]),
    training=_training,
    activation_classes=("NewGELU",),
)
