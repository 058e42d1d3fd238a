"""Try stock tokenizers against what the user's code gives, until one agrees on every text."""

import io
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from random import Random
from typing import Any

from tokenizers import Tokenizer

from hf_gpt2_port.errors import MissingSettingError, UsageError, first_line
from hf_gpt2_port.model.vocabulary import Example, Vocabulary, bpe_model, tokenizer_spec
from hf_gpt2_port.tokenization.byte_level import as_gpt2s_kind
from hf_gpt2_port.tokenization.letters import completed
from hf_gpt2_port.tokenization.matching import stages, texts
from hf_gpt2_port.tokenization.matching.calls import Ids, UsersTokenizer
from hf_gpt2_port.tokenization.matching.decoders import decoders
from hf_gpt2_port.tokenization.matching.encoders import Family, families
from hf_gpt2_port.tokenization.matching.habits import Habits, habits_of
from hf_gpt2_port.tokenization.matching.pieces import likely_pieces
from hf_gpt2_port.tokenization.matching.reach import reached_from
from hf_gpt2_port.tokenization.matching.wrappers import as_wrapper
from hf_gpt2_port.tokenization.tables import SPECIAL, specials, spread
from hf_gpt2_port.tokenization.writing import as_long_as

# Every candidate is tried on this many texts, to find the closest one for a message.
SCREENED = 24
RANDOM_SEQUENCES = 100
OTHERWISE = (
    "Pass --no-tokenizer to convert the weights alone, and keep encoding with your own code. If "
    "a file holds this tokenizer in a standard format, pass that file to --tokenizer."
)
OTHER_IDS = (
    "the tokenizer decodes the ids of any text as your code does, but not every other sequence of "
    "ids, such as one with half a character"
)


@dataclass(frozen=True)
class Candidate:
    """A stock tokenizer, and how far it agrees with the user's."""

    family: Family
    stages: dict[str, Any]
    merit: tuple[int, int]  # the screened texts that it gets right, and those before its first miss
    missed: Example | None

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """The whole tokenizer."""
        return replace(self.family.base, spec={**self.family.base.spec, **self.stages})


