"""The tokenizer classes of transformers that keep a vocab.txt or a SentencePiece model."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.errors import REPLACE_IT, unsupported
from hf_gpt2_port.model.vocabulary import Vocabulary
from hf_gpt2_port.plumbing import limits
from hf_gpt2_port.plumbing.paths import beside
from hf_gpt2_port.tokenization.sentence_piece import read_sentencepiece
from hf_gpt2_port.tokenization.word_piece import read_word_piece

BYTE_LEVEL_CLASSES = re.compile(r"(GPT2|PreTrained|CodeGen)Tokenizer(Fast)?|TokenizersBackend")
KEEPS_CAPITALS = "do_lower_case has no effect, as in the T5Tokenizer that recorded it"


@dataclass(frozen=True)
class TokenizerClass:
    """What a class reads, and the settings that it has unless told otherwise."""

    file: str
    # The roles of the tokens that it puts before and after a text, where `add_ROLE` does not say.
    ends: tuple[str | None, str | None]
    defaults: Mapping[str, Any] = field(default_factory=dict)


BERT = TokenizerClass("vocab.txt", ("cls_token", "sep_token"))
T5 = TokenizerClass("spiece.model", (None, "eos_token"), {"eos_token": "</s>"})
CLASSES = {
    **dict.fromkeys(("BertTokenizer", "DistilBertTokenizer", "ElectraTokenizer"), BERT),
    "T5Tokenizer": T5,
    "LlamaTokenizer": TokenizerClass("tokenizer.model", ("bos_token", None)),
    "BertGenerationTokenizer": TokenizerClass("spiece.model", (None, None)),
}


def recorded_class(
    near: Path, files: SourceFiles, config: Mapping[str, Any]
) -> TokenizerClass | None:
    """Return the class that a folder's settings are for, and refuse one with rules of its own."""
    name = config.get("tokenizer_class")
    if not name and (path := beside(near, "config.json")):
        name = files.json(path).get("tokenizer_class")
    if not name:  # until 2021 the settings only imply it
        is_bert = config and beside(near, BERT.file)
        name = "BertTokenizer" if is_bert else "T5Tokenizer" if "extra_ids" in config else ""
    if not name or BYTE_LEVEL_CLASSES.fullmatch(name := str(name)):
        return None
    kind = CLASSES.get(name.removesuffix("Fast"))
    own = [key for key in ("auto_map", "never_split") if config.get(key)]
    own += (f"{key}=false" for key in ("legacy", "do_basic_tokenize") if config.get(key) is False)
    if kind is None or own:
        variant = f"for a tokenizer of the class {name[:80]}" + "".join(
            f" with {s}" for s in own[:1]
        )
        raise unsupported(near, variant, REPLACE_IT)
    return kind


def read_for_class(
    kind: TokenizerClass, path: Path, files: SourceFiles, config: Mapping[str, Any]
) -> Vocabulary:
    """Read a class's own file, without the tokens that the settings add."""
    if kind is BERT:
        return read_word_piece(path, files, config)
    vocabulary = read_sentencepiece(path, files)
    return replace(vocabulary, assumptions=(KEEPS_CAPITALS,) * bool(config.get("do_lower_case")))


def sentinels(vocabulary: Vocabulary, config: Mapping[str, Any]) -> dict[str, int]:
    """Return T5's extra tokens, which it numbers from the last one down."""
    count = int(config.get("extra_ids") or 0)
    limits.enforce(vocabulary.origin, "extra_ids", count, limits.SYMBOLS)
    names = (f"<extra_id_{n}>" for n in reversed(range(count)))
    listed = {token["content"] for token in (config.get("added_tokens_decoder") or {}).values()}
    return {
        t: n
        for n, t in enumerate(names, vocabulary.size)
        if t not in listed and t not in vocabulary.ids
    }
