"""lopuhin/transformer-lm's PyTorch trainer, which the German GPT-2 was trained with."""

from dataclasses import replace

from hf_gpt2_port.containers.pickles import fields
from hf_gpt2_port.formats.toolkit import TRANSPOSE, Format, Layout, RunFiles, Schema, Source, never
from hf_gpt2_port.formats.toolkit.settings import require_size
from hf_gpt2_port.formats.toolkit.sp_model import find_sp_model, params_records
from hf_gpt2_port.model.checkpoint import EMBEDDING, PROJECTIONS, Draft
from hf_gpt2_port.model.vocabulary import GPT2_VOCAB_SIZE

# Its layer class is called Conv1D, but is an nn.Linear.
LAYOUT = Layout(
    [(r"^h\.", "blocks."), (r"(ln_[12f])\.weight$", r"\1.g"), (r"(ln_[12f])\.bias$", r"\1.b")],
    [TRANSPOSE],
    extras=PROJECTIONS,
)
KEYS = {
    "vocab_size": "n_vocab",
    "n_positions": "n_ctx",
    "n_embd": "n_hidden",
    "n_layer": "n_layer",
    "n_head": "n_head",
}
SCHEMA = Schema(KEYS, harmless="n_embed|gradient_checkpointing")


def _read(source: Source) -> Draft:
    draft = FORMAT.read_tables(source)
    where, hparams = source.beside("params.json"), fields(source.json("params.json").get("hparams"))
    embedding_width = draft.tensors[EMBEDDING].shape[1]
    require_size(draft, where, "n_embed", hparams.get("n_embed"), embedding_width)
    return replace(draft, default_padding=GPT2_VOCAB_SIZE)


FORMAT: Format = Format(
    "transformer-lm",
    [LAYOUT],
    read=_read,
    records=lambda source: params_records(source, source.beside("params.json"), SCHEMA),
    schema=SCHEMA,
    tokenizer=lambda source, draft: find_sp_model(source, source.beside("params.json"), draft),
    assumes_gpt2_tokenizer=never,
    run_files=RunFiles("transformer-lm", [r"model\.pkl", r"model\.pt", r"model-prev\.pt"]),
)
