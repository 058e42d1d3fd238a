"""A tokenizer of the user's that only passes a text on to a well-known library's."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from hf_gpt2_port.errors import PortError
from hf_gpt2_port.model.vocabulary import SENTENCE_PIECE, Vocabulary
from hf_gpt2_port.tokenization.added_tokens import around_every_text
from hf_gpt2_port.tokenization.libraries import read_librarys
from hf_gpt2_port.tokenization.matching.calls import UsersTokenizer
from hf_gpt2_port.tokenization.matching.texts import SENTENCES, run_on
from hf_gpt2_port.tokenization.tables import spread


def as_wrapper(
    user: UsersTokenizer, library: Any, own_texts: list[str], scratch: Path
) -> Vocabulary | None:
    """Return the library's tokenizer, if the user's gives its ids, perhaps between other tokens."""
    try:
        vocabulary = read_librarys(library, scratch)
    except PortError:
        return None
    backend, special = vocabulary.backend, {t["id"] for t in vocabulary.spec["added_tokens"]}
    plain = [[number] for number in spread(range(vocabulary.size), 1000) if number not in special]
    words = [word for word in backend.decode_batch(plain) if word.isprintable()]
    made = (" ".join(words[start : start + 20]) for start in range(0, len(words), 20))
    long = " ".join(words[-2:] * 600)
    texts = [*SENTENCES, *own_texts, *made, long]
    names = [token["content"] for token in vocabulary.spec["added_tokens"]]
    examples = run_on(user, (text for text in texts if not any(name in text for name in names)))

    def inner(text: str) -> list[int]:
        if vocabulary.kind == SENTENCE_PIECE and vocabulary.trainer_encode:
            return vocabulary.trainer_encode(text)
        return list(backend.encode(text, add_special_tokens=False).ids)

    if not examples:
        return None
    (text, ids, _), core = examples[0], inner(examples[0].text)
    start = next((n for n in range(3) if ids[n : n + len(core)] == core), 0)
    before, after = ids[:start], ids[start + len(core) :]
    tokens = {number: token for token, number in vocabulary.ids.items()}
    is_same = all(each.ids == [*before, *inner(each.text), *after] for each in examples)
    if not (is_same and tokens.keys() >= {*before, *after}):
        return None
    if vocabulary.encode(text) != ids:
        bare = replace(vocabulary, spec={**vocabulary.spec, "post_processor": None}, ends=((), ()))
        vocabulary = around_every_text(bare, *([tokens[n] for n in s] for s in (before, after)))
    # The library's decoder is kept, so the user's text is not compared.
    examples = [each._replace(decoded=None) for each in examples]
    return replace(vocabulary, origin=user.name, examples=examples, trainer_encode=None)
