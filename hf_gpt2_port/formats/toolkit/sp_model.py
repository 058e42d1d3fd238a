"""Where transformer-lm's two trainers leave their settings and their SentencePiece model."""

from pathlib import Path

from hf_gpt2_port.containers.pickles import fields
from hf_gpt2_port.errors import CheckpointError
from hf_gpt2_port.formats.toolkit.records import TRAINING, Record, Schema
from hf_gpt2_port.formats.toolkit.source import Source, follow
from hf_gpt2_port.model.checkpoint import Draft
from hf_gpt2_port.model.vocabulary import Vocabulary
from hf_gpt2_port.tokenization.sentence_piece import looks_like_sentencepiece, read_sentencepiece


def params_records(source: Source, path: Path | None, schema: Schema) -> list[Record]:
    """Return the model's settings in a params.json, and those of its training around them."""
    params = source.parsed(path)
    return [Record(path, fields(params.get("hparams")), schema), Record(path, params, TRAINING)]


def find_sp_model(source: Source, params: Path | None, draft: Draft) -> Vocabulary | None:
    """Read the run's SentencePiece model, if it is beside the weights or named in `params`."""
    path = source.beside("sp.model") or (_named_in(source, params) if params else None)
    if path is None:
        return None
    vocabulary, rows = read_sentencepiece(path, source.files), draft.sizes.vocab_size
    if vocabulary.size != rows:  # the trainer sizes its model by the tokenizer
        raise CheckpointError(
            f"{path} has {vocabulary.size:,} tokens, but {source.origin} has {rows:,} rows. "
            "Use the sp.model of the same training run, name it with --tokenizer, or pass "
            "--no-tokenizer."
        )
    return vocabulary


def command_line(source: Source, params: Path) -> tuple[list[str], list[Path]]:
    """Return the words that started a run, and the folders in which they may have been typed."""
    argv, run = source.parsed(params).get("argv"), params.resolve().parent
    words = argv.split() if isinstance(argv, str) else argv if isinstance(argv, list) else []
    typed = [word for word in words if isinstance(word, str)]
    starts = [p for p in run.parents if run.relative_to(p) in map(Path, typed)]
    return typed, [*starts, run, run.parent]


def _named_in(source: Source, params: Path) -> Path | None:
    """Follow the path that the TensorFlow trainer and early PyTorch runs keep, as it was typed."""
    typed, folders = command_line(source, params)
    names = [
        source.parsed(params).get("sp_model_path"),
        *(w for w in typed if w.endswith(".model")),
    ]
    places = [place for name in names for place in follow(name, folders)]
    places += follow("sp.model", [params.resolve().parent])
    return next(filter(looks_like_sentencepiece, places), None)
