"""Where transformer-lm's two trainers leave their SentencePiece model."""

from pathlib import Path

from hf_gpt2_port.checkpoint import Checkpoint
from hf_gpt2_port.errors import CheckpointError
from hf_gpt2_port.formats.base import Source, follow
from hf_gpt2_port.tokenization.sentence_piece import looks_like_sentencepiece, read_sentencepiece
from hf_gpt2_port.tokenization.vocabulary import Vocabulary


def find_sp_model(source: Source, params: Path | None, checkpoint: Checkpoint) -> Vocabulary | None:
    path = source.beside("sp.model") or (_named_in(source, params) if params else None)
    if path is None:
        return None
    vocabulary, rows = read_sentencepiece(path, source.files), checkpoint.sizes.vocab_size
    if vocabulary.size != rows:  # the trainer sizes its model by the tokenizer
        raise CheckpointError(
            f"{path} has {vocabulary.size:,} tokens, but {source.origin} has {rows:,} rows. "
            "Use the sp.model of the same training run, name it with --tokenizer, or pass "
            "--no-tokenizer."
        )
    return vocabulary


def _named_in(source: Source, params: Path) -> Path | None:
    """The TensorFlow trainer and early PyTorch runs keep only its path, as it was typed."""
    values, run = source.files.json(params), params.resolve().parent
    argv = values.get("argv")
    words = argv.split() if isinstance(argv, str) else argv if isinstance(argv, list) else []
    typed = [word for word in words if isinstance(word, str)]
    # Training started in the folder from which the run's own path was typed.
    starts = [p for p in run.parents if run.relative_to(p) in map(Path, typed)]
    names = [values.get("sp_model_path"), *(word for word in typed if word.endswith(".model"))]
    places = [place for name in names for place in follow(name, [*starts, run, run.parent])]
    return next(filter(looks_like_sentencepiece, [*places, *follow("sp.model", [run])]), None)
