"""A tokenizer object of transformers, tokenizers, tiktoken or SentencePiece."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.errors import REPLACE_IT, unsupported
from hf_gpt2_port.model.vocabulary import Vocabulary
from hf_gpt2_port.tokenization.finding import read_known_format
from hf_gpt2_port.tokenization.ranks import ranked_bpe

LIBRARIES = {"transformers", "tokenizers", "tiktoken", "sentencepiece"}


def is_librarys(value: object) -> bool:
    """Tell whether something is a tokenizer whose class, or a base of it, is a library's."""
    bases = (kind for kind in type(value).__mro__ if hasattr(kind, "encode"))
    return any(str(kind.__module__).partition(".")[0] in LIBRARIES for kind in bases)


def read_librarys(given: Any, scratch: Path) -> Vocabulary:
    """Read such an object through the files that it saves."""
    if hasattr(given, "_mergeable_ranks"):  # tiktoken's own way to get at an encoding's parts
        vocabulary = ranked_bpe(given._mergeable_ranks, given._special_tokens, given._pat_str)
        return replace(
            vocabulary,
            origin="a tiktoken encoding",
            trainer_encode=lambda text: given.encode(text, allowed_special="all"),
        )
    folder, origin = Path(tempfile.mkdtemp(dir=scratch)), f"a {type(given).__name__}"
    if hasattr(given, "save_pretrained"):
        given.save_pretrained(folder)
    elif hasattr(given, "to_str"):
        (folder / "tokenizer.json").write_text(given.to_str(), encoding="utf-8")
    else:
        (folder / "sp.model").write_bytes(given.serialized_model_proto())
    found = read_known_format(folder, SourceFiles(scratch), 0, None)
    if found is None:
        raise unsupported("The tokenizer", f"{origin} with rules of its own", REPLACE_IT)
    if hasattr(given, "save_pretrained"):
        found = replace(found, trainer_encode=given.encode, ends=((), ()))
    return replace(found, origin=origin)