class Matcher:
    """The search for one tokenizer of the user's. Use it only inside `running`."""

    def __init__(self, user: UsersTokenizer, own_texts: list[str], scratch: Path) -> None:
        self.user, self._own_texts, self._scratch = user, own_texts, scratch
        self._reached = reached_from(user.encode, user.decode)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Keep the user's code from printing, and undo what it adds to its tables."""
        with (
            self._reached.restoring(),
            redirect_stdout(io.StringIO()) as sink,
            redirect_stderr(sink),
        ):
            yield

    @property
    def size(self) -> int:
        """The number of rows that the tokenizer needs, or 0 if its vocabulary was not found."""
        return (
            self._wrapped.size if self._wrapped else next((h.pieces.size for h in self._habits), 0)
        )

    @property
    def tokens(self) -> list[str]:
        """The tokens of the likeliest table of the user's own, in the order of their ids."""
        return [] if self._wrapped else next((list(h.pieces.ids) for h in self._habits), [])

    def match(self) -> Vocabulary:
        """Return the stock tokenizer with the same ids and text. Raise if there is none."""
        if self._wrapped:
            return self._wrapped
        if not self._habits:
            raise self._no_vocabulary()
        examples = self._examples()
        closest = None
        for candidate in self._candidates(examples):
            if candidate.missed is None:
                return self._with_decoder(candidate, examples)
            closest = candidate if not closest or candidate.merit > closest.merit else closest
        raise self._no_match(closest) if closest else self._no_vocabulary()

    @cached_property
    def _wrapped(self) -> Vocabulary | None:
        wrap = partial(as_wrapper, self.user, own_texts=self._own_texts, scratch=self._scratch)
        return next(filter(None, map(wrap, self._reached.libraries)), None)

    @cached_property
    def _habits(self) -> list[Habits]:
        return [habits_of(self.user, each) for each in likely_pieces(self.user, self._reached)]

    def _examples(self) -> list[Example]:
        user, pieces = self.user, self._habits[0].pieces
        made = (pieces.text(token) for token in pieces.ids if not SPECIAL.fullmatch(token))
        # What the table lacks shows whether the user's code has tokens that we have not found.
        vacant = spread([n for n in range(user.rows) if n not in pieces.tokens] or [0], 100)
        others = dict.fromkeys(filter(None, (user.text([number]) for number in vacant)))
        named = [*self._reached.special_names, *specials(pieces.ids), "<|endoftext|>"]
        own = [*others, *self._own_texts, *_partial_characters(self._habits[0])]
        return texts.examples(user, list(made), list(dict.fromkeys(named)), own)

    def _candidates(self, examples: list[Example]) -> Iterator[Candidate]:
        word = self._habits[0].word
        # A text that encode has not seen, in case it remembers its results.
        uses = self.user.patterns_run(f"{word} {word}")
        tidying = stages.normalisers(self.user, examples, uses)
        screened = spread([each for each in examples if len(each.text) < 200], SCREENED)
        for habits in self._habits:
            for family in families(habits, self._reached, uses):
                tokenizer = _backend(family.base)
                for tidy in tidying:
                    for marks, cuts in family.ways:
                        parts = {
                            "normalizer": stages.in_sequence("normalizers", [*tidy, *marks]),
                            "pre_tokenizer": stages.in_sequence("pretokenizers", cuts),
                        }
                        if _set_stages(tokenizer, parts):
                            yield Candidate(family, parts, *_judged(tokenizer, screened, examples))

    def _with_decoder(self, candidate: Candidate, examples: list[Example]) -> Vocabulary:
        """Add the first decoder that gives the user's text for any ids, or else for a text's."""
        pieces, random = candidate.family.pieces, Random(0)
        usual = [(each.ids, each.decoded) for each in examples if each.decoded is not None]
        known = [number for number in pieces.tokens if number < self.user.rows]
        others = (random.choices(known, k=6) for _ in range(RANDOM_SEQUENCES))
        unusual = [(ids, text) for ids in others if (text := self.user.text(ids)) is not None]
        tokenizer = _backend(candidate.vocabulary)
        options = [stages.in_sequence("decoders", each) for each in decoders(self.user, pieces)]
        for wanted, limits in (([*unusual, *usual], ()), (usual, (OTHER_IDS,))):
            for decoder in options:
                _set_stages(tokenizer, {"decoder": decoder})
                if all(tokenizer.decode(ids, False) == text for ids, text in wanted):
                    spec = {**candidate.vocabulary.spec, "decoder": decoder}
                    found = replace(candidate.vocabulary, spec=spec, examples=examples)
                    return as_gpt2s_kind(replace(found, limits=limits))
        raise self._no_decoder(tokenizer, options, usual)

    def _no_vocabulary(self) -> Exception:
        name, error = self.user.name, self.user.first_error
        if error and not texts.run_on(self.user, texts.SENTENCES):
            return UsageError(
                f"The tokenizer ({name}) cannot encode a text: {type(error).__name__}: "
                f"{first_line(error)}.",
                "It is called as encode(text). If it needs more, pass a pair of functions, such "
                "as (lambda text: tok.encode(text, True), tok.decode).",
            )
        return MissingSettingError(
            f"No table of tokens was found that explains the ids of the tokenizer ({name}).",
            OTHERWISE,
        )

    def _no_match(self, closest: Candidate) -> MissingSettingError:
        assert closest.missed
        stock = partial(_ids, _backend(closest.vocabulary))
        text = _shortest(
            closest.missed.text, lambda t: self.user.usable_ids(t) not in (None, stock(t))
        )
        ours = stock(text)
        return MissingSettingError(
            f"No tokenizer that transformers can load gives the same ids as {self.user.name}.\n"
            f"  The shortest text that differs:  {text[:200]!r}\n"
            f"  Your code gives:                 {_listed(self.user.ids(text))}\n"
            f"  The closest match gives:         {_listed(ours)}",
            OTHERWISE,
        )

    def _no_decoder(
        self, tokenizer: Tokenizer, options: list[Any], wanted: list[tuple[Ids, str]]
    ) -> MissingSettingError:
        def misses(decoder: Any) -> list[tuple[Ids, str, str]]:
            _set_stages(tokenizer, {"decoder": decoder})
            found = ((ids, text, tokenizer.decode(ids, False)) for ids, text in wanted)
            return [each for each in found if each[1] != each[2]]

        fewest = sorted(map(misses, options), key=len)[0]
        ids, theirs, ours = min(fewest, key=lambda each: len(each[0]))
        return MissingSettingError(
            f"The ids of {self.user.name} can be matched, but not the text that it decodes.\n"
            f"  The ids:                  {_listed(ids)}\n"
            f"  Your code gives:          {theirs[:200]!r}\n"
            f"  The closest match gives:  {ours[:200]!r}",
            "To accept a plain decoder, pass --tokenizer 'tok.py:(tokenizer.encode, None)' with "
            "your own file and names. To convert the weights alone, pass --no-tokenizer.",
        )


