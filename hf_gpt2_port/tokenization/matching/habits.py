"""What the user's encode does around its table: ends, unknown text and special tokens."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from hf_gpt2_port.model.vocabulary import NO_SUCH_TOKEN, Vocabulary, added_token, roles_by_name
from hf_gpt2_port.tokenization.added_tokens import around_every_text
from hf_gpt2_port.tokenization.letters import spelled
from hf_gpt2_port.tokenization.matching.calls import Ids, UsersTokenizer
from hf_gpt2_port.tokenization.matching.pieces import Pieces
from hf_gpt2_port.tokenization.tables import SPECIAL, spread

RARE_CHARACTERS, RARE_WORDS = "\U00010437жé~qQ7\x01", ("qzxjqzxj", "\U00010437")


@dataclass(frozen=True)
class Habits:
    """A reading of the user's table, with the ids that their encode puts around every text."""

    user: UsersTokenizer
    pieces: Pieces
    before: Ids
    after: Ids
    word: str  # a text that it can encode

    def inner_ids(self, text: str) -> Ids | None:
        """Encode a text, without the ids around it."""
        ids = self.user.usable_ids(text)
        return None if ids is None else ids[len(self.before) : len(ids) - len(self.after)]

    def unknown_tokens(self, *, of_words: bool) -> list[str | None]:
        """List what text without a token seems to become. None means that it is left out."""
        pieces = self.pieces
        spell = (lambda c: spelled(c.encode())) if pieces.is_bytes else str
        rare = [c for c in RARE_CHARACTERS if spell(c)[0] not in pieces.ids]
        found: list[str | None] = []
        for ids in map(self.inner_ids, RARE_WORDS if of_words else rare):
            marks = (pieces.start_mark, pieces.end_mark, " ")
            tokens = [t for n in ids or () if (t := pieces.tokens.get(n, "")) not in marks]
            tokens = tokens or [pieces.tokens.get(n, "") for n in ids or ()]
            found.append(NO_SUCH_TOKEN if ids is None else tokens[0] if tokens else None)
            if ids and len(ids) == 1 and pieces.tokens.get(ids[0]) in marks:
                found.append(None)
        # What is left out may only have been left out by the pattern that splits the text.
        kinds = sorted(dict.fromkeys(found), key=lambda token: token is None)
        return [token for token in kinds if token != ""] or [NO_SUCH_TOKEN if rare else None]

    def applied_to(self, vocabulary: Vocabulary, special: Iterable[str]) -> Vocabulary:
        """Give a tokenizer the same ends, and let it find the same `special` tokens in a text."""
        ids, tokens = self.pieces.ids, self.pieces.tokens
        before, after = ([tokens[n] for n in side] for side in (self.before, self.after))
        special = list(dict.fromkeys([*special, *before, *after]))
        roles = dict(zip(("bos_token", "eos_token"), (before[:1], after[-1:]), strict=True))
        named = {role: side[0] for role, side in roles.items() if side} | roles_by_name(special)
        # These are left out of generated text, as transformers does it.
        hidden = {*named.values(), *(t for t in special if self.user.text([ids[t]]) == "")}
        found = {token: self._is_found_in_text(token) for token in special}
        verdicts = {found[token] for token in hidden}
        # transformers finds either all its special tokens in a text, or none.
        finds_none = False in verdicts and True not in verdicts
        added = [
            t for t in special if found[t] or (t in hidden and (finds_none or found[t] is None))
        ]
        options: dict[str, Any] = {role: token for role, token in named.items() if token in added}
        options |= {"split_special_tokens": True} if finds_none else {}
        entries = [added_token(token, ids[token], special=token in hidden) for token in added]
        spec = {**vocabulary.spec, "added_tokens": sorted(entries, key=lambda entry: entry["id"])}
        return around_every_text(replace(vocabulary, spec=spec, options=options), before, after)

    def _is_found_in_text(self, token: str) -> bool | None:
        """Tell whether a special token becomes its id inside a text. None if the code raises."""
        ids, word = self.inner_ids(f"{self.word}{token}{self.word}"), self.inner_ids(self.word)
        number = self.pieces.ids[token]
        return None if ids is None else ids == [*(word or ()), number, *(word or ())]


def habits_of(user: UsersTokenizer, pieces: Pieces) -> Habits:
    """Probe for the ids around a text, and name those that the table lacks."""
    texts = [pieces.text(token).strip() for token in spread(pieces.ids, 256)]
    plain = spread([text for text in texts if text.isalnum()] or [t for t in texts if t], 16)
    encoded = {text: ids for text in plain if (ids := user.usable_ids(text))}
    marks = set(user.ids("") or ())
    marks |= {n for ids in encoded.values() for n in ids if _is_no_text(pieces.tokens.get(n))}
    before = _common_start(list(encoded.values()), marks)
    after = _common_start([ids[len(before) :][::-1] for ids in encoded.values()], marks)[::-1]
    word = min(encoded, key=lambda text: len(text) < 2, default="a")
    habits = Habits(user, pieces, before, after, word)
    unknown = [n for text in RARE_WORDS for n in (habits.inner_ids(text) or ())[:1]]
    for number in (*before, *after, *unknown):
        decoded = user.text([number]) or ""
        pieces = pieces.with_tokens({number: decoded} if SPECIAL.fullmatch(decoded) else {})
        pieces = pieces.with_tokens({number: f"<|token_{number}|>"})
    return replace(habits, pieces=pieces)


def _is_no_text(token: str | None) -> bool:
    return token is None or bool(SPECIAL.fullmatch(token))


def _common_start(sequences: Sequence[Ids], allowed: set[int]) -> Ids:
    """Return the `allowed` ids with which all sequences start, if more follows in each."""
    columns = zip(*(ids[:-1] for ids in sequences), strict=False)
    common = takewhile(lambda column: len(set(column)) == 1 and column[0] in allowed, columns)
    return [column[0] for column in common]
