"""lopuhin/transformer-lm's PyTorch trainer, which the German GPT-2 was trained with."""

from dataclasses import replace
from itertools import dropwhile, islice, pairwise

from hf_gpt2_port.containers.pickles import fields
from hf_gpt2_port.formats.toolkit import TRANSPOSE, Format, Layout, RunFiles, Schema, Source, never
from hf_gpt2_port.formats.toolkit.settings import require_size
from hf_gpt2_port.formats.toolkit.source import meanings
from hf_gpt2_port.formats.toolkit.sp_model import command_line, find_sp_model, params_records
from hf_gpt2_port.formats.toolkit.training import log_text, logged, saved_training, training_numbers
from hf_gpt2_port.model.checkpoint import EMBEDDING, PROJECTIONS, Draft
from hf_gpt2_port.model.training import Training, Validation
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
LOSS = "valid_loss"


def _read(source: Source) -> Draft:
    draft = FORMAT.read_tables(source)
    where, hparams = source.beside("params.json"), fields(source.json("params.json").get("hparams"))
    embedding_width = draft.tensors[EMBEDDING].shape[1]
    require_size(draft, where, "n_embed", hparams.get("n_embed"), embedding_width)
    return replace(draft, default_padding=GPT2_VOCAB_SIZE)


def _training(source: Source, draft: Draft) -> Training:
    """Find the validation loss in the run's log, and valid.npy where its command line says."""
    recorded, params = saved_training(source).recorded, source.beside("params.json")
    loss = _validation_loss(source, recorded.get("seen_tokens"))
    if not loss or params is None:
        return Training({**recorded, **loss})
    typed, folders = command_line(source, params)
    names = (f"{word.rpartition('=')[2]}/valid.npy" for word in typed[1:])
    paths = (path for name in names for path in meanings(name, folders) if path.match(name))
    found = (Validation(LOSS, path, draft.sizes.n_positions) for path in paths)
    starts_at_sentences = any("sentences" in word for word in typed)  # which our windows do not
    return Training({**recorded, **loss}, None if starts_at_sentences else next(found, None))


def _validation_loss(source: Source, seen_tokens: float | None) -> dict[str, float]:
    """Return the loss that was logged after this save, if it is surely that of validation.

    Since May 2020 both kinds are logged as "loss". Training's comes at a steady pace, so one that
    comes early is validation's.
    """
    # From the end, since a long run's log has many lines and the save is usually its last.
    lines = reversed(log_text(source.beside("json-log-plots.log")).splitlines())
    events = (event for event in map(logged, lines) if type(event.get("step")) is int)
    recent = list(islice(dropwhile(lambda event: event["step"] != seen_tokens, events), 4))[::-1]
    if not recent:
        return {}
    event = recent[-1]
    gaps = [after["step"] - before["step"] for before, after in pairwise(recent)]
    is_early = gaps[-1:] == [0] or (len(gaps) == 3 and 0 < gaps[2] < gaps[1] == gaps[0])
    return training_numbers({LOSS: event.get(LOSS, event.get("loss") if is_early else None)})


FORMAT: Format = Format(
    "transformer-lm",
    [LAYOUT],
    read=_read,
    records=lambda source: params_records(source, source.beside("params.json"), SCHEMA),
    schema=SCHEMA,
    tokenizer=lambda source, draft: find_sp_model(source, source.beside("params.json"), draft),
    assumes_gpt2_tokenizer=never,
    training=_training,
    run_files=RunFiles("transformer-lm", [r"model\.pkl", r"model\.pt", r"model-prev\.pt"]),
)
