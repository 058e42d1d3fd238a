"""lopuhin/transformer-lm's PyTorch trainer, which the German GPT-2 was trained with."""

from dataclasses import replace

from hf_gpt2_port.checkpoint import EMBEDDING, Checkpoint
from hf_gpt2_port.containers.pickles import fields
from hf_gpt2_port.formats.base import Format, RunFiles, Source
from hf_gpt2_port.formats.recorded import require_size
from hf_gpt2_port.formats.settings import TRAINING, Record, Schema
from hf_gpt2_port.formats.sp_model import find_sp_model
from hf_gpt2_port.layouts.importing import PROJECTIONS, import_tensors
from hf_gpt2_port.layouts.layout import TRANSPOSE, Layout
from hf_gpt2_port.tokenization.vocabulary import GPT2_VOCAB_SIZE, Vocabulary

# Its layer class is called Conv1D, but is an nn.Linear.
LAYOUT = Layout(
    [(r"^h\.", "blocks."), (r"(ln_[12f])\.weight$", r"\1.g"), (r"(ln_[12f])\.bias$", r"\1.b")],
    [TRANSPOSE],
)
KEYS = {
    "vocab_size": "n_vocab",
    "n_positions": "n_ctx",
    "n_embd": "n_hidden",
    "n_layer": "n_layer",
    "n_head": "n_head",
}
SCHEMA = Schema(KEYS, harmless="n_embed|gradient_checkpointing")


def read(source: Source) -> Checkpoint:
    checkpoint = import_tensors(source.origin, source.tensors, [LAYOUT], extras=PROJECTIONS)
    where, hparams = source.beside("params.json"), fields(source.json("params.json").get("hparams"))
    embedding_width = checkpoint.tensors[EMBEDDING].shape[1]
    require_size(checkpoint, where, "n_embed", hparams.get("n_embed"), embedding_width)
    return replace(checkpoint, default_padding=GPT2_VOCAB_SIZE)


def records(source: Source) -> list[Record]:
    where, params = source.beside("params.json"), source.json("params.json")
    return [Record(where, fields(params.get("hparams")), SCHEMA), Record(where, params, TRAINING)]


def tokenizer(source: Source, checkpoint: Checkpoint) -> Vocabulary | None:
    return find_sp_model(source, source.beside("params.json"), checkpoint)


FORMAT = Format(
    "transformer-lm",
    [LAYOUT],
    claims=lambda source: source.fits([LAYOUT]),
    read=read,
    tokenizer=tokenizer,
    run_files=RunFiles("transformer-lm", [r"model\.pkl", r"model\.pt", r"model-prev\.pt"]),
    records=records,
    schema=SCHEMA,
)