def _partial_characters(habits: Habits) -> Iterator[str]:
    """Yield texts with the tokens that are only a part of a character, which no word would try."""
    pieces = habits.pieces
    tokens = [
        t for t in pieces.ids if pieces.is_bytes and len(t) > 1 and "\ufffd" in pieces.text(t)
    ]
    whole = [completed(token) for token in spread(tokens, 200)]
    return (" ".join(whole[start : start + 10]) for start in range(0, len(whole), 10))


def _backend(vocabulary: Vocabulary) -> Tokenizer:
    """Build a tokenizer as the folder will have it, with no id left without a token."""
    return replace(vocabulary, spec=as_long_as(vocabulary, vocabulary.size)).backend


def _set_stages(tokenizer: Tokenizer, parts: dict[str, Any]) -> bool:
    """Give a tokenizer other stages, and keep its model. False if they are invalid."""
    try:
        holder = Tokenizer.from_str(json.dumps(tokenizer_spec(bpe_model({}, []), **parts)))
    except Exception:  # the library raises no narrower kind
        return False
    for name in parts:
        setattr(tokenizer, name, getattr(holder, name))
    return True


def _judged(
    tokenizer: Tokenizer, screened: Sequence[Example], examples: Sequence[Example]
) -> tuple[tuple[int, int], Example | None]:
    """Return a candidate's merit, and a text that it gets wrong."""
    missed = [each for each in screened if _ids(tokenizer, each.text) != each.ids]
    if missed:
        return (-len(missed), 0), missed[0]
    wrong = (n for n, each in enumerate(examples) if _ids(tokenizer, each.text) != each.ids)
    first = next(wrong, None)
    return ((0, len(examples)), None) if first is None else ((0, first), examples[first])


def _ids(tokenizer: Tokenizer, text: str) -> Ids | None:
    try:
        return list(tokenizer.encode(text).ids)
    except Exception:  # the text has something without a token
        return None


def _shortest(text: str, differs: Callable[[str], bool]) -> str:
    """Cut ever smaller parts out of a text, for as long as it still differs."""
    step = len(text) // 2
    while step:
        start = 0
        while start < len(text):
            shorter = text[:start] + text[start + step :]
            text, start = (shorter, start) if shorter and differs(shorter) else (text, start + step)
        step = step // 2 if len(text) < 500 or step > 32 else 0
    return text


def _listed(ids: Ids | None) -> str:
    if ids is None:
        return "an error, since it has no token for this"
    return str(ids) if len(ids) <= 20 else f"{len(ids):,} ids, from {ids[:20]}"
